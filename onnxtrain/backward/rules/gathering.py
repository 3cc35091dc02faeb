"""Operators that pick elements. Each gradient goes back to where its element came from.

Repeated indices are summed with ScatterElements throughout. ScatterND's ``reduction="add"`` loses
updates when onnxruntime runs it on several threads.
"""

from collections.abc import Callable

import numpy as np

from onnxtrain.backward.registry import Gradients, decomposition, rule
from onnxtrain.graph import Builder, Op, Value

#: Up to this many rows, a product with a one-hot matrix is faster than ScatterElements.
_FEW_ROWS = 128


def positions(g: Builder, x: Value) -> Value:
    """The index of each element of `x` in the flattened tensor, in the shape of `x`."""
    return g.Reshape(g.Range(0, g.Size(x), 1), g.Shape(x), allowzero=1)


def counting(g: Builder, x: Value, axis: int) -> Value:
    """The vector 0, 1, 2... as long as an axis of `x`."""
    return g.Range(0, g.Gather(g.Shape(x), axis), 1)


def along(g: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, laid along `axis` for broadcasting against a tensor of rank `rank`."""
    trailing = range(1, rank - axis % rank)
    return g.Unsqueeze(vector, list(trailing)) if trailing else vector


def flat(g: Builder, x: Value) -> Value:
    return g.reshape(x, [-1])


def _resized(g: Builder, x: Value, axis: int, size: int | Value) -> Value:
    """The shape of `x` with another size for one axis."""
    return g.sizes(size if i == axis else g.dim(x, i) for i in range(x.rank))


def _zeros(g: Builder, shape: Value, like: Value) -> Value:
    return g.Expand(g.constant(0, like.dtype), shape)


def _add_at(g: Builder, slices: Value, indices: Value, axis: int, size: int | Value) -> Value:
    """Zeros with `size` places along `axis`, to which each slice is added at its index."""
    spread = g.Expand(along(g, indices, axis, slices.rank), g.Shape(slices))
    zeros = _zeros(g, _resized(g, slices, axis, size), slices)
    return g.ScatterElements(zeros, spread, slices, axis=axis, reduction="add")


def _last_uses(g: Builder, indices: Value, size: int | Value) -> Value:
    """For each of `size` places, where `indices` names it, or their length if they do not."""
    unused = g.Expand(g.Size(indices), g.sizes([size]))
    return g.ScatterElements(unused, indices, counting(g, indices, 0))


def pad_axis(g: Builder, x: Value, axis: int, before: int | Value, after: int | Value) -> Value:
    ends = ([n if i == axis else 0 for i in range(x.rank)] for n in (before, after))
    return g.Pad(x, g.sizes(n for end in ends for n in end))


def _put_at(g: Builder, slices: Value, indices: Value, axis: int, size: int | Value) -> Value:
    """`_add_at` for indices without repeats, which copies whole slices."""
    return g.Gather(pad_axis(g, slices, axis, 0, 1), _last_uses(g, indices, size), axis=axis)


def ungather(g: Builder, dy: Value, indices: Value, x: Value, axis: int) -> Value:
    """The gradient of `x` in ``Gather(x, indices, axis)``."""
    axis %= x.rank
    size, indices = g.dim(x, axis), flat(g, g.cast(indices, np.int64))
    count = g.dim(indices, 0)
    slices = g.Reshape(dy, _resized(g, x, axis, count), allowzero=1)
    if count == 1:
        before = indices + g.cast(indices < 0, np.int64) * size
        return g.reshape_like(pad_axis(g, slices, axis, before, size - 1 - before), x)
    if isinstance(size, int) and size <= _FEW_ROWS and (axis, x.rank) == (0, 2):
        hot = g.Equal(g.Unsqueeze(counting(g, x, 0), [1]), g.Mod(indices, size))
        return g.cast(hot, dy.dtype) @ slices
    if isinstance(size, int) and (not isinstance(count, int) or size > count):
        # An embedding: sum the repeats in a small tensor, so the large one is written only once.
        uses = _last_uses(g, indices, size)
        sums = _add_at(g, slices, g.Gather(uses, indices), axis, count + 1)
        return g.Gather(sums, uses, axis=axis)
    return _add_at(g, slices, indices, axis, size)


def unpick(g: Builder, dy: Value, x: Value, pick: Callable[[Value], Value]) -> Value:
    """The gradient of `x` in ``pick(x)``, for any `pick` that only copies elements."""
    sources = flat(g, pick(positions(g, x)))
    return g.reshape_like(_add_at(g, flat(g, dy), sources, 0, flat(g, g.Size(x))), x)


@decomposition("ai.onnx.ml::ArrayFeatureExtractor")
def _array_feature_extractor(g: Builder, op: Op) -> list[Value]:
    x, indices = op.inputs
    rows = g.Unsqueeze(x, [0]) if x.shape is not None and x.rank == 1 else x
    return [g.Gather(rows, flat(g, indices), axis=-1)]


@rule("Gather")
def _gather(g: Builder, op: Op, dy: Value) -> Gradients:
    x, indices = op.inputs
    if x.shape is None:
        return unpick(g, dy, x, lambda p: g.Gather(p, indices, axis=op["axis"]))
    return ungather(g, dy, indices, x, op["axis"])


@rule("GatherElements")
def _gather_elements(g: Builder, op: Op, dy: Value) -> Gradients:
    x, indices = op.inputs
    return g.ScatterElements(g.full_like(x, 0), indices, dy, axis=op["axis"], reduction="add")


@rule("TopK")
def _top_k(g: Builder, op: Op, dy: Value) -> Gradients:
    return g.ScatterElements(g.full_like(op.input, 0), op.outputs[1], dy, axis=op["axis"])


@rule("GatherND")
def _gather_nd(g: Builder, op: Op, dy: Value) -> Gradients:
    x, indices = op.inputs
    return unpick(g, dy, x, lambda p: g.GatherND(p, indices, batch_dims=op["batch_dims"]))


@rule("Compress")
def _compress(g: Builder, op: Op, dy: Value) -> Gradients:
    x, axis = _with_axis(g, op)
    kept = g.Compress(counting(g, x, axis), op.inputs[1], axis=0)
    return g.reshape_like(_put_at(g, dy, kept, axis, g.dim(x, axis)), op.input)


@rule("Unique")
def _unique(g: Builder, op: Op, dy: Value) -> Gradients:
    """Of equal elements, the first gets the gradient."""
    x, axis = _with_axis(g, op)
    first = g.multi("Unique", 2, op.input, **op.attributes)[1]
    return g.reshape_like(_put_at(g, dy, first, axis, g.dim(x, axis)), op.input)


def _with_axis(g: Builder, op: Op) -> tuple[Value, int]:
    """The input and the axis of an operator that flattens its input if it is given no axis."""
    axis = op.get("axis")
    return (flat(g, op.input), 0) if axis is None else (op.input, axis % op.input.rank)


@rule("Slice")
def _slice(g: Builder, op: Op, dy: Value) -> Gradients:
    x, starts, ends = op.inputs[:3]
    axes = _known(op.optional(3), starts, lambda n: list(range(n)))
    steps = _known(op.optional(4), starts, lambda n: [1] * n)
    if x.shape is None or axes is None or steps is None:
        return unpick(g, dy, x, lambda p: g.Slice(p, *op.inputs[1:]))
    for i, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        axis, size = axis % x.rank, g.dim(x, axis)
        start, end = (g.cast(g.Gather(bound, [i]), np.int64) for bound in (starts, ends))
        if step == 1:
            before = g.Min(g.Max(start + g.cast(start < 0, np.int64) * size, 0), g.sizes([size]))
            dy = pad_axis(g, dy, axis, before, size - before - g.dim(op.output, axis))
        else:
            dy = _put_at(g, dy, g.Slice(counting(g, x, axis), start, end, [0], [step]), axis, size)
    return g.reshape_like(dy, x)


def _known(
    given: Value | None, starts: Value, default: Callable[[int], list[int]]
) -> list[int] | None:
    """Slice's axes or steps, if they are known now."""
    if given is None:
        return default(starts.static_shape[0]) if starts.static_shape else None
    return None if given.constant is None else list(given.constant.tolist())
