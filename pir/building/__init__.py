"""Making programs from Python: the builder, calls of other programs, and state."""
