"""Put a graph's nodes in order. ONNX asks for that, but onnxruntime runs files without it."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

import onnx

from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph.io.protos import NodeHolder, roots, subgraphs


def sort_nodes(model: onnx.ModelProto) -> None:
    """Have every node follow those that it reads. A graph that is in order stays as it is.

    Raises UnsupportedModelError unless each tensor is computed once, and not from itself.
    """
    for body in roots(model):
        if missing := _sort(body):
            raise UnsupportedModelError(f"nothing computes the tensors {listed(sorted(missing))}.")


def _sort(body: NodeHolder) -> set[str]:
    """Returns the names that `body` takes from the graphs around it."""
    if isinstance(body, onnx.GraphProto):
        given = {value.name for value in body.input} | {t.name for t in body.initializer}
        results = {value.name for value in body.output}
    else:
        given, results = set(body.input), set(body.output)
    nodes = list(body.node)
    reads = [set(node.input).union(*map(_sort, subgraphs(node))) for node in nodes]
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise UnsupportedModelError(f"tensor {name!r} is defined twice.")
            producers[name] = index
    needs = {
        index: sorted(producers[name] for name in names if name in producers)
        for index, names in enumerate(reads)
    }
    if any(earlier and earlier[-1] >= index for index, earlier in needs.items()):
        places = _places(nodes, needs)
        body.node.sort(key=lambda node: places[tuple(node.output)])
    return results.union(*reads) - given - producers.keys() - {""}


def _places(
    nodes: list[onnx.NodeProto], needs: Mapping[int, list[int]]
) -> dict[tuple[str, ...], int]:
    """The new place of each node, which is known by its outputs."""
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        names = [max(nodes[index].output) for index in error.args[1][1:]]
        raise UnsupportedModelError(
            f"its graph has a cycle through the tensors {listed(names)}."
        ) from None
    return {tuple(nodes[index].output): place for place, index in enumerate(order)}
