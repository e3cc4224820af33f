"""Runs an artifact: the pool, the ownership rules, the interpreter and the loader. It needs only NumPy."""
