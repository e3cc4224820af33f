"""Turns Python functions into programs, by running their syntax trees. docs/jit.md has the rule that it keeps."""

from pir.capture.function import JitFunction, jit, trace

__all__ = ["JitFunction", "jit", "trace"]
