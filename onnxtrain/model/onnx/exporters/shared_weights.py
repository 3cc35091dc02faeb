"""Separate the weights that an exporter merged only because their values were equal.

PyTorch's exporters keep one copy of equal tensors. In a model that is not yet trained, that ties
all zero biases of a size together, a normalization's scale to its running variance, and each layer
of an nn.TransformerEncoder to the first.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from onnxtrain.graph import Arrays
from onnxtrain.graph.io.editor import claim
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.model.onnx.exporters.pytorch import FILLER, Provenance, module_of
from onnxtrain.model.roles import Role

_FLOATS = tuple(getattr(onnx.TensorProto, t) for t in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"))
# How the TorchScript exporter names a parameter that it has transposed or otherwise rearranged.
_REARRANGED = "onnx::"
#: The name of a parameter, or else what `_layer` gives.
_Owner: TypeAlias = str | tuple[str, int] | None


def untie(model: Skeleton) -> tuple[Skeleton, dict[str, str]]:
    """Give each layer its own copy of such a tensor, in place. The model computes the same.

    Also returns the name of the original for that of each copy.
    """
    provenance, graph, weights = Provenance(model.proto), model.proto.graph, dict(model.weights)
    if not provenance.from_pytorch:
        return model, {}
    copies = {}
    found = _copy_aliases(graph, weights), _copy_for_each_reader(graph, weights, provenance)
    for copy, original in chain(*found):
        copies[copy] = original
        if original in weights:
            weights[copy] = weights[original]
    return model.edited(model.proto, weights), copies


def untied_weights(
    roles: Mapping[str, Role], arrays: Arrays, copies: Mapping[str, str]
) -> dict[str, str]:
    """Describe the weights that train apart from their equals: `copies`, and any stored twice."""
    weights = [name for name, role in roles.items() if not role.reason]
    found = {
        name: f"a copy of {copies[name]}, with which the exporter merged it"
        for name in weights
        if name in copies
    }
    earlier: dict[tuple[int, bytes], list[str]] = defaultdict(list)
    for name in weights:
        array = arrays[name].squeeze()
        if name in found or roles[name].kind != "kernel" or array.min() == array.max():
            continue
        # A transpose has the same diagonal, so few pairs are compared in full.
        diagonal = array.diagonal() if array.ndim == 2 else array.flat[:16]
        for other in (alike := earlier[array.size, diagonal.tobytes()]):
            if np.array_equal(array, twin := arrays[other].squeeze()):
                found.setdefault(name, f"equal to {other}")
            elif np.array_equal(array.T, twin):
                found.setdefault(name, f"the transpose of {other}")
        alike.append(name)
    return found


def _copy_aliases(graph: onnx.GraphProto, hollow: Arrays) -> Iterator[tuple[str, str]]:
    """The TorchScript exporter leaves an Identity under the name of each tensor that it merges."""
    tensors, outputs = _weights(graph), {output.name for output in graph.output}
    aliases = [
        node
        for node in graph.node
        if node.op_type == "Identity" and node.input[0] in tensors and node.output[0] not in outputs
    ]
    modules = {
        name: module_of(node)
        for node in reversed(graph.node)
        if node.op_type != "Identity"
        for name in node.input
    }
    # Training makes separate parameters differ, so in a trained model equal ones are shared.
    untrained = any(
        not node.output[0].startswith(_REARRANGED) or _is_uniform(tensors[node.input[0]], hollow)
        for node in aliases
    )
    by_module = {name: {modules.get(name, ""): name} for name in tensors}
    for node in aliases if untrained else ():
        source, alias = node.input[0], node.output[0]
        module = modules.get(alias, "")
        # A module that is called again has a number added to its name.
        first_call = re.sub(r"_\d+(?=\.|$)", "", module)
        if module and alias.startswith(_REARRANGED):
            earlier = by_module[source]
            if shared := earlier.get(module) or earlier.get(first_call):
                node.input[0] = shared
                continue
            earlier[module] = alias
        elif alias.startswith(_REARRANGED) and not _is_uniform(tensors[source], hollow):
            continue
        _copy(graph, tensors[source], alias)
        graph.node.remove(node)
        yield alias, source


def _copy_for_each_reader(
    graph: onnx.GraphProto, hollow: Arrays, provenance: Provenance
) -> Iterator[tuple[str, str]]:
    """The dynamo exporter has all the layers read one tensor."""
    tensors = _weights(graph)
    producers = {name: node for node in graph.node for name in node.output}
    readers: dict[str, dict[_Owner, list[tuple[onnx.NodeProto, int]]]] = defaultdict(dict)
    for node, index, name in provenance.uses():
        if name in tensors:
            owner: _Owner = provenance.argument(node, index)
            if owner is None and (layer := _layer(node, index, producers)):
                owner = layer if _is_uniform(tensors[name], hollow) else None
            readers[name].setdefault(owner, []).append((node, index))
    taken = {*producers, *(t.name for t in graph.initializer), *(x.name for x in graph.input)}
    for name, by_owner in readers.items():
        by_owner.pop(None, None)  # Readers of no known layer keep the original.
        keeper = name if name in by_owner else next(iter(by_owner), None)
        for owner in (owner for owner in by_owner if owner != keeper):
            wanted = owner if isinstance(owner, str) and owner != FILLER else name
            copy = claim(wanted, taken)
            _copy(graph, tensors[name], copy)
            for node, index in by_owner[owner]:
                node.input[index] = copy
            yield copy, name


def _layer(
    node: onnx.NodeProto, index: int, producers: Mapping[str, onnx.NodeProto]
) -> tuple[str, int] | None:
    """Find what tells one layer's bias or scale from another's, in a file without notes.

    A layer that is applied twice has one kernel.
    """
    if module_of(node):
        return None  # The TorchScript exporter has a tensor read twice only if it is shared.
    if node.op_type.endswith("Normalization"):
        return node.output[0], index
    if node.op_type in ("Gemm", "Conv", "ConvTranspose") and index == 2:
        return node.input[1], 2
    if node.op_type == "Add":
        product = producers.get(node.input[1 - index])
        return (product.input[1], 2) if product and product.op_type == "MatMul" else None
    return None


def _weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {t.name: t for t in graph.initializer if t.dims and t.data_type in _FLOATS}


def _is_uniform(tensor: onnx.TensorProto, hollow: Arrays) -> bool:
    array = hollow[tensor.name] if tensor.name in hollow else numpy_helper.to_array(tensor)
    return bool(np.all(array == array.flat[:1]))


def _copy(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str) -> None:
    copy = graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
