"""Pooling."""

import math
from collections.abc import Callable

import numpy as np

from onnxtrain.backward.registry import Gradients, NoGradientError, rule
from onnxtrain.backward.rules.masks import equal, is_zero
from onnxtrain.backward.windows import Windows, indices_below, pad_spatial, spatial_sizes
from onnxtrain.graph import Builder, Op, Value


@rule("MaxPool")
def _max_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    """Elements that tie share the gradient in tiles. In other windows the first takes it."""
    x, windows = op.input, _windows(g, op)
    if windows.are_tiles and _lie_within(op, windows) and x.dtype == np.float32:
        # Masks are quicker than onnxruntime's indices.
        covered = pad_spatial(g, x, windows.before, windows.after)
        winners = equal(g, covered, _repeat(g, op.output, windows.strides))
        ties = g.AveragePool(winners, kernel_shape=windows.strides, strides=windows.strides)
        share = dy / g.Max(ties * math.prod(windows.strides), 1)
        return windows.fit(winners * _repeat(g, share, windows.strides))
    y, winners = g.multi("MaxPool", 2, x, **{**op.attributes, "storage_order": None})
    g.redirect(op.output, y)
    # MaxUnpool would overwrite, not add, where windows overlap.
    zeros, winners, dy = (g.reshape(v, [-1]) for v in (g.full_like(x, 0), winners, dy))
    return g.reshape_like(g.ScatterElements(zeros, winners, dy, reduction="add"), x)


def _lie_within(op: Op, windows: Windows) -> bool:
    """Tell whether the windows are flush with the image, or would be at some of its sizes."""
    unpadded = op["auto_pad"] in ("NOTSET", "VALID") and not any(op.get("pads", ()))
    varies = op.input.is_sized and windows.after.constant is None
    return windows.are_flush or (varies and unpadded and not op["ceil_mode"])


@rule("MaxUnpool")
def _max_unpool(g: Builder, op: Op, dy: Value) -> Gradients:
    """Of the elements that go to the same place, only the last is kept."""
    targets, dy = g.reshape(op.inputs[1], [-1]), g.reshape(dy, [-1])
    order = indices_below(g, g.dim(targets, 0))
    nobody = g.Expand(g.sizes([0]), g.Shape(dy))
    last = g.ScatterElements(nobody, targets, order, reduction="max")
    kept = g.cast(g.Equal(g.Gather(last, targets), order), dy.dtype)
    return g.reshape_like(g.Gather(dy, targets) * kept, op.input)


@rule("AveragePool")
def _average_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    windows = _windows(g, op)
    # Padding and ceil_mode change the divisor, so ask the operator: on ones, it gives n / divisor.
    ones = _ones(g, windows.image, dy)
    n_inside = windows.convolve(ones, _ones(g, windows.kernel, dy))
    share = g.AveragePool(ones, **op.attributes) / g.Max(n_inside, 1)
    return _spread(g, op, dy * share)


@rule("LpPool")
def _lp_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    return _norm_gradient(g, op, dy, lambda y: _spread(g, op, y))


@rule("GlobalLpPool")
def _global_lp_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    return _norm_gradient(g, op, dy, lambda y: y)


@rule("GlobalAveragePool")
def _global_average_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    count = g.cast(g.ReduceProd(spatial_sizes(g, op.input), keepdims=0), dy.dtype)
    return g.Expand(dy / count, g.Shape(op.input))


@rule("GlobalMaxPool")
def _global_max_pool(g: Builder, op: Op, dy: Value) -> Gradients:
    """Elements that tie share the gradient equally."""
    winners = equal(g, op.input, op.output)
    return winners * (dy / g.sum(winners, range(2, winners.rank), keepdims=True))


def _windows(g: Builder, op: Op) -> Windows:
    kernel = g.sizes(op["kernel_shape"])
    return Windows.of(g, op, spatial_sizes(g, op.input), kernel, spatial_sizes(g, op.output))


def _ones(g: Builder, sizes: Value, like: Value) -> Value:
    """One image with one channel, full of ones."""
    return g.Expand(g.constant(1, like.dtype), g.sizes([1, 1, sizes]))


def _spread(g: Builder, op: Op, y: Value) -> Value:
    """For each pixel, the sum of `y` over the windows that hold it."""
    windows = _windows(g, op)
    if op["auto_pad"].startswith("SAME") and set(windows.dilations) != {1}:
        raise NoGradientError("onnxruntime's auto_pad ignores dilations; give the pads explicitly")
    if windows.are_tiles:
        return g.reshape_like(windows.fit(_repeat(g, y, windows.strides)), op.input)
    planes = g.reshape(y, [-1, 1, windows.counts])
    return g.reshape_like(windows.spread(planes, _ones(g, windows.kernel, y)), op.input)


def _repeat(g: Builder, y: Value, times: list[int]) -> Value:
    return g.Resize(
        y, None, [1.0, 1.0, *times],
        coordinate_transformation_mode="asymmetric", nearest_mode="floor",
    )  # fmt: skip


def _norm_gradient(g: Builder, op: Op, dy: Value, spread: Callable[[Value], Value]) -> Value:
    """Zero in a window of zeros, where the norm has no derivative."""
    x, p = op.input, op["p"]
    norm = op.output + is_zero(g, op.output)
    derivative = x if p == 2 else g.Sign(x) * abs(x) ** (p - 1)
    return derivative * spread(dy / norm ** (p - 1))
