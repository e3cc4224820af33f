"""The text form of the IR, described in docs/ir.md."""

FORMAT_VERSION = 1

IMPLIED_SETTINGS = ("type", "data", "names")
"""The attributes that have a syntax of their own, and never stand in braces."""

MAX_CONSTANT_BYTES = 16 << 30
MAX_LISTED = 1 << 20
"""The most numbers that one literal may list. More belong in the weights file."""
