"""Writes a program as a shared library that needs no Python, with its header and its weights."""
