"""Undo broadcasting: the gradient of a repeated value is the sum over its repeats."""

import numpy as np

from onnxtrain.graph import Builder, Value
from onnxtrain.graph.values import UNKNOWN


def unbroadcast(g: Builder, gradient: Value, x: Value) -> Value:
    """Sum `gradient` down to the shape of `x`."""
    if gradient.dtype != x.dtype and UNKNOWN not in (gradient.dtype, x.dtype):
        raise ValueError(f"its gradient has dtype {gradient.dtype}, which does not fit {x!r}")
    if x.shape is not None and gradient.shape == x.shape:
        return gradient
    if x.shape is None or gradient.shape is None:
        return _at_run_time(g, gradient, x)
    extra = gradient.rank - x.rank
    pairs = list(zip(x.shape, gradient.shape[extra:], strict=False))
    if extra < 0 or any(
        isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs
    ):
        raise ValueError(f"its gradient has shape {list(gradient.shape)}, which does not fit {x!r}")
    if any(isinstance(have, str) and have != got for have, got in pairs):
        return _at_run_time(g, gradient, x)
    repeated = [extra + axis for axis, (have, got) in enumerate(pairs) if have == 1 != got]
    if not repeated:
        return g.reshape_like(g.sum(gradient, range(extra)), x)
    return g.reshape_like(g.sum(gradient, [*range(extra), *repeated], keepdims=True), x)


def _at_run_time(g: Builder, gradient: Value, x: Value) -> Value:
    shape = g.Shape(x)
    missing = g.Shape(g.Shape(gradient)) - g.Shape(shape)
    padded = g.Concat(g.Expand(g.constant([1], np.int64), missing), shape, axis=0)
    axes = g.reshape(g.NonZero(g.Equal(padded, 1)), [-1])
    total = g.ReduceSum(gradient, axes, keepdims=1, noop_with_empty_axes=1)
    return g.Reshape(total, shape, allowzero=1)
