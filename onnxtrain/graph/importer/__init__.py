"""Read an ONNX model into the builder, in standard operators of one opset."""
