"""Weights: their layouts in memory, and their files."""
