"""Fourier transforms. The last axis holds the real part, and the imaginary part if there is one."""

import numpy as np

from onnxtrain.backward.registry import Gradients, NoGradientError, decomposition, rule
from onnxtrain.backward.rules.gathering import along, counting, flat, pad_axis
from onnxtrain.graph import Builder, Op, Value


@rule("DFT")
def _dft(g: Builder, op: Op, dy: Value) -> Gradients:
    """The transpose of a transform is the opposite transform, but for the factor 1/n."""
    x, axis, length = op.input, _axis(op), op.optional(1)
    if op["inverse"] and op["onesided"]:
        return _real_inverse(g, op, dy, axis)
    n = g.sizes([g.dim(x, axis) if length is None else flat(g, g.cast(length, np.int64))])
    if op["inverse"]:
        dx = g.DFT(dy, None, axis) / g.cast(n, dy.dtype)
    else:
        spectrum = pad_axis(g, dy, axis, 0, n - g.dim(dy, axis))
        dx = g.DFT(spectrum, None, axis, inverse=1) * g.cast(n, dy.dtype)
    # Undo the padding or cropping to n samples, and drop the imaginary part for a real signal.
    missing = g.Shape(x) - g.Shape(dx)
    return g.reshape_like(g.Pad(dx, g.sizes([*[0] * x.rank, missing])), x)


def _real_inverse(g: Builder, op: Op, dy: Value, axis: int) -> Value:
    bins, n = g.dim(op.input, axis), g.dim(dy, axis)
    if isinstance(bins, int) and isinstance(n, int) and bins != n // 2 + 1:
        raise NoGradientError(
            f"it makes {n} samples from {bins} bins, and onnxruntime is right only for {n // 2 + 1}"
        )
    spectrum = g.DFT(dy, None, axis, onesided=1) / g.cast(g.sizes([n]), dy.dtype)
    # Each bin also stood for its mirror image, unless it is that image itself.
    mirrored = g.cast(g.Mod(2 * counting(g, spectrum, axis), n) > 0, dy.dtype)
    return g.reshape_like(spectrum * along(g, 1 + mirrored, axis, dy.rank), op.input)


def _axis(op: Op) -> int:
    axis = op.optional(2)
    if axis is None:
        return op.input.rank - 2
    if axis.constant is None:
        raise NoGradientError("its axis is known only at run time")
    return int(axis.constant.item()) % op.input.rank


@decomposition("STFT")
def _stft(g: Builder, op: Op) -> Value:
    signal, window, given = op.input, op.optional(2), op.optional(3)
    if signal.rank == 2:  # As PyTorch exports a real signal.
        signal = g.Unsqueeze(signal, [-1])

    def scalar(size: Value) -> Value:
        return g.reshape(g.cast(size, np.int64), [])

    total = g.Gather(g.Shape(signal), 1)
    length = g.Size(window) if window is not None else total if given is None else scalar(given)
    starts = g.Range(0, total - length + 1, scalar(op.inputs[1]))
    frames = g.Gather(signal, g.Unsqueeze(starts, [1]) + g.Range(0, length, 1), axis=1)
    if window is not None:
        frames = frames * g.Unsqueeze(window, [1])
    return g.DFT(frames, None, 2, onesided=op["onesided"])
