"""Operators that read an image at computed places."""

import itertools
from collections.abc import Sequence

import numpy as np

from onnxtrain.backward.registry import Gradients, NoGradientError, decomposition, rule
from onnxtrain.backward.rules.resampling import identity_matrix
from onnxtrain.backward.windows import Windows, indices_below, spatial_sizes
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.control import swap_last_axes

#: The index of a pixel along one axis, and its weight.
_Tap = tuple[Value, Value]


@decomposition("GridSample")
def _grid_sample(g: Builder, op: Op) -> Value:
    x, grid = op.inputs
    rank, aligned, padding = x.rank - 2, op["align_corners"], op["padding_mode"]
    points = g.reshape(g.cast(grid, x.dtype), [g.dim(grid, 0), 1, -1, rank])
    taps = []
    for axis in range(rank):
        size = g.sizes([g.dim(x, 2 + axis)])
        length = g.cast(size, x.dtype)
        # The grid lists the last axis first.
        shifted = g.Gather(points, rank - 1 - axis, axis=3) + 1
        place = shifted / 2 * (length - 1) if aligned else (shifted * length - 1) / 2
        near = _taps(g, place, op["mode"])
        taps.append([_brought_inside(g, tap, size, padding, aligned) for tap in near])
    counts = [g.dim(grid, 1 + axis) for axis in range(rank)]
    return g.reshape(_interpolate(g, x, taps), [g.dim(x, 0), g.dim(x, 1), *counts])


@decomposition("DeformConv")
def _deform_conv(g: Builder, op: Op) -> Value:
    x, w, offset = op.inputs[:3]
    bias, mask, batch = op.optional(3), op.optional(4), g.dim(x, 0)
    windows = Windows.of(g, op, *(spatial_sizes(g, value) for value in (x, w, offset)))
    n_taps, n_windows = windows.n_taps, windows.n_windows
    # Each group of channels that has offsets of its own is sampled as an image of its own.
    n_images, n_points = g.sizes([batch]) * op["offset_group"], n_taps * n_windows
    offset = g.reshape(offset, [n_images, n_taps, windows.rank, n_windows])
    taps = []
    for axis, regular in enumerate(windows.coordinates()):
        place = g.Gather(offset, axis, axis=2) + g.cast(regular, x.dtype)
        near = _taps(g, g.reshape(place, [n_images, 1, n_points]), "linear")
        taps.append([_brought_inside(g, tap, g.Gather(windows.image, [axis])) for tap in near])
    samples = _interpolate(g, g.reshape(x, [n_images, -1, windows.image]), taps)
    if mask is not None:
        samples *= g.reshape(mask, [n_images, 1, n_points])
    kernels = g.reshape(w, [op["group"], -1, n_taps * g.dim(w, 1)])
    y = kernels @ g.reshape(samples, [batch, op["group"], -1, n_windows])
    y = g.reshape(y, [batch, g.dim(w, 0), windows.counts])
    return y if bias is None else y + g.reshape(bias, [-1, *[1] * windows.rank])


def _taps(g: Builder, place: Value, mode: str) -> list[_Tap]:
    """The pixels that an interpolation at `place` reads."""
    if mode == "nearest":
        return [(g.cast(g.Round(place), np.int64), g.constant(1, place.dtype))]
    below = g.Floor(place)
    index, t = g.cast(below, np.int64), place - below
    if mode == "linear":
        return [(index, 1 - t), (index + 1, t)]
    u, a = 1 - t, -0.75
    return [
        (index - 1, a * t * u * u),
        (index, ((a + 2) * t - (a + 3)) * t * t + 1),
        (index + 1, ((a + 2) * u - (a + 3)) * u * u + 1),
        (index + 2, a * u * t * t),
    ]


