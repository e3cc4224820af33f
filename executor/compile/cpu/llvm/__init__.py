"""Writing LLVM IR, and turning it into object files."""
