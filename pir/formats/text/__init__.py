"""Reads the text form of the IR, described in docs/ir.md. `pir.dialects.printer` writes it."""

MAX_CONSTANT_BYTES = 16 << 30
MAX_LISTED = 1 << 20
"""The most numbers that one literal may list. More belong in the weights file."""
