"""Choose the weights to train, and draw fresh ones."""

import difflib
import fnmatch
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.roles import Role
from onnxtrain.model.unnamed import QUANTIZED

Selection: TypeAlias = str | Iterable[str] | int | None


def select_weights(roles: Mapping[str, Role], selection: Selection) -> list[str]:
    """List the names that ``weights_to_train=selection`` stands for, in the order of the layers."""
    trainable = [name for name, role in roles.items() if not role.reason]
    if selection is None or isinstance(selection, numbers.Integral):
        if not trainable and any(role.reason == QUANTIZED for role in roles.values()):
            raise UnsupportedModelError(
                "The model has no float weights to train. Quantized ones need "
                "train_quantized=True, or adapter=LoRA() with weights_to_train=None."
            )
        if not trainable:
            likely_first = sorted(roles.items(), key=lambda item: not item[1].missed)
            found = _by_reason({name: role for name, role in likely_first if role.named})
            unnamed = _by_reason({name: role for name, role in likely_first if not role.named})
            raise UnsupportedModelError(
                "The model has no float weights to train."
                + (f" To train one of these, name it in weights_to_train:{found}" if found else "")
                + (f"\nThese cannot be trained:{unnamed}" if unnamed else "")
            )
        return trainable if selection is None else _last_layers(roles, trainable, int(selection))
    patterns = [selection] if isinstance(selection, str) else selection
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(
            f"weights_to_train must be names, patterns or an int, not {shortened(repr(selection))}."
        )
    chosen = {name for pattern in patterns for name in _matching(roles, trainable, pattern)}
    if not chosen:
        raise ValueError("weights_to_train is empty, so there is nothing to train.")
    return [name for name in roles if name in chosen]


def selection_notes(roles: Mapping[str, Role], selection: Selection) -> list[str]:
    """List the warnings about what `selection` asks for, but we cannot give or cannot be sure of.

    A choice by name has none. A count of layers has none about what lies ahead of them.
    """
    missed = {name: role for name, role in roles.items() if role.missed}
    if not missed or not (selection is None or isinstance(selection, numbers.Integral)):
        return []
    if selection is not None:
        first = min(roles[name].layer for name in select_weights(roles, selection))
        missed = {name: role for name, role in missed.items() if role.layer >= first}
    note = (
        f"weights_to_train={selection} leaves out tensors that look like weights:"
        f"{_by_reason(missed)}\n"
        "To accept this, choose by name or pattern: weights_to_train='*' trains what None does. "
        "A float tensor that has a gradient can be added by its exact name."
    )
    return [note] if missed else []


def _by_reason(roles: Mapping[str, Role]) -> str:
    """List a few names for each of a few reasons, one reason to a line."""
    names = defaultdict(list)
    for name, role in roles.items():
        names[role.reason].append(name)
    lines = [
        ", ".join(some[:3]) + (f" and {len(some) - 3} more" if some[3:] else "") + f": {reason}"
        for reason, some in names.items()
    ]
    shown = [*lines[:5], "others, which inspect_model lists"] if lines[5:] else lines
    return "".join(f"\n  - {line}" for line in shown)


def shared_weights(roles: Mapping[str, Role]) -> dict[str, list[str]]:
    """List the nodes that read each weight, if there are several."""
    return {
        name: [repr(op) for op in role.readers]
        for name, role in roles.items()
        if not role.reason and len(role.readers) > 1
    }


def _last_layers(roles: Mapping[str, Role], trainable: list[str], count: int) -> list[str]:
    """A layer is a kernel, with the biases and normalizations between it and the next."""
    counted = (role for role in roles.values() if role.reason in ("", QUANTIZED))
    kernels = {role.layer for role in counted if role.kind == "kernel"}
    layers = sorted(kernels or {roles[name].layer for name in trainable})
    if not 1 <= count <= len(layers):
        raise ValueError(f"weights_to_train={count}, but the model has {len(layers)} layers.")
    first = -math.inf if count == len(layers) else layers[-count]
    if not (chosen := [name for name in trainable if roles[name].layer >= first]):
        raise UnsupportedModelError("The last layers are quantized, and need train_quantized=True.")
    return chosen


def _matching(roles: Mapping[str, Role], trainable: list[str], pattern: str) -> list[str]:
    """An exact name can pick any tensor. A pattern picks only among the weights."""
    if pattern in roles:
        if not roles[pattern].named:
            raise UnsupportedModelError(f"{pattern!r} cannot be trained: {roles[pattern].reason}.")
        return [pattern]
    found = [name for name in trainable if _matches(roles, name, pattern)]
    if not found:
        close = difflib.get_close_matches(pattern, trainable, 5) or trainable[:10]
        raise ValueError(
            f"weights_to_train has {pattern!r}, which matches no weight and no node with weights. "
            f"The model's {len(trainable)} weights include {close}."
        )
    return found


def _matches(roles: Mapping[str, Role], name: str, pattern: str) -> bool:
    if pattern in roles:
        return name == pattern
    return bool(fnmatch.filter([name, *roles[name].aliases], pattern))


def group_weights(
    roles: Mapping[str, Role], trained: Sequence[str], patterns: Iterable[str]
) -> dict[str, list[str]]:
    """Give each trained weight to the first of ``learning_rate``'s patterns that matches it.

    Only ``"*"`` may be left without any, and is then dropped.
    """
    groups, left = {}, list(trained)
    for pattern in patterns:
        if found := [name for name in left if _matches(roles, name, pattern)]:
            groups[pattern], left = found, [name for name in left if name not in found]
        elif pattern != "*":
            raise ValueError(
                f"learning_rate has {pattern!r}, {_why_unused(roles, trained, pattern)}."
            )
    if left:
        raise ValueError(
            f"No pattern of learning_rate matches {listed(left)}. Add '*' as the last one, or "
            "leave them out of weights_to_train."
        )
    return groups


def _why_unused(roles: Mapping[str, Role], trained: Sequence[str], pattern: str) -> str:
    matched = [name for name in roles if _matches(roles, name, pattern)]
    if any(name in trained for name in matched):
        return "but earlier patterns take all that it matches. The first match wins: move it up"
    if matched:
        return f"which matches only what is not trained: {listed(matched)}"
    close = difflib.get_close_matches(pattern, trained, 5) or trained[:10]
    return f"which matches no weight and no node. The {len(trained)} trained include {close}"


def draw_weights(
    weights: Arrays, roles: Mapping[str, Role], rng: np.random.Generator
) -> dict[str, Array]:
    """Draw fresh values: He's for convolutions, Glorot's for kernels, 1 for scales, else 0."""
    return {
        name: _draw(w.shape, roles[name], rng).astype(w.dtype, copy=False)
        for name, w in weights.items()
    }


def _draw(shape: tuple[int, ...], role: Role, rng: np.random.Generator) -> Array:
    reader = role.op.kind if role.op else ""
    if role.token:  # Zeros would pass for padding, and not train.
        return rng.normal(0, 0.02, shape)
    if role.kind != "kernel":
        return np.full(shape, 0.25 if reader == "PRelu" else float(role.kind == "scale"))
    fans = math.prod(shape[1:]) if "Conv" in reader else sum((1, 1, *shape)[-2:])
    bound = math.sqrt(6 / fans)
    return rng.uniform(-bound, bound, shape)
