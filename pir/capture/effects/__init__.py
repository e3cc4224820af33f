"""What a jit function does through Python as it runs: calls, printing, strings, errors and random numbers."""
