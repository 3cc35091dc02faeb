"""Normalizations and Dropout."""

from collections.abc import Sequence

from onnxtrain.backward.registry import ZERO, Gradients, rule
from onnxtrain.graph import Builder, Op, Value


class _Standardized:
    """``unit = (x - mean) / sqrt(variance + epsilon)``, with the statistics taken over `axes`."""

    def __init__(
        self, g: Builder, x: Value, axes: Sequence[int], epsilon: float, *, center: bool = True
    ) -> None:
        self.g, self.axes, self.center = g, sorted(axis % x.rank for axis in axes), center
        self.count = g.cast(g.ReduceProd(g.sizes(g.dim(x, a) for a in axes), keepdims=0), x.dtype)
        self.mean = self.average(x)
        self.centered = x - self.mean if center else x
        self.variance = self.average(self.centered * self.centered)
        self.factor = 1 / g.Sqrt(self.variance + epsilon)
        self.unit = self.centered * self.factor

    def average(self, x: Value) -> Value:
        return _sum(self.g, x, self.axes) / self.count

    def backward(self, d_unit: Value) -> Value:
        """The gradient of `x`, given that of `unit`."""
        along = self.unit * self.average(d_unit * self.unit)
        return (d_unit - (along + self.average(d_unit) if self.center else along)) * self.factor


@rule("LayerNormalization", all_outputs=True)
def _layer_normalization(g: Builder, op: Op, dys: list[Value | None]) -> Gradients:
    x, scale = op.inputs[:2]
    dy = _first_gradient(g, op, dys)
    d_mean, d_factor = [None if d is None else g.cast(d, x.dtype) for d in [*dys, None, None][1:3]]
    layer = _Standardized(g, x, range(op["axis"] % x.rank, x.rank), op["epsilon"])
    dx = layer.backward(dy * scale)
    if d_mean is not None:
        dx += d_mean / layer.count
    if d_factor is not None:
        dx -= layer.unit * (d_factor * layer.factor**2 / layer.count)
    return dx, dy * layer.unit, dy


@rule("RMSNormalization")
def _rms_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    x, scale = op.inputs
    layer = _Standardized(g, x, range(op["axis"] % x.rank, x.rank), op["epsilon"], center=False)
    return layer.backward(g.cast(dy * scale, x.dtype)), dy * g.cast(layer.unit, dy.dtype)


@rule("MeanVarianceNormalization")
def _mean_variance_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    # ONNX adds 1e-9 to the deviation, which matters only where that is zero.
    return _Standardized(g, op.input, op["axes"], 1e-18).backward(dy)


@rule("InstanceNormalization")
def _instance_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    x, scale, bias = op.inputs
    planes = _Standardized(g, x, range(2, x.rank), op["epsilon"])
    return (
        planes.backward(dy * _per_channel(g, scale, x)),
        _channel_sum(g, dy * planes.unit, scale),
        _channel_sum(g, dy, bias),
    )


@rule("GroupNormalization")
def _group_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    x, scale, bias = op.inputs
    grouped = g.reshape(x, [g.dim(x, 0), op["num_groups"], -1])
    groups = _Standardized(g, grouped, [2], op["epsilon"])
    d_unit = g.reshape_like(dy * _per_channel(g, scale, x), grouped)
    return (
        g.reshape_like(groups.backward(d_unit), x),
        _channel_sum(g, dy * g.reshape_like(groups.unit, x), scale),
        _channel_sum(g, dy, bias),
    )


@rule("BatchNormalization", all_outputs=True)
def _batch_normalization(g: Builder, op: Op, dys: list[Value | None]) -> Gradients:
    dy = _first_gradient(g, op, dys)
    if op["training_mode"]:
        gradients = _with_batch_statistics(g, op, dy, *dys[1:])
    else:
        gradients = _with_fixed_statistics(g, op, dy)
    parameters = zip(gradients[1:], op.inputs[1:], strict=True)
    return gradients[0], *(g.reshape_like(g.cast(d, p.dtype), p) for d, p in parameters)


def _with_fixed_statistics(g: Builder, op: Op, dy: Value) -> list[Value]:
    x = op.input
    scale, _, mean, variance = (_per_channel(g, p, x) for p in op.inputs[1:])
    factor = 1 / g.Sqrt(variance + op["epsilon"])
    gain = scale * factor
    d_bias = _sum(g, dy, _other_axes(x))
    d_scale = _sum(g, dy * (x - mean), _other_axes(x)) * factor
    return [dy * gain, d_scale, d_bias, -d_bias * gain, -0.5 * d_scale * gain * factor]


