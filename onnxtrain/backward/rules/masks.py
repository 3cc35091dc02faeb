"""Masks, with which rules select elements and steer clear of 0·∞."""

from onnxtrain.graph import Builder, Op, Operand, Value
from onnxtrain.graph.values import look_past


def equal(g: Builder, a: Value, b: Operand) -> Value:
    """1 where `a` equals `b`, and 0 elsewhere."""
    return g.cast(g.Equal(a, b), a.dtype)


def is_zero(g: Builder, x: Value) -> Value:
    return equal(g, x, 0)


def mask_of(dy: Value) -> Op | None:
    """The `Where` that makes part of `dy` zero, if `dy` is a multiple of its output."""
    where = look_past(dy, "Mul", "Div", "Cast").made_by("Where")
    return where if where and any(branch.scalar == 0 for branch in where.inputs[1:]) else None


def masked(g: Builder, dy: Value, gradient: Value) -> Value:
    """`gradient`, an elementwise multiple of `dy`, with zeros where `dy` is masked.

    The branch that `Where` does not take gets a zero gradient. It is often the one that holds an
    infinity or a NaN, as in ``Where(x > 0, Log(x), 0)``, and zero times either is NaN.
    """
    if (where := mask_of(dy)) is None:
        return gradient
    if where.inputs[2].scalar == 0:
        return g.Where(where.input, gradient, 0)
    return g.Where(where.input, 0, gradient)
