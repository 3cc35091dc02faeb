"""Load, validate, edit and write ONNX's protobuf models."""