def _with_batch_statistics(
    g: Builder, op: Op, dy: Value, d_mean: Value | None = None, d_variance: Value | None = None
) -> list[Value]:
    x, momentum = op.input, op["momentum"]
    scale, bias, *running = (_per_channel(g, p, x) for p in op.inputs[1:])
    batch = _Standardized(g, x, _other_axes(x), op["epsilon"])
    gain = scale * batch.factor

    # onnxruntime's own kernel overwrites its inputs, and is wrong when they are equal constants.
    g.redirect(op.output, batch.centered * gain + bias)
    statistics = batch.mean, batch.variance
    for output, old, new in zip(op.outputs[1:], running, statistics, strict=False):
        updated = old * momentum + new * (1 - momentum)
        g.redirect(output, g.cast(g.reshape(updated, [-1]), output.dtype))

    d_bias = _sum(g, dy, batch.axes)
    d_scale = _sum(g, dy * batch.centered, batch.axes) * batch.factor
    d_mean, d_variance = (
        g.full_like(scale, 0) if d is None else _per_channel(g, d, x) for d in (d_mean, d_variance)
    )
    slope = 2 * (1 - momentum) * d_variance - gain * batch.factor * d_scale
    offset = (1 - momentum) * d_mean - gain * d_bias
    dx = dy * gain + batch.centered * (slope / batch.count) + offset / batch.count
    return [dx, d_scale, d_bias, d_mean * momentum, d_variance * momentum]


@rule("LpNormalization")
def _lp_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    """Zero at the origin, where the result jumps."""
    x, y, axes = op.input, op.output, [op["axis"]]
    norm, d_norm = (g.ReduceL1(x, axes), g.Sign(x)) if op["p"] == 1 else (g.ReduceL2(x, axes), y)
    nonzero = g.step(norm)
    return (dy - d_norm * g.sum(dy * y, axes, keepdims=True)) * (nonzero / (norm + (1 - nonzero)))


@rule("LRN")
def _local_response_normalization(g: Builder, op: Op, dy: Value) -> Gradients:
    x, size = op.input, op["size"]
    alpha, beta = float(op["alpha"] / size), float(op["beta"])
    channels = g.sizes([g.dim(x, 1)])

    def neighbours(value: Value, before: int) -> Value:
        padded = g.Pad(value, [before, size - 1 - before], None, [1])
        shifted = [g.Slice(padded, [i], channels + i, [1]) for i in range(size)]
        return g.reshape_like(sum(shifted[1:], shifted[0]), x)

    base = alpha * neighbours(x * x, (size - 1) // 2) + float(op["bias"])
    return dy * base**-beta - 2 * alpha * beta * x * neighbours(dy * op.output / base, size // 2)


@rule("Dropout")
def _dropout(g: Builder, op: Op, dy: Value) -> Gradients:
    ratio, training = op.optional(1), op.optional(2)
    if training is None or (training.constant is not None and not training.constant):
        return dy, ZERO
    y, mask = op.outputs if op.outputs[1:] else g.multi("Dropout", 2, *op.inputs, **op.attributes)
    g.redirect(op.output, y)
    active = g.cast(training, dy.dtype)
    kept = 1 - active * (0.5 if ratio is None else g.cast(ratio, dy.dtype))
    return (
        dy * g.cast(mask, dy.dtype) / kept,
        lambda: g.cast(g.sum(dy * y) * active / kept, op.inputs[1].dtype),
    )


def _first_gradient(g: Builder, op: Op, dys: list[Value | None]) -> Value:
    return g.full_like(op.output, 0) if dys[0] is None else dys[0]


def _other_axes(x: Value) -> list[int]:
    """All the axes but that of the channels."""
    return [0, *range(2, x.rank)]


def _per_channel(g: Builder, vector: Value, x: Value) -> Value:
    """A vector with an entry for each channel, made to broadcast against `x`."""
    channels = g.dim(x, 1) if x.rank > 1 else 1
    return g.reshape(g.cast(vector, x.dtype), [channels, *[1] * (x.rank - 2)])


def _channel_sum(g: Builder, x: Value, like: Value) -> Value:
    return g.reshape_like(_sum(g, x, _other_axes(x)), like)


def _sum(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over `axes`, keeping them. Two steps are quicker, and round less."""
    batch = [axis for axis in axes if axis == 0]
    return g.sum(g.sum(x, [axis for axis in axes if axis], keepdims=True), batch, keepdims=True)
