"""Free a graph of the batch size that its exporter baked into Reshape nodes."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from onnxtrain.graph import Builder, Dim, Value
from onnxtrain.graph.importer.trace import Hook
from onnxtrain.graph.values import is_known


def free_reshapes(
    g: Builder, graph: ir.Graph, inputs: Iterable[str], size: int, rows: int | Value
) -> Hook:
    """Guess which of a Reshape's sizes is the batch, and put `rows` there. Check the result."""
    from_data = set(inputs)
    for node in graph:
        if any(value and value.name in from_data for value in node.inputs):
            from_data.update(value.name or "" for value in node.outputs)

    def hook(node: ir.Node, values: list[Value], attributes: dict[str, Any]) -> list[Value] | None:
        if node.op_type != "Reshape" or not (request := _known_sizes(values[1])):
            return None
        if getattr(node.inputs[0], "name", None) not in from_data or values[0].constant is not None:
            return None
        dims: list[Any] = [
            n if isinstance(n, int) else g.Gather(values[1], [i]) for i, n in enumerate(request)
        ]
        if size in dims and (-1 not in dims or dims[0] == size):
            dims[dims.index(size)] = rows
        elif -1 not in dims:
            dims[0] = -1
        return [g.reshape(values[0], dims)]

    return hook


def _known_sizes(request: Value) -> list[Dim]:
    content = request.symbolic if request.constant is None else request.constant
    sizes = [] if content is None else content.tolist()
    return sizes if all(map(is_known, sizes)) else []
