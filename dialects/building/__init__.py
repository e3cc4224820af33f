"""Adding ops to a program, with NumPy's spelling."""
