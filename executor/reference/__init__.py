"""Runs single ops on their reference kernels, for the instructions that have no machine code."""
