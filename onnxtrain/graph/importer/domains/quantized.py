"""The operators that compute on quantized tensors."""

from onnxtrain.graph.builder import Lowering

LOWERINGS: dict[str, Lowering] = {}
