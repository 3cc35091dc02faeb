"""The ``com.microsoft`` operators of onnxruntime-training's gradient graphs."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.schemas import make_kind
from onnxtrain.graph.values import ABSENT, Value

DOMAIN = "com.microsoft"
#: Hands a model's outputs to the caller, and resumes with their gradients.
YIELD = make_kind(DOMAIN, "YieldOp")


def _broadcast_gradient_args(g: Builder, a: Value, b: Value) -> Sequence[Value]:
    """For each of two shapes, the axes that broadcasting adds or stretches, from last to first."""
    missing = -1
    rank = g.Max(g.Shape(a), g.Shape(b))
    a, b = (g.Pad(x, g.sizes([rank - g.Shape(x), 0]), missing) for x in (a, b))

    def axes(own: Value, other: Value) -> Value:
        stretched = g.And(g.Equal(own, 1), g.Not(g.Equal(abs(other), 1)))
        found = g.reshape(g.NonZero(g.Or(g.Equal(own, missing), stretched)), [-1])
        return g.Slice(found, [-1], [np.iinfo(np.int64).min], [0], [-1])

    return axes(a, b), axes(b, a)


def _softmax_grad(g: Builder, dy: Value, y: Value, axis: int = -1) -> Value:
    return y * (dy - g.sum(y * dy, [axis], keepdims=True))


def _log_softmax_grad(g: Builder, dy: Value, y: Value, axis: int = -1) -> Value:
    return dy - g.Exp(y) * g.sum(dy, [axis], keepdims=True)


def _flattened(formula: Callable[[Builder, Value, Value], Value]) -> Callable[..., Value]:
    """The form before opset 13, which takes all the axes from `axis` on together."""

    def build(g: Builder, dy: Value, y: Value, axis: int = 1) -> Value:
        return g.reshape_like(formula(g, g.Flatten(dy, axis=axis), g.Flatten(y, axis=axis)), y)

    return build


def _scale(g: Builder, x: Value, scale: Value, scale_down: int = 0) -> Value:
    factor = g.cast(g.reshape(scale, []), x.dtype)
    return x / factor if scale_down else x * factor


def _cross_entropy_grad(
    g: Builder,
    dy: Value,
    log_p: Value,
    label: Value,
    class_weight: Value = ABSENT,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Value:
    """``dy·s·(p − onehot(label))``, with the classes on axis 1 and a share ``s`` per label."""
    label = g.cast(label, np.int64)
    share = g.full_like(g.cast(label, log_p.dtype), 1)
    if ignore_index is not None:
        ignored = g.Equal(label, ignore_index)
        label, share = g.Where(ignored, 0, label), g.cast(g.Not(ignored), log_p.dtype)
    if class_weight is not ABSENT:
        share = share * g.Gather(class_weight, label)
    if reduction == "mean":
        total = g.sum(share)
        share = share / (total + g.cast(g.Equal(total, 0), total.dtype))
    p, index = g.Exp(log_p), g.Unsqueeze(label, [1])
    residual = g.ScatterElements(p, index, g.GatherElements(p, index, axis=1) - 1, axis=1)
    return residual * g.Unsqueeze(share * dy, [1])


_BY_NAME: dict[str, Lowering] = {
    "BroadcastGradientArgs": _broadcast_gradient_args,
    "LogSoftmaxGrad": _flattened(_log_softmax_grad),
    "LogSoftmaxGrad_13": _log_softmax_grad,
    "ReduceSumTraining": lambda g, x, axes, **attributes: g.ReduceSum(x, axes, **attributes),
    "ReluGrad": lambda g, dy, x: dy * g.step(x),
    "Scale": _scale,
    "SigmoidGrad": lambda g, dy, y: dy * y * (1 - y),
    "SoftmaxCrossEntropyLossGrad": _cross_entropy_grad,
    "SoftmaxGrad": _flattened(_softmax_grad),
    "SoftmaxGrad_13": _softmax_grad,
    "TanhGrad": lambda g, dy, y: dy * (1 - y * y),
}
LOWERINGS: dict[str, Lowering] = {
    make_kind(DOMAIN, name): formula for name, formula in _BY_NAME.items()
}
