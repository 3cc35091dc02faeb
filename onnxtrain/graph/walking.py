"""Visit the parts of a protobuf model, without recursion, so that no depth is too great."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import onnx

NodeHolder: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def roots(model: onnx.ModelProto) -> list[NodeHolder]:
    """The main graph and the local functions."""
    return [model.graph, *model.functions]


def graphs_in(root: NodeHolder) -> Iterator[tuple[NodeHolder, int]]:
    """`root` and all its subgraphs, each with the number of graphs around it."""
    pending = [(root, 0)]
    while pending:
        body, depth = pending.pop()
        yield body, depth
        for node in body.node:
            pending += [(a.g, depth + 1) for a in node.attribute if a.HasField("g")]


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor in the model: initializers and attributes, in subgraphs and functions too."""
    for root in roots(model):
        for body, _ in graphs_in(root):
            attributes = [attribute for node in body.node for attribute in node.attribute]
            if isinstance(body, onnx.GraphProto):
                yield from body.initializer
            else:
                attributes += body.attribute_proto
            for attribute in attributes:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
