"""Convolutions."""

import math
from dataclasses import replace

import numpy as np

from onnxtrain.backward.quantization import dequantized_after
from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.backward.windows import Windows
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.control import swap_last_axes

#: From this many channels on, a pixel is worth copying as one piece.
_LONG_RUN = 16


@rule("Conv")
def _conv(g: Builder, op: Op, dy: Value) -> Gradients:
    x, w = (dequantized_after(g, factor, dy) for factor in op.inputs[:2])
    windows = _windows(g, op, image=x, result=op.output)
    return (
        lambda: g.reshape_like(_image_gradient(g, windows, dy, w, op["group"]), x),
        lambda: _kernel_gradient(g, op, windows, image=x, result=dy),
        lambda: _bias_gradient(g, op, dy),
    )


@rule("ConvTranspose")
def _conv_transpose(g: Builder, op: Op, dy: Value) -> Gradients:
    x, w = (dequantized_after(g, factor, dy) for factor in op.inputs[:2])
    windows = _windows(g, op, image=op.output, result=x)
    return (
        lambda: g.reshape_like(windows.convolve(dy, w, op["group"]), x),
        lambda: _kernel_gradient(g, op, windows, image=dy, result=x),
        lambda: _bias_gradient(g, op, dy),
    )


@rule("Col2Im")
def _col2im(g: Builder, op: Op, dy: Value) -> Gradients:
    x, image, kernel = op.inputs
    rank = dy.rank - 2
    image, kernel = g.reshape(image, [rank]), g.reshape(kernel, [rank])
    strides, dilations = op.get("strides", 1), op.get("dilations", 1)
    pads = op.get("pads", [0] * 2 * rank)
    counts = (image + pads[:rank] + pads[rank:] - (kernel - 1) * dilations - 1) / strides + 1
    windows = Windows.of(g, op, image, kernel, counts)
    return g.reshape_like(windows.unfold(g.reshape(dy, [-1, windows.n_pixels]), 1), x)


def _windows(g: Builder, op: Op, image: Value, result: Value) -> Windows:
    axes = range(2, op.input.rank)
    sizes = (g.sizes(g.dim(x, axis) for axis in axes) for x in (image, op.inputs[1], result))
    return Windows.of(g, op, *sizes)


def _image_gradient(g: Builder, windows: Windows, dy: Value, w: Value, group: int) -> Value:
    """Without strides this is a Conv with the kernels reversed, which beats ConvTranspose."""
    if w.static_shape is None or set(windows.strides) != {1}:
        return windows.spread(dy, w, group)
    filters, channels, *kernel = w.static_shape
    # Gather is quick when it copies long runs, so the filters go last while the taps are reversed.
    filters_last = swap_last_axes(g, g.reshape(w, [group, filters // group, -1]))
    taps = g.reshape(filters_last, [group * channels, math.prod(kernel), -1])
    turned = swap_last_axes(g, g.Gather(taps, np.arange(math.prod(kernel))[::-1], axis=1))
    before = (windows.kernel - 1) * windows.dilations - windows.before
    reverse = replace(windows, image=windows.counts, counts=windows.image, before=before)
    return reverse.convolve(dy, g.reshape(turned, [group * channels, -1, *kernel]), group)


def _bias_gradient(g: Builder, op: Op, dy: Value) -> Value:
    return g.reshape_like(g.sum(g.sum(dy, range(2, op.input.rank)), [0]), op.inputs[2])


def _kernel_gradient(g: Builder, op: Op, windows: Windows, image: Value, result: Value) -> Value:
    """The sum, over the batch and the windows, of each result times each tap of its window.

    Gather is quick when it copies long runs, so the channels go last, or the batch if they are few.
    """
    w, group = op.inputs[1], op["group"]
    batch, channels = g.dim(image, 0), g.dim(w, 1)
    length = windows.n_windows * batch
    if group == 1 and isinstance(channels, int) and channels >= _LONG_RUN:
        pixels = swap_last_axes(g, g.reshape(image, [batch, channels, -1]))
        taps = g.reshape(windows.unfold(pixels, 1, taps_first=False), [length, -1])
        results = g.Transpose(g.reshape(result, [batch, -1, windows.n_windows]), perm=[1, 0, 2])
        product = g.reshape(g.reshape(results, [-1, length]) @ taps, [-1, windows.n_taps, channels])
        return g.reshape_like(swap_last_axes(g, product), w)
    pixels = g.reshape(_batch_last(g, image), [-1, windows.n_pixels, batch])
    taps = g.reshape(windows.unfold(pixels, 1), [group, -1, length])
    results = g.reshape(_batch_last(g, result), [group, -1, length])
    return g.reshape_like(results @ swap_last_axes(g, taps), w)


def _batch_last(g: Builder, x: Value) -> Value:
    return swap_last_axes(g, g.reshape(x, [g.dim(x, 0), -1]))
