"""Matrix products and determinants."""

from onnxtrain.backward.quantization import dequantized_after
from onnxtrain.backward.registry import Gradients, NoGradientError, rule
from onnxtrain.backward.rules.gathering import along, counting
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.control import swap_last_axes

_MAX_DET_ORDER = 64


@rule("Gemm")
def _gemm(g: Builder, op: Op, dy: Value) -> Gradients:
    a, b = (dequantized_after(g, x, dy) for x in op.inputs[:2])
    ta, tb, alpha = op["transA"], op["transB"], op["alpha"]

    def da() -> Value:
        if ta:
            return g.Gemm(b, dy, transA=tb, transB=1, alpha=alpha)
        return g.Gemm(dy, b, transB=1 - tb, alpha=alpha)

    def db() -> Value:
        if tb:
            return g.Gemm(dy, a, transA=1, transB=ta, alpha=alpha)
        return g.Gemm(a, dy, transA=1 - ta, alpha=alpha)

    return da, db, lambda: dy * op["beta"]


@rule("MatMul")
def _matmul(g: Builder, op: Op, dy: Value) -> Gradients:
    a, b = (dequantized_after(g, x, dy) for x in op.inputs)
    if b.shape is not None and b.rank == 2:
        # A layer's weights: one product over all rows, in place of one per matrix and a sum.
        rows, d_rows = _as_matrix(g, a, g.dim(b, 0)), _as_matrix(g, dy, g.dim(b, 1))
        return (
            lambda: g.reshape_like(g.Gemm(d_rows, b, transB=1), a),
            lambda: g.Gemm(rows, d_rows, transA=1),
        )
    if b.rank == 1:
        column = g.Unsqueeze(dy, [-1])
        return lambda: column * b, lambda: column * a
    if a.rank == 1:
        row = g.Unsqueeze(dy, [-2])
        return lambda: g.sum(b * row, [-1]), lambda: g.Unsqueeze(a, [-1]) * row
    return lambda: dy @ swap_last_axes(g, b), lambda: swap_last_axes(g, a) @ dy


@rule("Det")
def _det(g: Builder, op: Op, dy: Value) -> Gradients:
    """The cofactors: the determinants with row i replaced by unit vector j.

    ONNX has no inverse to get them from, and this way is right for singular matrices too.
    """
    x = op.input
    if isinstance(order := g.dim(x, -1), int) and order > _MAX_DET_ORDER:
        raise NoGradientError(
            f"its gradient takes n⁴ numbers, so n is limited to {_MAX_DET_ORDER}, and is {order}"
        )
    i, j, row, column = (along(g, counting(g, x, -1), axis, 4) for axis in range(4))
    unit = g.cast(g.Equal(j, column), x.dtype)
    cofactors = g.Det(g.Where(g.Equal(i, row), unit, g.Unsqueeze(x, [-4, -3])))
    return g.Unsqueeze(dy, [-2, -1]) * cofactors


def _as_matrix(g: Builder, x: Value, width: int | Value) -> Value:
    if x.shape is not None and x.rank == 2:
        return x
    # Reshape merges with its neighbours, but cannot work out -1 beside a size that may be 0.
    return g.reshape(x, [-1, width]) if isinstance(width, int) and width else g.Flatten(x, axis=-1)
