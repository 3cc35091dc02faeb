"""Reverse-mode differentiation of ONNX graphs, in standard operators."""

from onnxtrain.backward import rules as rules  # Importing the rules registers them.
from onnxtrain.backward.sweep import gradients

__all__ = ["gradients"]
