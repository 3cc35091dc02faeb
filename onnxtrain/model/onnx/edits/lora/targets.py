"""Choose the linear layers that LoRA adapts."""

import difflib
import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph.importer.domains.quantized.layers import float_kind
from onnxtrain.model.onnx.edits.lora.products import Product, Products
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.weights import AMONG_QUANTIZED
from onnxtrain.model.roles import Role
from onnxtrain.model.unnamed import QUANTIZED

TIED = "it is tied to an embedding"
_FACTOR = re.compile(r"\.lora_[AB](_\d+)?$")
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "com.microsoft::QAttention")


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
    model: PreparedModel, roles: Mapping[str, Role]
) -> tuple[list[Target], dict[str, str]]:
    """List the layers that can be adapted, in order, and why any others cannot."""
    index, found, refused = Products(model.skeleton.proto), [], {}
    for name, role in roles.items():
        is_weight = role.kind == "kernel" and role.reason in ("", QUANTIZED, AMONG_QUANTIZED)
        kinds = {float_kind(op) for op in role.readers}
        if not is_weight or kinds.isdisjoint(_PRODUCTS) or _FACTOR.search(name):
            continue
        names = [name, *(node.name for node, _ in index.readers[name]), *role.aliases]
        floats = name in model.arrays
        if "Gather" in kinds:
            refused[name] = TIED
        elif name not in index.stored or name in model.slots:
            refused[name] = "it is not stored as a tensor of its own"
        elif products := index.of(name):
            first = products[0]
            found.append(Target(name, names, first.shape, first.transposed, floats, products))
        elif floats and model.arrays[name].ndim == 2:
            turned = bool(role.op and role.op.get("transB"))
            n_in, n_out = model.arrays[name].shape[:: -1 if turned else 1]
            found.append(Target(name, names, (n_in, n_out), turned, True, ()))
        elif not floats:
            refused[name] = (
                "it is quantized, and is read otherwise than as the W of plain products x·W"
            )
    return found, refused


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
