"""The runtime that generated code calls, which is generated too. It is the same for Python and for C."""
