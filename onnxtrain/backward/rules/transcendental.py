"""Trigonometric and hyperbolic functions, and the error function."""

import math

from onnxtrain.backward.rules.masks import elementwise_rule, zero_at_edge
from onnxtrain.graph import Builder, Op, Value


@elementwise_rule("Erf")
def _erf(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Exp(-(op.input * op.input)) * (2 / math.sqrt(math.pi))


@elementwise_rule("Sin")
def _sin(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Cos(op.input)


@elementwise_rule("Cos")
def _cos(g: Builder, op: Op, dy: Value) -> Value:
    return -dy * g.Sin(op.input)


@elementwise_rule("Tan")
def _tan(g: Builder, op: Op, dy: Value) -> Value:
    return dy * (1 + op.output * op.output)


@elementwise_rule("Asin")
def _asin(g: Builder, op: Op, dy: Value) -> Value:
    root = g.Sqrt(_one_minus_square(op.input))
    return zero_at_edge(g, dy / root, root)


@elementwise_rule("Acos")
def _acos(g: Builder, op: Op, dy: Value) -> Value:
    return _asin(g, op, -dy)


@elementwise_rule("Atan")
def _atan(g: Builder, op: Op, dy: Value) -> Value:
    return dy / (1 + op.input * op.input)


@elementwise_rule("Sinh")
def _sinh(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Cosh(op.input)


@elementwise_rule("Cosh")
def _cosh(g: Builder, op: Op, dy: Value) -> Value:
    return dy * g.Sinh(op.input)


@elementwise_rule("Asinh")
def _asinh(g: Builder, op: Op, dy: Value) -> Value:
    return dy / g.Cosh(op.output)


@elementwise_rule("Acosh")
def _acosh(g: Builder, op: Op, dy: Value) -> Value:
    return zero_at_edge(g, dy / g.Sinh(op.output), op.output)


@elementwise_rule("Atanh")
def _atanh(g: Builder, op: Op, dy: Value) -> Value:
    return dy / _one_minus_square(op.input)


def _one_minus_square(x: Value) -> Value:
    # In factors, which keeps its precision near ±1.
    return (1 - x) * (1 + x)
