"""The kernels of all other ops, and the loops that they share."""
