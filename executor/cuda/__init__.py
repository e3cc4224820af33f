"""The CUDA device. Only `driver` imports CuPy, so the rest can be tested without a GPU."""
