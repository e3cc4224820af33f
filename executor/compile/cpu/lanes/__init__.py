"""A map whose lanes have a small state, with each of them in one lane of the CPU's vectors."""
