"""From a program to an artifact: lowering, fitting a limit, and generating code."""
