"""Visit the parts of a protobuf model, without recursion, so that no depth is too great."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import onnx

NodeHolder: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def roots(model: onnx.ModelProto) -> list[NodeHolder]:
    """The main graph and the local functions."""
    return [model.graph, *model.functions]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def graphs_in(root: NodeHolder) -> Iterator[tuple[NodeHolder, int]]:
    """`root` and all its subgraphs in order, each with the number of graphs around it."""
    pending = [(root, 0)]
    while pending:
        body, depth = pending.pop()
        yield body, depth
        inner = [graph for node in body.node for graph in subgraphs(node)]
        pending += [(graph, depth + 1) for graph in reversed(inner)]


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """`graph` and all its subgraphs."""
    return [body for body, _ in graphs_in(graph) if isinstance(body, onnx.GraphProto)]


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
