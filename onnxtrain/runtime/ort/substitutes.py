"""Equal formulas for operators that a device has no kernel for, or only a poor one."""

import math
from collections.abc import Callable

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.values import Op, Value


def _log_sum_exp(g: Builder, op: Op, x: Value, axes: Value | None = None) -> Value:
    noop = op["noop_with_empty_axes"]
    largest = g.ReduceMax(x, axes, keepdims=1, noop_with_empty_axes=noop)
    # Infinite entries must not turn into NaN.
    shift = g.Clip(largest, -1e30, 1e30) if x.dtype.itemsize > 2 else largest
    total = g.ReduceSum(g.Exp(x - shift), axes, keepdims=op["keepdims"], noop_with_empty_axes=noop)
    return g.Log(total) + g.reshape_like(shift, total)


def _log_softmax(g: Builder, op: Op, x: Value) -> Value:
    shifted = x - g.ReduceMax(x, [op["axis"]])
    return shifted - g.Log(g.ReduceSum(g.Exp(shifted), [op["axis"]]))


def _l1(g: Builder, op: Op, x: Value, axes: Value | None = None) -> Value:
    return g.ReduceSum(abs(x), axes, **op.attributes)


SUBSTITUTES: dict[str, Callable[..., Value]] = {
    "Cos": lambda g, op, x: g.Sin(x + math.pi / 2),
    "Elu": lambda g, op, x: g.Max(x, 0) + op["alpha"] * (g.Exp(g.Min(x, 0)) - 1),
    "LeakyRelu": lambda g, op, x: g.Max(x, 0) + op["alpha"] * g.Min(x, 0),
    "LogSoftmax": _log_softmax,
    "ReduceL1": _l1,
    "ReduceLogSumExp": _log_sum_exp,
    "Sign": lambda g, op, x: g.step(x) - g.step(-x),
    "Softplus": lambda g, op, x: g.Max(x, 0) + g.Log(1 + g.Exp(-abs(x))),
    "Softsign": lambda g, op, x: x / (1 + abs(x)),
}
