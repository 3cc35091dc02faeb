"""Elementwise arithmetic."""

from onnxtrain.backward.broadcasting import unbroadcast
from onnxtrain.backward.registry import ZERO, Gradients, NoGradientError, rule
from onnxtrain.backward.rules.masks import equal, is_zero, masked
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
        return 2 * dy * a, ZERO

    def times(factor: Value) -> Value:
        return dy * factor if factor.scalar is not None else masked(g, dy, dy * factor)

    return lambda: times(b), lambda: times(a)


@rule("Div")
def _div(g: Builder, op: Op, dy: Value) -> Gradients:
    divisor = op.inputs[1]
    quotient = dy / divisor if divisor.scalar else masked(g, dy, dy / divisor)
    return quotient, lambda: -unbroadcast(g, masked(g, dy, quotient * op.output), divisor)


@rule("Mod")
def _mod(g: Builder, op: Op, dy: Value) -> Gradients:
    a, b = op.inputs
    return dy, lambda: dy * g.Round((op.output - a) / b)


@rule("Reciprocal")
def _reciprocal(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, -dy * op.output * op.output)


@rule("Pow")
def _pow(g: Builder, op: Op, dy: Value) -> Gradients:
    x, n, y = op.input, g.cast(op.inputs[1], op.input.dtype), op.output
    # The two `is_zero` terms turn 0·∞ into its limit, 0.
    return (
        lambda: masked(g, dy, dy * n * x ** (n - 1 + is_zero(g, n))),
        lambda: g.cast(masked(g, dy, dy * y * g.Log(x + is_zero(g, x))), op.inputs[1].dtype),
    )


@rule("Sqrt")
def _sqrt(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, 0.5 * dy / op.output)


@rule("Exp")
def _exp(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, dy * op.output)


@rule("Log")
def _log(g: Builder, op: Op, dy: Value) -> Gradients:
    return masked(g, dy, dy / op.input)


@rule("Abs")
def _abs(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy * g.Sign(op.input)


@rule("Max", "Min")
def _extremum(g: Builder, op: Op, dy: Value) -> Gradients:
    """Inputs that tie share the gradient equally."""
    winners = [equal(g, x, op.output) for x in op.inputs]
    share = dy / sum(winners[1:], winners[0])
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
    return None, lambda: g.Where(op.input, dy, 0), lambda: g.Where(op.input, 0, dy)
