"""Operators that write updates into a copy of a tensor."""

import numpy as np

from onnxtrain.backward.registry import Gradients, decomposition, rule
from onnxtrain.backward.rules.gathering import along, counting, positions
from onnxtrain.backward.rules.masks import equal, is_zero
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.scatter import scatter_nd


@rule("ScatterElements")
def _scatter_elements(g: Builder, op: Op, dy: Value) -> Gradients:
    x, indices, updates = op.inputs
    reduction = op["reduction"]

    def read(source: Value) -> Value:
        return g.GatherElements(source, indices, axis=op["axis"])

    def write(target: Value, values: Value, reduction: str = "none") -> Value:
        return g.ScatterElements(target, indices, values, axis=op["axis"], reduction=reduction)

    if reduction == "add":
        return dy, None, read(dy)
    if reduction == "mul":
        zero = is_zero(g, updates)
        nonzero = updates + zero
        other_zeros = read(write(g.full_like(x, 0), zero, "add")) - zero
        others = read(write(x, nonzero, "mul")) / nonzero * is_zero(g, other_zeros)
        return write(dy, updates, "mul"), None, read(dy) * others
    if reduction in ("max", "min"):
        # Elements that tie share the gradient equally.
        stays, wins = equal(g, x, op.output), equal(g, updates, read(op.output))
        share = dy / write(stays, wins, "add")
        return share * stays, None, read(share) * wins
    # Of several updates to one place, only the last is kept.
    order = positions(g, updates)
    last = read(write(g.Expand(g.constant(0, np.int64), g.Shape(x)), order))
    kept = g.cast(g.Equal(last, order), dy.dtype)
    return write(dy, g.full_like(updates, 0)), None, read(dy) * kept


@decomposition("ScatterND")
def _scatter_nd(g: Builder, op: Op) -> Value:
    x, indices, updates = op.inputs
    return scatter_nd(g, x, indices, updates, op["reduction"])


@rule("TensorScatter")
def _tensor_scatter(g: Builder, op: Op, dy: Value) -> Gradients:
    cache, update = op.inputs[:2]
    starts, axis = op.optional(2), op["axis"]
    targets = along(g, counting(g, update, axis), axis, cache.rank)
    if starts is not None:
        targets = targets + along(g, starts, 0, cache.rank)
    if op["mode"] == "circular":
        targets = g.Mod(targets, g.dim(cache, axis))
    return (
        g.TensorScatter(dy, g.full_like(update, 0), starts, **op.attributes),
        g.GatherElements(dy, g.Expand(targets, g.Shape(update)), axis=axis),
    )
