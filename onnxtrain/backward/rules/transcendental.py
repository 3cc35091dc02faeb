"""Trigonometric and hyperbolic functions, and the error function."""

import math

from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.graph import Builder, Op, Value


@rule("Erf")
def _erf(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.Exp(-(op.input * op.input)) * (2 / math.sqrt(math.pi))


@rule("Sin")
def _sin(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.Cos(op.input)


@rule("Cos")
def _cos(g: Builder, op: Op, dy: Value) -> Gradients:
    return -dy * g.Sin(op.input)


@rule("Tan")
def _tan(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * (1 + op.output * op.output)


@rule("Asin")
def _asin(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy / g.Sqrt(_one_minus_square(op.input))


@rule("Acos")
def _acos(g: Builder, op: Op, dy: Value) -> Gradients:
    return -dy / g.Sqrt(_one_minus_square(op.input))


@rule("Atan")
def _atan(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy / (1 + op.input * op.input)


@rule("Sinh")
def _sinh(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.Cosh(op.input)


@rule("Cosh")
def _cosh(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.Sinh(op.input)


@rule("Asinh")
def _asinh(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy / g.Cosh(op.output)


@rule("Acosh")
def _acosh(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy / g.Sinh(op.output)


@rule("Atanh")
def _atanh(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy / _one_minus_square(op.input)


def _one_minus_square(x: Value) -> Value:
    # In factors, which keeps its precision near ±1.
    return (1 - x) * (1 + x)
