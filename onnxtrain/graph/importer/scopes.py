"""Give the tensors of subgraphs names that tell them apart. ONNX lets each graph reuse a name."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.io.editor import claim

#: The new name of a tensor, by its graph's position in `all_graphs` and its name in the file.
Renamed: TypeAlias = dict[tuple[int, str], str]


def separate_names(model: ir.Model) -> Renamed:
    """Rename what a subgraph defines under the name of a stored tensor or one of the main graph.

    Stored tensors of one name and one content stay as they are, and so train as one weight.
    """
    graphs = list(_graphs(model.graph))
    graphs += [g for function in model.functions.values() for g in list(_graphs(function))[1:]]
    if len(graphs) == 1:
        return {}
    local = [(place, value) for place, graph in enumerate(graphs) for value in _defined(graph)]
    taken = {value.name or "" for _, value in local}
    owners: dict[str, ir.Value] = {}
    renamed: Renamed = {}
    # Users know a weight by its name, so stored tensors come first in the subgraphs.
    for place, value in sorted(local, key=lambda item: item[0] > 0 and not _is_stored(item[1])):
        name = value.name or ""
        if name not in owners:
            if place == 0 or _is_stored(value):
                owners[name] = value
        elif place > 0 and not _hold_the_same(owners[name], value):
            # Renaming would reach through the tensor into the protobuf model.
            content, value.const_value = value.const_value, None
            value.name = renamed[place, name] = claim(name, taken)
            value.const_value = content
    return renamed


def _graphs(root: ir.Graph | ir.Function) -> Iterator[ir.Graph | ir.Function]:
    yield root
    for node in root:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
                yield from _graphs(attribute.value)


def _defined(graph: ir.Graph | ir.Function) -> list[ir.Value]:
    stored = graph.initializers.values() if isinstance(graph, ir.Graph) else ()
    values = (*graph.inputs, *stored, *(value for node in graph for value in node.outputs))
    return [value for value in dict.fromkeys(values) if value.name]


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return value.const_value is not None
    return node.op_type == "Constant" and not node.domain


def _hold_the_same(a: ir.Value, b: ir.Value) -> bool:
    if not (_is_stored(a) and _is_stored(b)):
        return False
    x, y = map(ir.convenience.get_const_tensor, (a, b))
    return x is not None and y is not None and x.dtype == y.dtype and np.array_equal(x, y)
