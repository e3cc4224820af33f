"""Calling a program as a function, and the state that such calls keep."""
