"""The text form of the IR, described in docs/ir.md."""

FORMAT_VERSION = 1
