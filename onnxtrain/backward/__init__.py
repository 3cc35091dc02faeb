"""Reverse-mode differentiation of ONNX graphs, in standard operators."""

from onnxtrain.backward import rules as rules  # Importing the rules registers them.
from onnxtrain.backward.sweep import blocking_ops, gradients

__all__ = ["blocking_ops", "gradients"]
