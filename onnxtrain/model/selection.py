"""Choose the weights to train, and draw fresh ones."""

import difflib
import fnmatch
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.roles import Role

Selection: TypeAlias = str | Iterable[str] | int | None


def select_weights(roles: Mapping[str, Role], selection: Selection) -> list[str]:
    """List the names that ``weights_to_train=selection`` stands for, in the order of the layers."""
    trainable = [name for name, role in roles.items() if not role.reason]
    if selection is None or isinstance(selection, numbers.Integral):
        if not trainable:
            found = "".join(f"\n  - {n}: {role.reason}" for n, role in list(roles.items())[:10])
            raise UnsupportedModelError(
                "The model has no float weights to train."
                + (f" To train one of these, name it in weights_to_train:{found}" if found else "")
            )
        return trainable if selection is None else _last_layers(roles, trainable, int(selection))
    patterns = [selection] if isinstance(selection, str) else selection
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"weights_to_train must be names, patterns or an int, not {selection!r}.")
    chosen = {name for pattern in patterns for name in _matching(roles, trainable, pattern)}
    if not chosen:
        raise ValueError("weights_to_train is empty, so there is nothing to train.")
    return [name for name in roles if name in chosen]


def _last_layers(roles: Mapping[str, Role], trainable: list[str], count: int) -> list[str]:
    """A layer is a kernel, with the biases and normalizations between it and the next."""
    kernels = {roles[name].layer for name in trainable if roles[name].kind == "kernel"}
    layers = sorted(kernels or {roles[name].layer for name in trainable})
    if not 1 <= count <= len(layers):
        raise ValueError(f"weights_to_train={count}, but the model has {len(layers)} layers.")
    return [
        name for name in trainable if count == len(layers) or roles[name].layer >= layers[-count]
    ]


def _matching(roles: Mapping[str, Role], trainable: list[str], pattern: str) -> list[str]:
    """An exact name can pick any tensor. A pattern picks only among the weights."""
    if pattern in roles:
        return [pattern]
    found = [name for name in trainable if fnmatch.filter([name, *roles[name].aliases], pattern)]
    if not found:
        close = difflib.get_close_matches(pattern, trainable, 5) or trainable[:10]
        raise ValueError(
            f"weights_to_train has {pattern!r}, which matches no weight and no node with weights. "
            f"The model's {len(trainable)} weights include {close}."
        )
    return found


def draw_weights(
    weights: Arrays, roles: Mapping[str, Role], rng: np.random.Generator
) -> dict[str, Array]:
    """Draw fresh values: He's for convolutions, Glorot's for kernels, 1 for scales, else 0."""
    return {name: _draw(w.shape, roles[name], rng).astype(w.dtype) for name, w in weights.items()}


def _draw(shape: tuple[int, ...], role: Role, rng: np.random.Generator) -> Array:
    reader = role.op.kind if role.op else ""
    if role.kind != "kernel":
        return np.full(shape, 0.25 if reader == "PRelu" else float(role.kind == "scale"))
    fans = math.prod(shape[1:]) if "Conv" in reader else sum((1, 1, *shape)[-2:])
    bound = math.sqrt(6 / fans)
    return rng.uniform(-bound, bound, shape)
