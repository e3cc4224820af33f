"""Lowers a program to instructions, and runs them."""
