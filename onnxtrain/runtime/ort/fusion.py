"""Rewrite a graph into one that computes the same with fewer or faster nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.identities import split_scale
from onnxtrain.graph.rewrite import count_uses, rewrite
from onnxtrain.graph.values import DType, Op, Value, typical
from onnxtrain.runtime.cost import size_of

# Below these sizes, a Transpose of its own costs a product or a scatter more than it saves.
_LEAST_TO_TRANSPOSE = 2**26
_FEWEST_COLUMNS = 256
_LEAST_TO_SCATTER = 2**17


@dataclass(frozen=True)
class _Product:
    """``alpha·A·B + beta·C``"""

    a: Value
    b: Value
    transposed: tuple[int, int] = (0, 0)
    alpha: float = 1
    c: Value | None = None
    beta: float = 1

    def scaled(self, factor: float) -> _Product:
        return replace(self, alpha=self.alpha * factor, beta=self.beta * factor)

    def plus(self, factor: float, term: Value) -> _Product | None:
        if self.c is None:
            return replace(self, c=term, beta=factor)
        # A weak decay would be lost in rounding ``1 - decay`` to float32.
        merged = self.beta + factor
        if self.c is term and abs(float(np.float32(merged)) - merged) <= 1e-4 * abs(self.beta):
            return replace(self, beta=merged)
        return None

    def is_exact(self) -> bool:
        """Gemm's factors are float32, which is too coarse for float64 tensors."""
        return self.a.dtype == np.float32 or all(
            float(np.float32(factor)) == factor for factor in (self.alpha, self.beta)
        )

    def build(self, g: Builder) -> Value:
        flags = dict(zip(("transA", "transB"), self.transposed, strict=True))
        c = self.c
        op = None if c is None else c.made_by("Reshape")
        if op and op.input.shape == (1, *(op.output.shape or ())):
            c = op.input
        return g.Gemm(self.a, self.b, c, alpha=self.alpha, beta=self.beta, **flags)


def fuse_products(g: Builder, outputs: Sequence[Value]) -> list[Value]:
    """Compute ``W - η·(Xᵀ @ D)`` and the like by one Gemm each."""
    outputs = rewrite(
        g, outputs, replace=lambda op, inputs: inputs if op.kind == "Identity" else None
    )
    uses = count_uses(outputs)

    def fuse(op: Op, inputs: tuple[Value, ...]) -> list[Value] | None:
        if op.kind in ("MatMul", "Gemm"):
            product = _as_product(op, inputs)
        elif op.kind in ("Mul", "Add", "Sub"):
            # A product that something else reads too would be computed twice.
            free = [
                uses[old] == 1 and new.shape == op.output.shape
                for old, new in zip(op.inputs, inputs, strict=True)
            ]
            product = _absorb(op.kind, inputs, free)
            if product is None and op.kind != "Mul" and all(uses[old] == 1 for old in op.inputs):
                return _factor_out(g, op.kind, inputs)
        elif op.kind == "ReduceSum":
            return _sum_as_product(g, op, inputs)
        elif op.kind == "Reshape" and uses[op.input] == 1:
            return [g.Reshape(*inputs, **op.attributes)]  # It may now undo the one before it.
        else:
            return None
        return [product.build(g)] if product and product.is_exact() else None

    return rewrite(g, outputs, replace=fuse)


def _as_product(op: Op, inputs: Sequence[Value]) -> _Product | None:
    if any(x.shape is None or x.rank != 2 or x.dtype.kind != "f" for x in inputs[:2]):
        return None
    matrices, flags = [], []
    for x, key in zip(inputs, ("transA", "transB"), strict=False):
        transpose = x.made_by("Transpose")
        matrices.append(transpose.input if transpose else x)
        flags.append(op.get(key, 0) ^ bool(transpose))
    c = inputs[2] if len(inputs) > 2 else None
    return _Product(
        matrices[0], matrices[1], (flags[0], flags[1]), op.get("alpha", 1), c, op.get("beta", 1)
    )


def _absorb(kind: str, inputs: Sequence[Value], free: Sequence[bool]) -> _Product | None:
    for side in (0, 1):
        gemm, other = inputs[side].made_by("Gemm"), inputs[1 - side]
        if not free[side] or gemm is None or (product := _as_product(gemm, gemm.inputs)) is None:
            continue
        if kind == "Mul":
            return None if other.scalar is None else product.scaled(other.scalar)
        signs = (1, -1 if kind == "Sub" else 1)
        factor, term = split_scale(other)
        if other.made_by("Gemm") is None or side == 1 or not free[1]:
            if result := product.scaled(signs[side]).plus(signs[1 - side] * factor, term):
                return result
        elif product.c is None:
            return product.plus(signs[1], other)
    return None


def _factor_out(g: Builder, kind: str, inputs: Sequence[Value]) -> list[Value] | None:
    """Write ``c·a ± c·b`` as ``c·(a ± b)``, which makes log loss's gradient ``c·(p − y)``."""
    left, right = (value.made_by("Mul") for value in inputs)
    if left is None or right is None or left.input.dtype.kind != "f":
        return None
    for (u, a), (v, b) in itertools.product(
        *map(itertools.permutations, (left.inputs, right.inputs))
    ):
        (p, c), (q, other) = split_scale(u), split_scale(v)
        if c is other and abs(p) == abs(q) == 1 and c.constant is None and a.shape == b.shape:
            return [c * (a * p + b * (q if kind == "Add" else -q))]
    return None


