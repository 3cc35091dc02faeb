"""The ``onnxtrain`` command. Only a command that runs imports onnx and scikit-learn."""

from onnxtrain.cli.running import main

__all__ = ["main"]
