"""Operators that resize, pad, crop or rearrange an image."""

import math

import numpy as np

from onnxtrain.backward.registry import ZERO, Gradients, NoGradientError, rule
from onnxtrain.backward.rules.gathering import ungather
from onnxtrain.backward.windows import indices_below, known
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.control import swap_last_axes


@rule("Resize")
def _resize(g: Builder, op: Op, dy: Value) -> Gradients:
    """Resizing is one matrix product for each axis."""
    x = op.input
    if op["keep_aspect_ratio_policy"] != "stretch" and _given(op, 3) is not None:
        raise NoGradientError("keep_aspect_ratio_policy must be 'stretch'; give the exact sizes")
    if times := _repeats(op):
        dy = g.AveragePool(dy, kernel_shape=times, strides=times) * math.prod(times)
    else:
        for entry, axis in enumerate(op.get("axes") or range(x.rank)):
            if not _keeps_axis(op, entry, axis):
                dy = _multiply_along(g, dy, _resize_matrix(g, op, entry, axis), axis % x.rank)
    # The region and the scales move the samples, which matters unless those are rounded.
    d_place = ZERO if op["mode"] == "nearest" else None
    return g.reshape_like(dy, x), d_place if _crops(op) else ZERO, d_place


def _repeats(op: Op) -> list[int] | None:
    """How often each pixel is repeated along each spatial axis, if that is all that `op` does."""
    modes = op["mode"], op["coordinate_transformation_mode"], op["nearest_mode"]
    scales = _given(op, 2)
    if modes != ("nearest", "asymmetric", "floor") or scales is None or op.get("axes"):
        return None
    if scales.constant is None or op.input.dtype != np.float32 or (scales.constant % 1).any():
        return None
    times = [int(scale) for scale in scales.constant]
    return times[2:] if times[:2] == [1, 1] and len(times) <= 5 else None


def _crops(op: Op) -> bool:
    return bool(op["coordinate_transformation_mode"] == "tf_crop_and_resize")


def _given(op: Op, index: int) -> Value | None:
    """An optional input of Resize, which older models leave out by making it empty."""
    value = op.optional(index)
    return None if value is None or value.shape == (0,) else value


def _keeps_axis(op: Op, entry: int, axis: int) -> bool:
    """Whether it is known now that an axis is left as it is."""
    roi, scales, sizes = (_given(op, index) for index in (1, 2, 3))
    if roi is not None and _crops(op):
        bounds = None if roi.constant is None else roi.constant.reshape(2, -1)[:, entry].tolist()
        if bounds != [0, 1]:
            return False
    if sizes is None:
        return scales is not None and scales.constant is not None and scales.constant[entry] == 1
    wanted = sizes.symbolic if sizes.constant is None else sizes.constant
    return wanted is not None and bool(wanted[entry] == op.input.dims[axis])


def _resize_matrix(g: Builder, op: Op, entry: int, axis: int) -> Value:
    """The weights ``[new, old]`` along one axis. Resizing the identity gives them in any mode."""
    x, (roi, scales, sizes) = op.input, (_given(op, index) for index in (1, 2, 3))
    size = g.dim(x, axis)
    columns = g.reshape(identity_matrix(g, size, x), [size, 1, size, 1])
    # onnxruntime just copies a tensor that keeps its shape, so these must change if `x` does.
    width = 1 + g.Min(g.sum(abs(g.Shape(op.output) - g.Shape(x)), keepdims=True), 1)
    if roi is not None and _crops(op):
        start, end = (g.Gather(g.Gather(g.reshape(roi, [2, -1]), i), [entry]) for i in (0, 1))
        roi = g.Concat([0, 0], start, [0, 1, 1], end, [1], axis=0)
    else:
        roi = None
    if sizes is not None:
        scales, sizes = None, g.sizes([size, 1, g.Gather(sizes, [entry]), width])
    elif scales is not None:
        scales = g.Concat([1, 1], g.Gather(scales, [entry]), g.cast(width, scales.dtype), axis=0)
    attributes = {**op.attributes, "axes": None, "extrapolation_value": None}
    resized = g.Gather(g.Resize(columns, roi, scales, sizes, **attributes), 0, axis=3)
    return swap_last_axes(g, g.reshape(resized, [size, g.dim(op.output, axis)]))


def identity_matrix(g: Builder, size: int | Value, like: Value) -> Value:
    index = indices_below(g, size)
    return g.cast(g.Equal(g.Unsqueeze(index, [1]), index), like.dtype)


def _multiply_along(g: Builder, x: Value, matrix: Value, axis: int) -> Value:
    """Replace each vector ``v`` along an axis of `x` by ``v @ matrix``."""
    if axis == x.rank - 1:
        return x @ matrix
    before, after = ([g.dim(x, a) for a in axes] for axes in (range(axis), range(axis + 1, x.rank)))
    product = swap_last_axes(g, matrix) @ g.reshape(x, [*before, g.dim(x, axis), -1])
    return g.reshape(product, [*before, g.dim(matrix, 1), *after])


@rule("Pad")
def _pad(g: Builder, op: Op, dy: Value) -> Gradients:
    x, pads, axes = op.input, op.inputs[1], op.optional(3)
    if op["mode"] == "constant":

        def d_filling() -> Value:
            border = g.Pad(g.full_like(x, 0), pads, 1, axes)
            return g.reshape_like(g.sum(dy * border), op.inputs[2])

        return lambda: g.reshape_like(g.Pad(dy, -pads, None, axes), x), None, d_filling
    pads = g.reshape(pads, [2, -1])
    if axes is not None and axes.constant is None:
        raise NoGradientError("its axes must be constant, unless the mode is 'constant'")
    for entry, axis in enumerate(range(x.rank) if axes is None else known(axes) or ()):
        amounts = g.Gather(pads, entry, axis=1)
        if known(amounts) != [0, 0]:
            sources = g.Pad(indices_below(g, g.dim(x, axis)), amounts, mode=op["mode"])
            shape = g.sizes(g.dim(x if a == axis % x.rank else dy, a) for a in range(x.rank))
            dy = ungather(g, dy, sources, g.Expand(g.constant(0, x.dtype), shape), axis)
    return g.reshape_like(dy, x), None, ZERO


@rule("CenterCropPad")
def _center_crop_pad(g: Builder, op: Op, dy: Value) -> Gradients:
    x = op.input
    sizes = g.sizes(g.dim(x, axis) for axis in op.get("axes") or range(x.rank))
    return g.reshape_like(g.CenterCropPad(dy, sizes, **op.attributes), x)


@rule("SpaceToDepth")
def _space_to_depth(g: Builder, op: Op, dy: Value) -> Gradients:
    return g.reshape_like(g.DepthToSpace(dy, **op.attributes), op.input)


@rule("DepthToSpace")
def _depth_to_space(g: Builder, op: Op, dy: Value) -> Gradients:
    x, block = op.input, op["blocksize"]
    blocks = g.reshape(dy, [g.dim(x, 0), g.dim(dy, 1), g.dim(x, 2), block, g.dim(x, 3), block])
    perm = [0, 3, 5, 1, 2, 4] if op["mode"] == "DCR" else [0, 1, 3, 5, 2, 4]
    return g.reshape_like(g.Transpose(blocks, perm=perm), x)
