"""Activation functions."""

import math

from onnxtrain.backward.registry import Gradients, decomposition, rule
from onnxtrain.backward.rules.masks import elementwise_rule, guarded, mask_of
from onnxtrain.graph import Builder, Op, Value


@rule("Relu")
def _relu(g: Builder, op: Op, dy: Value) -> Gradients:
    # Reading the output lets onnxruntime fuse the Relu into the layer before it.
    return dy * g.step(op.output)


@rule("LeakyRelu")
def _leaky_relu(g: Builder, op: Op, dy: Value) -> Gradients:
    slope: float = op["alpha"]
    return dy * (g.step(op.input) * (1 - slope) + slope)


@rule("PRelu")
def _prelu(g: Builder, op: Op, dy: Value) -> Gradients:
    x, slope = op.inputs
    return lambda: dy * _by_sign(g, x, 1, slope), lambda: guarded(g, dy, dy * g.Min(x, 0), x)


@rule("ThresholdedRelu")
def _thresholded_relu(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.step(op.input, op["alpha"])


@rule("Shrink")
def _shrink(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.step(abs(op.input), op["lambd"])


@elementwise_rule("Elu")
def _elu(g: Builder, op: Op, dy: Value) -> Value:
    return dy * _by_sign(g, op.input, 1, op.output + op["alpha"])


@elementwise_rule("Selu")
def _selu(g: Builder, op: Op, dy: Value) -> Value:
    return dy * _by_sign(g, op.input, op["gamma"], op.output + op["gamma"] * op["alpha"])


@elementwise_rule("Celu")
def _celu(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Exp(g.Min(op.input, 0) / op["alpha"])


def _by_sign(g: Builder, x: Value, positive: float, otherwise: Value) -> Value:
    """``Where(x > 0, positive, otherwise)``, in arithmetic, which onnxruntime runs faster."""
    return g.step(x) * positive + (1 - g.step(x)) * otherwise


@rule("HardSigmoid")
def _hard_sigmoid(g: Builder, op: Op, dy: Value) -> Gradients:
    slope: float = op["alpha"]
    return dy * g.step(op.output * (1 - op.output)) * slope


@elementwise_rule("Sigmoid")
def _sigmoid(g: Builder, op: Op, dy: Value) -> Value:
    return dy * op.output * (1 - op.output)


@elementwise_rule("Tanh")
def _tanh(g: Builder, op: Op, dy: Value) -> Value:
    return dy * (1 - op.output * op.output)


@elementwise_rule("Softplus")
def _softplus(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Sigmoid(op.input)


@elementwise_rule("Softsign")
def _softsign(g: Builder, op: Op, dy: Value) -> Value:
    return dy / (1 + abs(op.input)) ** 2


@rule("Softmax")
def _softmax(g: Builder, op: Op, dy: Value) -> Gradients:
    y = op.output
    if mask_of(dy):
        # Attention makes a row of NaN for a query that may see no key, and then masks it.
        y = g.Where(g.IsNaN(y), 0, y)
    return y * (dy - g.sum(y * dy, [op["axis"]], keepdims=True))


@rule("LogSoftmax")
def _log_softmax(g: Builder, op: Op, dy: Value) -> Gradients:
    total = g.sum(dy, [op["axis"]], keepdims=True)
    return dy - guarded(g, total, g.Exp(op.output) * total, op.input)


@decomposition("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(g: Builder, op: Op) -> list[Value]:
    log_p = g.LogSoftmax(op.input, axis=1)
    return [g.NegativeLogLikelihoodLoss(log_p, *op.inputs[1:], **op.attributes), log_p]


@elementwise_rule("Gelu")
def _gelu(g: Builder, op: Op, dy: Value) -> Value:
    derivative = _tanh_gelu_derivative if op["approximate"] == "tanh" else _gelu_derivative
    return dy * derivative(g, op.input)


def _gelu_derivative(g: Builder, x: Value) -> Value:
    """The derivative of ``x·Φ(x)``: ``Φ(x) + u·exp(−u²)/√π``, with ``u = x/√2``."""
    u = x * math.sqrt(0.5)
    return 0.5 * g.Erf(u) + 0.5 + u * g.Exp(-0.5 * math.log(math.pi) - u * u)


def _tanh_gelu_derivative(g: Builder, x: Value) -> Value:
    """The derivative of ``x·(1 + tanh(a·x + b·x³))/2``, which is ``x·sigmoid(2a·x + 2b·x³)``."""
    a = math.sqrt(2 / math.pi)
    b = 0.044715 * a
    square = x * x
    gate = g.Sigmoid(x * (2 * a + 2 * b * square))
    return gate + gate * (1 - gate) * x * (2 * a + 6 * b * square)
