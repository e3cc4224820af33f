"""Layers that several file formats have, composed from the core ops. Nothing here knows any one format.

Tensors with channels are [batch, channels, *spatial]. A size may be an int or a `tensor<i64>` value.
"""
