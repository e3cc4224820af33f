"""The kernels of attention, whose memory is linear in the lengths: `tiles` for many queries, and `rows` for a few."""