def _sum_as_product(g: Builder, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    """Write a sum over leading axes as ``ones @ x``, which is faster and can be fused."""
    x, result = inputs[0], op.output.static_shape
    shape = x.shape if x.is_sized else None
    axes = inputs[1].constant if len(inputs) > 1 else None
    is_real = x.dtype in (np.float32, np.float64)
    if not is_real or not shape or 0 in shape or not result or axes is None:
        return None
    if sorted(axes % len(shape)) != list(range(axes.size)) or not 0 < axes.size < len(shape):
        return None
    rows = math.prod((g.dim(x, axis) for axis in range(axes.size)), start=1)
    matrix = g.reshape(x, [rows, math.prod(result)])
    return [g.reshape(g.Gemm(_row_of_ones(g, rows, x.dtype), matrix), result)]


def _row_of_ones(g: Builder, size: int | Value, dtype: DType) -> Value:
    if isinstance(size, int):
        return g.constant(np.ones((1, size), dtype))
    return g.Expand(g.constant(1, dtype), g.sizes([1, size]))


def cheapen_steps(g: Builder, outputs: Sequence[Value]) -> list[Value]:
    """Choose among equal formulas those that onnxruntime's kernels for the CPU compute soonest."""

    def cheapen(op: Op, inputs: tuple[Value, ...]) -> list[Value] | None:
        if op.kind not in _CHEAPER or op.output.dtype != np.float32:
            return None
        result = _CHEAPER[op.kind](g, op, *inputs)
        return None if result is None else [result]

    return rewrite(g, outputs, replace=cheapen)


def _ramp(g: Builder, op: Op, condition: Value) -> Value | None:
    """Compute ``x > 0`` in one node: a ramp so steep that no normal float32 lies on it."""
    test = condition.made_by("Greater")
    if test and test.inputs[1].scalar == 0 and test.input.dtype == np.float32:
        return g.HardSigmoid(test.input, alpha=3e38, beta=0)
    return None


def _normal_distribution(g: Builder, op: Op, a: Value, b: Value) -> Value | None:
    """Compute ``erf/2 + 1/2`` in one node. It lies between 0 and 1, so nothing is clipped."""
    scale, erf = split_scale(a)
    if scale == b.scalar == 0.5 and erf.made_by("Erf"):
        return g.HardSigmoid(erf, alpha=0.5, beta=0.5)
    return None


def _transposed_once(g: Builder, op: Op, a: Value, b: Value, *c: Value) -> Value | None:
    """Transpose an operand of a large ``Aᵀ·B`` ahead of it, as a kernel's gradient needs.

    Gemm transposes A anew for every 128 columns of B. Where ``(Bᵀ·A)ᵀ`` moves less, it is taken.
    """
    if not op["transA"] or op["transB"] or not (a.is_sized and b.is_sized):
        return None
    (inner, rows), (_, columns) = map(typical, a.dims), map(typical, b.dims)
    if inner * rows * columns < _LEAST_TO_TRANSPOSE:
        return None
    swapped = not c and columns * (inner + rows) < inner * rows
    if (rows if swapped else columns) < _FEWEST_COLUMNS:
        return None
    if swapped:
        return _transposed(g, g.Gemm(_transposed(g, b), a, alpha=op["alpha"]))
    return g.Gemm(_transposed(g, a), b, *c, alpha=op["alpha"], beta=op["beta"])


def _scattered_by_column(g: Builder, op: Op, x: Value, at: Value, rows: Value) -> Value | None:
    """Add up rows in the transpose, as an embedding's gradient needs.

    ScatterElements works down each column, so its threads would fight over every cache line.
    """
    fill, spread = x.made_by("Expand"), at.made_by("Expand")
    if not (fill and spread and rows.is_sized and x.is_sized) or rows.rank != 2 or op["axis"] != 0:
        return None
    is_by_row = spread.input.shape == (rows.dims[0], 1) and fill.input.scalar is not None
    if not is_by_row or size_of(rows) < _LEAST_TO_SCATTER:
        return None
    count, width = g.dim(rows, 0), g.dim(rows, 1)
    turned = g.Expand(fill.input, g.sizes([g.dim(x, 1), g.dim(x, 0)]))
    places = g.Expand(g.reshape(spread.input, [count]), g.sizes([width, count]))
    attributes = {**op.attributes, "axis": 1}
    return _transposed(g, g.ScatterElements(turned, places, _transposed(g, rows), **attributes))


def _transposed(g: Builder, x: Value) -> Value:
    """A third axis keeps onnxruntime from folding the Transpose back into a Gemm."""
    rows, columns = g.dim(x, 0), g.dim(x, 1)
    turned = g.Transpose(g.reshape(x, [1, rows, columns]), perm=[0, 2, 1])
    return g.reshape(turned, [columns, rows])


_CHEAPER: dict[str, Callable[..., Value | None]] = {
    "Add": _normal_distribution,
    "Cast": _ramp,
    "Gemm": _transposed_once,
    "ScatterElements": _scattered_by_column,
}
