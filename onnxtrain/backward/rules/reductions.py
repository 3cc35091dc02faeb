"""Reductions, and running sums and products."""

from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.backward.rules.masks import equal, guarded, is_zero
from onnxtrain.graph import Builder, Op, Value


def _kept(g: Builder, op: Op, reduced: Value) -> Value:
    """A value of the output's shape, with the reduced axes put back at size 1."""
    axes = op.optional(1)
    return (
        reduced
        if op["keepdims"] or axes is None or axes.shape == (0,)
        else g.Unsqueeze(reduced, axes)
    )


def _sum(g: Builder, op: Op, x: Value) -> Value:
    """Sum over the axes that `op` reduces, keeping them."""
    return g.ReduceSum(x, op.optional(1), noop_with_empty_axes=op["noop_with_empty_axes"])


def _spread(g: Builder, op: Op, dy: Value) -> Value:
    return g.Expand(_kept(g, op, dy), g.Shape(op.input))


@rule("ReduceSum")
def _reduce_sum(g: Builder, op: Op, dy: Value) -> Gradients:
    return _spread(g, op, dy)


@rule("ReduceMean")
def _reduce_mean(g: Builder, op: Op, dy: Value) -> Gradients:
    count = g.Size(op.input) / g.Max(g.Size(op.output), 1)
    return _spread(g, op, dy * (1 / g.cast(count, dy.dtype)))


@rule("ReduceSumSquare")
def _reduce_sum_square(g: Builder, op: Op, dy: Value) -> Gradients:
    dy = _kept(g, op, dy)
    return guarded(g, dy, 2 * dy * op.input, op.input)


@rule("ReduceL1")
def _reduce_l1(g: Builder, op: Op, dy: Value) -> Gradients:
    return _kept(g, op, dy) * g.Sign(op.input)


@rule("ReduceL2")
def _reduce_l2(g: Builder, op: Op, dy: Value) -> Gradients:
    """Zero at the origin, where the norm has no derivative."""
    norm = op.output + is_zero(g, op.output)
    return guarded(g, _kept(g, op, dy), _kept(g, op, dy / norm) * op.input, op.input)


@rule("ReduceLogSum")
def _reduce_log_sum(g: Builder, op: Op, dy: Value) -> Gradients:
    dy = _kept(g, op, dy)
    return g.Expand(guarded(g, dy, dy / _sum(g, op, op.input), op.output), g.Shape(op.input))


@rule("ReduceLogSumExp")
def _reduce_log_sum_exp(g: Builder, op: Op, dy: Value) -> Gradients:
    x, axes, dy = op.input, op.optional(1), _kept(g, op, dy)
    if axes is not None and axes.constant is not None and axes.constant.size == 1:
        shares = g.Softmax(x, axis=axes.constant.item())
    else:
        shares = g.Exp(x - _kept(g, op, op.output))
    return guarded(g, dy, dy * shares, x)


@rule("ReduceMax", "ReduceMin")
def _reduce_extremum(g: Builder, op: Op, dy: Value) -> Gradients:
    """Elements that tie share the gradient equally."""
    winners = equal(g, op.input, _kept(g, op, op.output))
    return winners * (_kept(g, op, dy) / _sum(g, op, winners))


@rule("ReduceProd")
def _reduce_prod(g: Builder, op: Op, dy: Value) -> Gradients:
    """The product of the other elements, without dividing by zero."""
    zero = is_zero(g, op.input)
    nonzero = op.input + zero
    product = g.ReduceProd(nonzero, op.optional(1), noop_with_empty_axes=op["noop_with_empty_axes"])
    return _kept(g, op, dy) * product / nonzero * is_zero(g, _sum(g, op, zero) - zero)


@rule("CumSum")
def _cum_sum(g: Builder, op: Op, dy: Value) -> Gradients:
    return _sum_backward(g, op, dy)


@rule("CumProd")
def _cum_prod(g: Builder, op: Op, dy: Value) -> Gradients:
    """The first zero gets the products that leave it out. What comes after it gets nothing."""
    x, axis = op.inputs
    zero = is_zero(g, x)
    first_zero = zero * is_zero(g, g.CumSum(zero, axis, exclusive=1, reverse=op["reverse"]))
    without = g.CumProd(x + first_zero, axis, **op.attributes)
    before = _sum_backward(g, op, dy * op.output) / (x + zero)
    return before + first_zero * _sum_backward(g, op, dy * without)


def _sum_backward(g: Builder, op: Op, x: Value) -> Value:
    """The running sum in the direction opposite to that of `op`."""
    return g.CumSum(x, op.inputs[1], exclusive=op["exclusive"], reverse=int(not op["reverse"]))
