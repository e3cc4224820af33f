"""Products with a weight that is stored as codes and scales: the encodings of GGUF, and the blocks of ONNX."""
