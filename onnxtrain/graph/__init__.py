"""Build, read and rewrite ONNX graphs. Nothing here knows about training."""

from onnxtrain.graph.builder import Builder, Operand
from onnxtrain.graph.importer.trace import trace
from onnxtrain.graph.io.export import to_model
from onnxtrain.graph.values import ABSENT, Array, Body, Dim, DType, Op, Shape, Value, ops_behind

__all__ = [
    "ABSENT",
    "Array",
    "Body",
    "Builder",
    "DType",
    "Dim",
    "Op",
    "Operand",
    "Shape",
    "Value",
    "ops_behind",
    "to_model",
    "trace",
]
