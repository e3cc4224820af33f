"""pir as a part of other frameworks: PyTorch and xDSL."""
