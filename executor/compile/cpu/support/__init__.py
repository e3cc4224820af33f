"""The runtime that generated code calls, which is generated too."""
