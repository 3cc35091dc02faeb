"""Elementwise arithmetic."""

import math

from onnxtrain.backward.broadcasting import unbroadcast
from onnxtrain.backward.registry import ZERO, Gradients, NoGradientError, rule
from onnxtrain.backward.rules.masks import (
    elementwise_rule,
    equal,
    guarded,
    is_zero,
    masked,
    zero_at_edge,
)
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.values import is_tiny_float


@rule("Identity")
def _identity(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy


@rule("Cast", "CastLike", ignores=[1])
def _cast(g: Builder, op: Op, dy: Value) -> Gradients:
    if is_tiny_float(op.output.dtype):
        raise NoGradientError(
            "it rounds to a float of 8 bits or fewer, which hides the gradient; "
            "train the float model and quantize after"
        )
    return g.cast(dy, op.input.dtype)


@rule("Add", "Sum")
def _add(g: Builder, op: Op, dy: Value) -> Gradients:
    return [dy] * len(op.inputs)


@rule("Mean")
def _mean(g: Builder, op: Op, dy: Value) -> Gradients:
    return [dy / len(op.inputs)] * len(op.inputs)


@rule("Sub")
def _sub(g: Builder, op: Op, dy: Value) -> Gradients:
    # Summing first leaves fewer elements to negate.
    return dy, lambda: -unbroadcast(g, dy, op.inputs[1])


@rule("Neg")
def _neg(g: Builder, op: Op, dy: Value) -> Gradients:
    return -dy


@rule("Mul")
def _mul(g: Builder, op: Op, dy: Value) -> Gradients:
    a, b = op.inputs
    if a is b:
        return guarded(g, dy, 2 * dy * a, a), ZERO
    for x, gate in ((a, b), (b, a)):
        if (sigmoid := gate.made_by("Sigmoid")) and sigmoid.input is x:
            # SiLU. Its derivative does without x, which is the widest tensor of a language model.
            dx = masked(g, dy, dy * (gate + op.output * (1 - gate)), x)
            return (dx, ZERO) if x is a else (ZERO, dx)

    def times(factor: Value) -> Value:
        plain = factor.scalar is not None and math.isfinite(factor.scalar)
        return dy * factor if plain else masked(g, dy, dy * factor, factor)

    return lambda: times(b), lambda: times(a)


@rule("Div")
def _div(g: Builder, op: Op, dy: Value) -> Gradients:
    divisor, y = op.inputs[1], op.output
    quotient = dy / divisor if divisor.scalar else masked(g, dy, dy / divisor, y)
    return quotient, lambda: -unbroadcast(g, masked(g, dy, quotient * y, y), divisor)


@rule("Mod")
def _mod(g: Builder, op: Op, dy: Value) -> Gradients:
    a, b = op.inputs
    return dy, lambda: dy * g.Round((op.output - a) / b)


@rule("Reciprocal")
def _reciprocal(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, -dy * op.output * op.output, op.output)


@rule("Pow")
def _pow(g: Builder, op: Op, dy: Value) -> Gradients:
    x, n, y = op.input, g.cast(op.inputs[1], op.input.dtype), op.output

    # The two `is_zero` terms turn 0·∞ into its limit, 0.
    def of_base() -> Value:
        gradient = dy * n * x ** (n - 1 + is_zero(g, n))
        if n.scalar is None or 0 < n.scalar < 1:  # A root is vertical at 0, as in `zero_at_edge`.
            gradient = g.Where(g.And(g.Equal(x, 0), g.And(n > 0, n < 1)), 0, gradient)
        return masked(g, dy, gradient, y)

    def of_exponent() -> Value:
        return g.cast(masked(g, dy, dy * y * g.Log(x + is_zero(g, x)), y), op.inputs[1].dtype)

    return of_base, of_exponent


@rule("Sqrt")
def _sqrt(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, zero_at_edge(g, 0.5 * dy / op.output, op.output), op.output)


@rule("Exp")
def _exp(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, dy * op.output, op.output)


@rule("Log")
def _log(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, dy / op.input, op.output)


@elementwise_rule("Abs")
def _abs(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Sign(op.input)


@rule("Max", "Min")
def _extremum(g: Builder, op: Op, dy: Value) -> Gradients:
    """Inputs that tie share the gradient equally."""
    winners = [equal(g, x, op.output) for x in op.inputs]
    share = guarded(g, dy, dy / sum(winners[1:], winners[0]), op.output)
    return [share * winner for winner in winners]


@rule("Clip")
def _clip(g: Builder, op: Op, dy: Value) -> Gradients:
    x, low, high = op.input, op.optional(1), op.optional(2)

    def at_low() -> Value:
        lifted = g.cast(x < op.inputs[1], dy.dtype)
        return dy * lifted if high is None else dy * lifted * g.cast(high >= low, dy.dtype)

    def at_high() -> Value:
        return dy * g.step(x if low is None else g.Max(x, low), high)

    return lambda: dy * equal(g, x, op.output), at_low, at_high


@rule("Where")
def _where(g: Builder, op: Op, dy: Value) -> Gradients:
    test, product = op.input.made_by("Equal"), dy.made_by("Mul")
    # In ``y·Where(y == 0, 0, x)``, which makes 0·∞ zero, the factor has done the masking.
    done = test and product and test.inputs[1].scalar == 0 and test.input in product.inputs
    return None, lambda: g.Where(op.input, dy, 0), dy if done else lambda: g.Where(op.input, 0, dy)
