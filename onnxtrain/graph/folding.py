"""Work out small results while building, so that shapes and scalars never reach the graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrain.graph.values import ABSENT, Array, DType, Op

#: Larger results are left to onnxruntime, which keeps them out of the serialized model.
_MAX_SIZE = 256


def _divide(op: Op, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _slice(
    op: Op, x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None
) -> Any:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = i if axes is None else axes[i]
        # ONNX clamps a backward slice's start to 0, where Python would find nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _concat(op: Op, *parts: Array) -> Any:
    return np.concatenate(parts, op["axis"])


def _axes(axes: Array | None) -> tuple[int, ...] | None:
    return None if axes is None else tuple(axes.ravel().tolist())


def _numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *inputs: function(*inputs)


def _reduction(function: np.ufunc) -> Callable[..., Any]:
    def reduce(op: Op, x: Array, axes: Array | None = None) -> Any:
        over = _axes(axes) or (() if op["noop_with_empty_axes"] else None)
        return function.reduce(x, over, keepdims=bool(op["keepdims"]))

    return reduce


# These only move elements, so they also work on a first input that holds symbols.
_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": _concat,
    "Gather": lambda op, x, indices: x.take(indices, op["axis"]),
    "Reshape": lambda op, x, _: x.reshape(op.output.static_shape),
    "Slice": _slice,
    "Squeeze": lambda op, x, axes=None: x.squeeze(_axes(axes)),
    "Unsqueeze": lambda op, x, _: x.reshape(op.output.static_shape),
}

_FOLDS: dict[str, Callable[..., Any]] = _MOVES | {
    "Abs": _numpy(np.abs),
    "Add": _numpy(np.add),
    "And": _numpy(np.logical_and),
    "Cast": lambda op, x: x,
    "Ceil": _numpy(np.ceil),
    "ConstantOfShape": lambda op, shape: np.full(shape, np.ravel(op.get("value", 0))[0]),
    "Div": _divide,
    "Equal": _numpy(np.equal),
    "Expand": lambda op, x, _: np.broadcast_to(x, op.output.static_shape),
    "Flatten": lambda op, x: x.reshape(op.output.static_shape),
    "Floor": _numpy(np.floor),
    "Greater": _numpy(np.greater),
    "GreaterOrEqual": _numpy(np.greater_equal),
    "Less": _numpy(np.less),
    "LessOrEqual": _numpy(np.less_equal),
    "Max": lambda op, *xs: functools.reduce(np.maximum, xs),
    "Min": lambda op, *xs: functools.reduce(np.minimum, xs),
    "Mod": lambda op, a, b: np.fmod(a, b) if op["fmod"] else np.mod(a, b),
    "Mul": _numpy(np.multiply),
    "Neg": _numpy(np.negative),
    "Not": _numpy(np.logical_not),
    "Or": _numpy(np.logical_or),
    "Pow": _numpy(np.float_power),
    "Range": _numpy(np.arange),
    "Reciprocal": lambda op, x: 1 / x,
    "ReduceProd": _reduction(np.multiply),
    "ReduceSum": _reduction(np.add),
    "Round": _numpy(np.round),
    "Sign": _numpy(np.sign),
    "Sqrt": _numpy(np.sqrt),
    "Sub": _numpy(np.subtract),
    "Tile": _numpy(np.tile),
    "Transpose": lambda op, x: x.transpose(op.get("perm")),
    "Where": _numpy(np.where),
}


def fold(op: Op) -> list[Array] | None:
    """The content of each output if known now. It is an object array if it holds symbols."""
    if op.kind == "Split":
        return _split(op)
    content = _fold_one(op)
    return None if content is None else [content]


def _split(op: Op) -> list[Array] | None:
    x, axis = op.input, op["axis"]
    whole = x.symbolic if x.constant is None or x.dtype.kind not in "biuf" else x.constant
    widths = [y.static_shape[axis] for y in op.outputs if y.static_shape]
    if whole is None or whole.size > _MAX_SIZE or len(widths) < len(op.outputs):
        return None
    parts = np.split(whole, np.cumsum(widths[:-1], dtype=int), axis)
    return [_settle(part, x.dtype) for part in parts] if whole.dtype == object else parts


def _fold_one(op: Op) -> Array | None:
    if op.kind in ("Shape", "Size"):
        return _measure(op)
    if op.kind not in _FOLDS or (op.input.constant is None and op.input.symbolic is None):
        return None
    shape, dtype = op.output.static_shape, op.output.dtype
    if shape is None or math.prod(shape) > _MAX_SIZE or dtype.kind not in "biuf":
        return None
    contents: list[Array | None] = []
    for index, value in enumerate(op.inputs):
        if value is ABSENT or (value.constant is not None and value.dtype.kind in "biuf"):
            contents.append(value.constant)
        elif value.symbolic is not None and (op.kind == "Concat" or index == 0):
            if op.kind not in _MOVES:
                return None
            contents.append(value.symbolic)
        else:
            return None
    if any(content is not None and content.dtype == object for content in contents):
        return _settle(np.asarray(_MOVES[op.kind](op, *contents), object), dtype)
    with np.errstate(all="ignore"):
        result = np.asarray(_FOLDS[op.kind](op, *contents)).astype(dtype)
    return result if result.shape == shape else None


def _measure(op: Op) -> Array | None:
    if op.kind == "Size":
        shape = op.input.static_shape
        return None if shape is None else np.array(math.prod(shape), np.int64)
    if op.input.shape is None:
        return None
    return _settle(np.array(op.input.shape[op["start"] : op.get("end")], object), op.output.dtype)


def _settle(sizes: Array, dtype: DType) -> Array:
    return sizes if any(isinstance(size, str) for size in sizes.flat) else sizes.astype(dtype)