def _brought_inside(
    g: Builder, tap: _Tap, size: Value, padding: str = "zeros", aligned: bool = False
) -> _Tap:
    index, weight = tap
    if padding == "reflection":
        period = g.Max(2 * (size - int(aligned)), 1)
        phase = g.Mod(index, period)
        return g.Min(phase, period - phase - int(not aligned)), weight
    nearest = g.Min(g.Max(index, 0), size - 1)
    if padding == "zeros":
        weight *= g.cast(g.Equal(index, nearest), weight.dtype)
    return nearest, weight


def _interpolate(g: Builder, x: Value, taps: Sequence[Sequence[_Tap]]) -> Value:
    """Samples ``[batch, channels, points]``, from each axis's taps ``[batch, 1, points]``."""
    pixels = g.reshape(x, [g.dim(x, 0), g.dim(x, 1), -1])
    terms = []
    for (index, weight), *others in itertools.product(*taps):
        for axis, (other_index, other_weight) in enumerate(others, start=3):
            index, weight = index * g.dim(x, axis) + other_index, weight * other_weight
        index = g.Expand(index, g.sizes([1, g.dim(x, 1), 1]))
        terms.append(g.GatherElements(pixels, index, axis=2) * weight)
    return sum(terms[1:], terms[0])


@rule("AffineGrid")
def _affine_grid(g: Builder, op: Op, dy: Value) -> Gradients:
    """The grid is ``[point, 1] @ thetaᵀ``, and the identity transform gives the points."""
    theta, size = op.inputs
    rank = dy.rank - 2
    one_image = g.sizes([1, g.Slice(size, [1], [rank + 2])])
    identity = g.constant(np.eye(rank, rank + 1)[None], theta.dtype)
    points = g.reshape(g.AffineGrid(identity, one_image, **op.attributes), [-1, rank])
    rows = g.reshape(dy, [g.dim(theta, 0), -1, rank])
    return g.reshape_like(swap_last_axes(g, rows) @ g.Pad(points, [0, 0, 0, 1], 1), theta)


@rule("RoiAlign")
def _roi_align(g: Builder, op: Op, dy: Value) -> Gradients:
    """Each region's result is ``rows @ image @ columnsᵀ``, with two matrices of its own."""
    if op["mode"] != "avg":
        raise NoGradientError("only mode='avg' has a gradient")
    x, _, owners = op.inputs
    batch, channels, height, width = (g.dim(x, axis) for axis in range(4))
    rows, columns = _roi_matrices(g, op, 2), _roi_matrices(g, op, 3)
    # With the images stacked vertically, one product adds up all the regions.
    owned = g.cast(g.Equal(g.Unsqueeze(owners, [1]), indices_below(g, batch)), x.dtype)
    rows = g.Unsqueeze(rows, [2]) * g.Unsqueeze(owned, [1, 3])
    strips = g.Transpose(dy, perm=[0, 2, 1, 3]) @ g.Unsqueeze(columns, [1])
    stacked = g.Gemm(g.Flatten(rows, axis=2), g.Flatten(strips, axis=2), transA=1)
    dx = g.Transpose(g.reshape(stacked, [batch, height, channels, width]), perm=[0, 2, 1, 3])
    return g.reshape_like(dx, x)


def _roi_matrices(g: Builder, op: Op, axis: int) -> Value:
    """The weights ``[regions, bins, pixels]`` along one axis, found by pooling the identity."""
    x, boxes, owners = op.inputs
    size, bins = g.dim(x, axis), op["output_height" if axis == 2 else "output_width"]
    # The image is one column, with a channel for each pixel, and every box is as wide as it.
    column = g.reshape(identity_matrix(g, size, x), [1, size, size, 1])
    bounds = g.Gather(boxes, [3 - axis] * 2 + [5 - axis] * 2, axis=1)
    boxes = bounds * [0, 1, 0, 1] + [0, 0, 1 / op["spatial_scale"], 0]
    attributes = {**op.attributes, "output_height": bins, "output_width": 1}
    pooled = g.RoiAlign(column, boxes, owners * 0, **attributes)
    return swap_last_axes(g, g.Squeeze(pooled, [3]))
