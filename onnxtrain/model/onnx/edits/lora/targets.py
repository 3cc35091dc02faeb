"""Choose the linear layers that LoRA adapts."""

import difflib
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph.io.protos import all_graphs, subgraphs
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.values import is_float
from onnxtrain.model.onnx.edits.lora.products import Product, Products
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.roles import Role

TIED = "it is tied to an embedding"
_FACTORS = (".lora_A", ".lora_B")


@dataclass(frozen=True)
class Target:
    """A stored matrix that the rows are multiplied by."""

    kernel: str
    #: Its name, and whatever else a pattern can match.
    names: Sequence[str]
    #: As in `Product`.
    shape: tuple[int, int]
    transposed: bool
    is_float: bool
    #: The nodes that can take a side branch. With none, the update is added to the matrix itself.
    products: Sequence[Product]


def linear_layers(
    model: PreparedModel, roles: Mapping[str, Role], outputs: Collection[str]
) -> tuple[list[Target], dict[str, str]]:
    """List the layers ahead of `outputs` that can be adapted, and why any others cannot."""
    index, found, refused = Products(model.skeleton.proto), [], {}
    needed = _needed(model.skeleton.proto.graph, outputs)
    for name, tensor in index.stored.items():
        floats, role = is_float(to_dtype(tensor.data_type)), roles.get(name)
        if name not in needed or not tensor.dims or any(mark in name for mark in _FACTORS):
            continue
        if floats and (role is None or role.kind != "kernel" or role.reason):
            continue
        names = [name, *(n.name for n in index.readers[name]), *(role.aliases if role else ())]
        readers = " ".join(op.kind for op in (role.readers if role else ()))
        multiplies = any(kind in readers for kind in ("MatMul", "Gemm", "Einsum", "Attention"))
        if multiplies and "Gather" in readers:
            refused[name] = TIED
        elif products := index.of(name):
            first = products[0]
            found.append(Target(name, names, first.shape, first.transposed, floats, products))
        elif multiplies and floats and len(tensor.dims) == 2 and name not in model.slots:
            turned = bool(role and role.op and role.op.get("transB"))
            n_in, n_out = tensor.dims[:: -1 if turned else 1]
            found.append(Target(name, names, (n_in, n_out), turned, True, ()))
        elif multiplies:
            refused[name] = "its layer cannot take a side branch"
    order = {name: place for place, name in enumerate(needed)}
    return sorted(found, key=lambda target: -order[target.kernel]), refused


def choose(
    layers: Sequence[Target], refused: Mapping[str, str], patterns: Sequence[str] | None
) -> list[Target]:
    """Pick the layers that LoRA's ``targets`` stand for."""
    if not layers:
        why = "".join(f" {name!r} is left out: {refused[name]}." for name in list(refused)[:2])
        raise UnsupportedModelError(f"The model has no linear layer for LoRA to adapt.{why}")
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = (x for x in layers if x.kernel == pattern or fnmatch.filter(x.names, pattern))
        if not (found := {layer.kernel for layer in matches}):
            raise ValueError(f"targets of LoRA has {pattern!r}, {_why(layers, refused, pattern)}.")
        chosen |= found
    return [layer for layer in layers if layer.kernel in chosen]


def _why(layers: Sequence[Target], refused: Mapping[str, str], pattern: str) -> str:
    for name in fnmatch.filter(refused, pattern):
        return f"but {name!r} cannot be adapted: {refused[name]}"
    if any(pattern in name for layer in layers for name in layer.names):
        return f"which is only part of a name. Write '*{pattern}*'"
    kernels = [layer.kernel for layer in layers]
    close = difflib.get_close_matches(pattern, kernels, 5) or kernels
    return f"which matches no linear layer. The model's {len(layers)} include {listed(close)}"


def _needed(graph: onnx.GraphProto, outputs: Collection[str]) -> dict[str, None]:
    """List the tensors that `outputs` are computed from, the last ones first."""
    names = dict.fromkeys(outputs)
    for node in reversed(graph.node):
        if any(name in names for name in node.output):
            inner = [n for body in subgraphs(node) for each in all_graphs(body) for n in each.node]
            names |= {name: None for each in (*inner[::-1], node) for name in each.input}
    return names
