"""Masks, with which rules select elements and steer clear of 0·∞."""

from collections.abc import Callable
from typing import TypeAlias

from onnxtrain.backward.registry import rule
from onnxtrain.graph import Builder, Op, Operand, Value
from onnxtrain.graph.finite import is_positive, may_be_nonfinite
from onnxtrain.graph.values import look_past

_Formula: TypeAlias = Callable[[Builder, Op, Value], Value]


def equal(g: Builder, a: Value, b: Operand) -> Value:
    """1 where `a` equals `b`, and 0 elsewhere."""
    return g.cast(g.Equal(a, b), a.dtype)


def is_zero(g: Builder, x: Value) -> Value:
    return equal(g, x, 0)


def mask_of(dy: Value) -> Op | None:
    """The `Where` that makes part of `dy` zero, if `dy` is a multiple of its output."""
    where = look_past(dy, "Mul", "Div", "Cast").made_by("Where")
    return where if where and any(branch.scalar == 0 for branch in where.inputs[1:]) else None


def guarded(g: Builder, dy: Value, gradient: Value, source: Value) -> Value:
    """`gradient`, which is `dy` times a function of `source`, with 0 for 0·∞ and for 0·NaN.

    What a later node discards gets a zero gradient, and is often an infinity or a NaN, as in
    ``Max(Log(x), -100)``. The guard is built only where `source` may hold one.
    """
    if not may_be_nonfinite(source):
        return gradient
    # Testing `dy` alone would cut the second derivative off wherever it happens to be zero.
    spoiled = g.And(g.Equal(dy, 0), g.IsNaN(gradient))
    if (product := gradient.made_by("Mul")) and product.input is dy:
        # With `dy` outermost, the back end can still factor it out of a sum.
        return dy * g.Where(spoiled, 0, product.inputs[1])
    return g.Where(spoiled, 0, gradient)


def masked(g: Builder, dy: Value, gradient: Value, source: Value) -> Value:
    """Like `guarded`, but the branch that a `Where` discards is safe whatever it is made from."""
    if may_be_nonfinite(source) or (where := mask_of(dy)) is None:
        return guarded(g, dy, gradient, source)
    if where.inputs[2].scalar == 0:
        return g.Where(where.input, gradient, 0)
    return g.Where(where.input, 0, gradient)


def elementwise_rule(kind: str) -> Callable[[_Formula], _Formula]:
    """Register the `guarded` gradient of an elementwise function of one input."""

    def register(formula: _Formula) -> _Formula:
        rule(kind)(lambda g, op, dy: guarded(g, dy, formula(g, op, dy), op.output))
        return formula

    return register


def zero_at_edge(g: Builder, gradient: Value, root: Value) -> Value:
    """`gradient`, a quotient by `root`, but 0 where that is 0 and the tangent is vertical.

    The edge of a domain is reached through something flat, as in ``Sqrt(Relu(x))``, and the
    infinity would turn that zero into NaN.
    """
    return gradient if is_positive(root) else g.Where(g.Equal(root, 0), 0, gradient)
