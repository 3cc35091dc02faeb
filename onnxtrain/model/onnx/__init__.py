"""Open an ONNX file for training, and write trained weights back into it."""
