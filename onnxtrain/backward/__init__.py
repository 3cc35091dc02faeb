"""Reverse-mode differentiation of ONNX graphs, in standard operators."""

from onnxtrain.backward import rules as rules  # Importing the rules registers them.
from onnxtrain.backward.sweep import gradients, with_gradient

__all__ = ["gradients", "with_gradient"]
