"""Train a model's quantized tensors through float copies, and write integers back."""

from onnxtrain.model.quantized.search import quantized_weights, untrainable_weights
from onnxtrain.model.quantized.weight import QuantizedWeight

__all__ = ["QuantizedWeight", "quantized_weights", "untrainable_weights"]
