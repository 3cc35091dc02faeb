"""Quantized operators. Gradients pass straight through rounding, and stop where a range clips."""

from collections.abc import Sequence

import numpy as np

from onnxtrain.backward.quantization import stand_in
from onnxtrain.backward.registry import ZERO, Gradient, Gradients, NoGradientError, rule
from onnxtrain.backward.sweep import gradients
from onnxtrain.graph import ABSENT, Builder, Op, Value
from onnxtrain.graph.control import after
from onnxtrain.graph.importer.domains.quantized import FORMULAS, build_formula
from onnxtrain.graph.importer.domains.quantized.blockwise import MATMUL_NBITS, block_settings
from onnxtrain.graph.importer.domains.quantized.codes import (
    as_floats,
    code_range,
    dequantize,
    unrounded,
)
from onnxtrain.graph.importer.domains.unhandled import UnhandledError
from onnxtrain.graph.values import look_past

#: MatMulNBits's backward pass dequantizes about this many weights at a time, at most.
_MOST_WEIGHTS = 2**23


@rule("DynamicQuantizeLinear", all_outputs=True, quantized=True)
def _dynamic_quantize(g: Builder, op: Op, dys: Sequence[Value | None]) -> Gradients:
    """Nothing is clipped, and the scale cancels out once the codes are multiplied by it."""
    if dys[0] is None:
        raise NoGradientError("its scale has no gradient apart from its codes")
    return dys[0] / g.multi(op.kind, 3, op.input)[1]


@rule(*FORMULAS, all_outputs=True, selective=True, quantized=True)
def _by_formula(
    g: Builder, op: Op, dys: Sequence[Value | None], needed: set[Value]
) -> list[Gradient]:
    seeds = {index: dy for index, dy in enumerate(dys) if dy is not None}
    event = next(iter(seeds.values()))
    wrt = {x: g.distinct(stand_in(g, x)) for x in op.inputs if x in needed}
    inputs = [wrt[x] if x in wrt else _delayed(g, x, event) for x in op.inputs]
    try:
        outputs = list(build_formula(g, op.kind, inputs, op.attributes))
        if rounding := outputs[0].made_by("QuantizeLinear"):
            outputs[0], inside = _without_rounding(g, rounding, op.output)
            seeds[0] = seeds[0] * g.cast(inside, np.float32)
    except UnhandledError as error:
        raise NoGradientError(str(error)) from None
    found = gradients(g, [outputs[i] for i in seeds], [*seeds.values()], [*wrt.values()], {*inputs})
    # An input that is read twice gets its whole gradient the first time.
    totals = {x: dx for x, dx in zip(wrt, found, strict=True) if dx is not None}
    return [totals.pop(x, ZERO) for x in op.inputs]


def _delayed(g: Builder, x: Value, event: Value) -> Value:
    """Have codes wait for `event`, so that their floats live only for the product that follows."""
    return after(g, x, event) if x.dtype in (np.int8, np.uint8) and x.shape != () else x


def _without_rounding(g: Builder, rounding: Op, codes: Value) -> tuple[Value, Value]:
    """What a QuantizeLinear rounds to `codes`, and where that lies within their range."""
    low, high = code_range(codes.dtype)
    x, scale, zero = (*rounding.inputs, ABSENT)[:3]
    exact = unrounded(g, x, scale, zero, rounding["axis"], rounding["block_size"])
    if look_past(x, "Identity", "Transpose").made_by("Conv", "Gemm", "MatMul"):
        # An integer kernel gives no floats. Its end codes count as clipped, to spare a product.
        seen = as_floats(g, codes)
        return exact, g.And(seen > low, seen < high)
    return exact, g.And(exact >= low - 0.5, exact <= high + 0.5)


@rule(MATMUL_NBITS, all_outputs=True, selective=True, quantized=True)
def _matmul_nbits(g: Builder, op: Op, dys: list[Value], needed: set[Value]) -> Gradients:
    """The formula's gradients, with a quicker one for the input."""
    found = _by_formula(g, op, dys, needed)
    return [lambda: _times_weights(g, op, dys[0]), *found[1:]]


def _times_weights(g: Builder, op: Op, dy: Value) -> Value:
    """``dy·W``, for a few blocks of W's columns at a time.

    To interleave the codes of a byte is slow. So a block has the first code of every byte, then
    the second, and only the product's columns are put in order.
    """
    n, size, bits = op["N"], op["block_size"], op.get("bits", 4)
    n_blocks, step = -(-op["K"] // size), max(1, _MOST_WEIGHTS // (n * size))
    rows, parts = g.reshape(dy, [-1, n]), list[Value]()
    for start in range(0, n_blocks, step):
        packed, scales, zeros = (
            x if x is ABSENT else after(g, x, parts[-1] if parts else dy)
            for x in (*op.inputs, ABSENT)[1:4]
        )
        blocks = [g.reshape(packed, [n, n_blocks, -1]), *block_settings(g, scales, zeros, n, bits)]
        if step < n_blocks:
            blocks = [g.Slice(x, [start], [start + step], [1]) for x in blocks]
        packed, scales, zeros = blocks
        codes = g.Concat(*(_field(g, packed, at, bits) for at in range(0, 8, bits)), axis=2)
        flat = (g.reshape(x, [-1]) for x in (scales, zeros))
        weights = dequantize(g, g.reshape(codes, [-1, size]), next(flat), next(flat), axis=0)
        parts.append(rows @ g.reshape(weights, [n, -1]))
    # Transpose would call on the threads for each block, so a permutation matrix does it.
    order = np.eye(size)[np.arange(size).reshape(-1, 8 // bits).T.ravel()]
    blocks_of_dx = g.reshape(g.Concat(*parts, axis=1), [-1, size]) @ g.constant(order, dy.dtype)
    dx = g.reshape(blocks_of_dx, [-1, n_blocks * size])
    return g.reshape_like(g.Slice(dx, [0], [op["K"]], [1]) if op["K"] % size else dx, op.input)


def _field(g: Builder, packed: Value, at: int, bits: int) -> Value:
    """The codes that begin at one bit of each byte."""
    shifted = g.BitShift(packed, at, direction="RIGHT") if at else packed
    return g.BitwiseAnd(shifted, 2**bits - 1) if at + bits < 8 else shifted
