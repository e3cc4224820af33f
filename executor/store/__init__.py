"""Compiled code on the disk: the cache and compiled files."""
