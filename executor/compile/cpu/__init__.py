"""The CPU: kernels and whole regions compiled with llvmlite."""
