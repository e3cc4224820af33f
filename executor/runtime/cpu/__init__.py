"""Loads and calls machine code."""
