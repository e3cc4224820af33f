"""MLIR's generic form of a program, described in docs/ir.md. xDSL reads and prints it."""
