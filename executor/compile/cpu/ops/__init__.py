"""The native code for each op: it finds memory for the results, and calls a kernel."""
