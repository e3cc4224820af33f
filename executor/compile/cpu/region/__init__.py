"""The native function for a list of instructions: its control flow, its checks and its ownership."""
