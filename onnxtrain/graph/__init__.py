"""Build, read and rewrite ONNX graphs. Nothing here knows about training."""

from onnxtrain.graph.builder import Builder, Operand
from onnxtrain.graph.importer.trace import trace
from onnxtrain.graph.io.export import to_model
from onnxtrain.graph.values import (
    ABSENT,
    Array,
    Arrays,
    Body,
    Dim,
    DType,
    Op,
    Shape,
    Tensors,
    Value,
    ops_behind,
)

__all__ = [
    "ABSENT",
    "Array",
    "Arrays",
    "Body",
    "Builder",
    "DType",
    "Dim",
    "Op",
    "Operand",
    "Shape",
    "Tensors",
    "Value",
    "ops_behind",
    "to_model",
    "trace",
]
