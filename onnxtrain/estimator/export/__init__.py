"""Export models that hold our estimators: through `to_onnx`, and through skl2onnx itself."""
