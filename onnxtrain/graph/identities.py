"""Algebraic identities, applied as each operator is built.

They let rules and losses be written as their formulas and still cost few nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.shapes import broadcast
from onnxtrain.graph.values import Op, Value, is_float, is_known

if TYPE_CHECKING:
    from onnxtrain.graph.builder import Builder


def split_scale(value: Value) -> tuple[float, Value]:
    """Write a value as a constant times another value."""
    if (product := value.made_by("Mul")) and (scale := product.inputs[1].scalar) is not None:
        return scale, product.input
    return 1.0, value


def _mul(g: Builder, op: Op) -> Value | None:
    a, b = op.inputs
    if a.scalar is not None and b.scalar is None:
        return b * a
    if b.scalar == 1:
        return a
    if b.scalar is not None and is_float(a.dtype):
        scale, base = split_scale(a)
        limits = np.finfo(np.float16 if a.dtype.itemsize == 2 else np.float32)
        if base is not a and float(limits.tiny) < abs(scale * b.scalar) < float(limits.max):
            return base * (scale * b.scalar)
    return _expand_last(g, op) if (gelu := _gelu(g, op)) is None else gelu


def _gelu(g: Builder, op: Op) -> Value | None:
    """``x·(erf(x/√2) + 1)``, as exports before opset 20 write it. Gelu keeps fewer tensors."""
    for (p, x), (q, gate) in itertools.permutations(map(split_scale, op.inputs)):
        total = gate.made_by("Add")
        if total is None or x.dtype != np.float32:
            continue
        for term, one in itertools.permutations(total.inputs):
            if one.scalar == 1 and (erf := term.made_by("Erf")):
                scale, base = split_scale(erf.input)
                if (quotient := base.made_by("Div")) and (divisor := quotient.inputs[1].scalar):
                    scale, base = scale / divisor, quotient.input
                if base is x and math.isclose(scale, math.sqrt(0.5), rel_tol=1e-7):
                    return g.Gelu(x) * (2 * p * q)
    return None


def _expand_last(g: Builder, op: Op) -> Value | None:
    """Multiply before expanding. Broadcasting then often makes the expansion unnecessary."""
    for expanded, other in (op.inputs, op.inputs[::-1]):
        if expand := expanded.made_by("Expand"):
            return g.Expand(expand.input * other, expand.inputs[1])
    return None


def _add(g: Builder, op: Op) -> Value | None:
    a, b = op.inputs
    if a is b and a.constant is None:
        return a * 2
    for left, right in ((a, b), (b, a)):
        if right.scalar == 0:
            return left
        scale, base = split_scale(right)
        if scale == -1:
            return left - base
    return None


def _pow(g: Builder, op: Op) -> Value | None:
    base, exponent = op.inputs
    if exponent.scalar == 1:
        return base
    return base * base if exponent.scalar == 2 else None


def _reshape(g: Builder, op: Op) -> Value | None:
    request = op.inputs[1].constant if op.inputs[1].constant is not None else op.inputs[1].symbolic
    if request is None:
        return None
    if tuple(request.tolist()) == op.input.shape:
        return op.input
    earlier = op.input.made_by("Reshape")
    if earlier and all(is_known(size) and size != 0 for size in request.ravel().tolist()):
        return g.Reshape(earlier.input, op.inputs[1])
    return None


def _expand(g: Builder, op: Op) -> Value | None:
    request = op.inputs[1].constant if op.inputs[1].constant is not None else op.inputs[1].symbolic
    if request is None or op.input.shape is None:
        return None
    unchanged = broadcast([op.input.shape, tuple(request.tolist())]) == op.input.shape
    return op.input if unchanged else None


def _transpose(g: Builder, op: Op) -> Value | None:
    if (perm := op.attributes.get("perm")) is None:
        return None
    if list(perm) == sorted(perm):
        return op.input
    earlier = op.input.made_by("Transpose")
    if earlier and (first := earlier.attributes.get("perm")):
        return g.Transpose(earlier.input, perm=[first[axis] for axis in perm])
    return None


IDENTITIES: dict[str, Callable[[Builder, Op], Value | None]] = {
    "Add": _add,
    "Cast": lambda g, op: op.input if to_dtype(op.attributes["to"]) == op.input.dtype else None,
    "Concat": lambda g, op: op.input if len(op.inputs) == 1 else None,
    "Div": lambda g, op: op.input if op.inputs[1].scalar == 1 else None,
    "Expand": _expand,
    "Identity": lambda g, op: op.input,
    "Mul": _mul,
    "Pow": _pow,
    "Reshape": _reshape,
    "Sub": lambda g, op: op.input if op.inputs[1].scalar == 0 else None,
    "Transpose": _transpose,
}
