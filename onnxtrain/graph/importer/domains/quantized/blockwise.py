"""The formulas of operators whose weights are packed into bytes, with a scale for each block."""

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains.quantized.codes import (
    as_floats,
    scaled,
    unpack,
)
from onnxtrain.graph.importer.domains.unhandled import refuse_given, unhandled
from onnxtrain.graph.values import ABSENT, Value, is_float

MATMUL_NBITS = "com.microsoft::MatMulNBits"
MATMUL_BNB4 = "com.microsoft::MatMulBnb4"
GATHER_BLOCKS = "com.microsoft::GatherBlockQuantized"

# What the 16 codes of bitsandbytes stand for, as shares of a block's largest size.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
])  # fmt: skip


def block_settings(
    g: Builder, scales: Value, zeros: Value, n_rows: int, bits: int
) -> tuple[Value, Value]:
    """MatMulNBits's scales and zero points, each as a matrix with a column for each block."""
    scales = g.reshape(scales, [n_rows, -1])
    zeros = zeros if zeros is ABSENT else g.reshape(zeros, [n_rows, -1])
    return scales, _zero_points(g, zeros, scales, bits)


def _zero_points(g: Builder, zeros: Value, scales: Value, bits: int) -> Value:
    """Those of packed codes lie in the middle by default. If they are bytes, they are packed."""
    if zeros is ABSENT:
        return g.Expand(g.constant(2 ** (bits - 1), np.uint8), g.Shape(scales))
    if is_float(zeros.dtype):
        return zeros
    return _first(g, unpack(g, zeros, bits), g.dim(scales, -1))


def _first(g: Builder, x: Value, count: int | Value) -> Value:
    """Drop the padding from the last axis."""
    return x if g.dim(x, -1) == count else g.Slice(x, [0], g.sizes([count]), [-1])


def _matmul_nbits(
    g: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value = ABSENT,
    g_idx: Value = ABSENT,
    bias: Value = ABSENT,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It only rounds `a`.
    weight_prepacked: int = 0,
) -> Value:
    refuse_given(g_idx=g_idx, weight_prepacked=weight_prepacked)
    codes = g.reshape(unpack(g, b, bits), [N, -1, block_size])
    scales, zeros = (g.Unsqueeze(x, [2]) for x in block_settings(g, scales, zeros, N, bits))
    weights = _first(g, g.reshape(scaled(g, codes, scales, zeros), [N, -1]), K)
    product = a @ g.Transpose(weights, perm=[1, 0])
    return product if bias is ABSENT else product + bias


def _matmul_bnb4(
    g: Builder,
    a: Value,
    b: Value,
    absmax: Value,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # It changes nothing that is computed.
) -> Value:
    if quant_type not in (0, 1):
        raise unhandled(f"attribute quant_type={quant_type}")
    # A byte has its first code in the high bits.
    pairs = (_NF4 if quant_type else _FP4)[np.stack(np.divmod(np.arange(256), 16), axis=1)]
    indices = g.cast(g.reshape(b, [-1]), np.int32)
    if missing := -((N * K + 1) // 2) % (block_size // 2):
        indices = g.Pad(indices, [0, missing])
    shares = g.reshape(g.Gather(g.constant(pairs, absmax.dtype), indices), [-1, block_size])
    flat = g.reshape(shares * g.reshape(absmax, [-1, 1]), [-1])
    weights = g.reshape(_first(g, flat, N * K), [N, K])
    return a @ (g.Transpose(weights, perm=[1, 0]) if transB else weights)


def _gather_blocks(
    g: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value = ABSENT,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if not block_size:
        raise unhandled("attribute block_size=0")
    if table.dtype == np.uint8 or is_float(table.dtype):
        table, zeros = unpack(g, table, bits), _zero_points(g, zeros, scales, bits)
    along, axis = gather_axis % table.rank, quantize_axis % table.rank
    if along == axis:
        return g.Gather(scaled(g, table, scales, zeros, axis, block_size), indices, axis=along)

    def picked(x: Value) -> Value:
        if x is ABSENT:
            return x
        return g.Gather(x if x.dtype.kind in "fiu" else as_floats(g, x), indices, axis=along)

    axis += (axis > along) * (indices.rank - 1)
    return scaled(g, picked(table), picked(scales), picked(zeros), axis, block_size)


FORMULAS: dict[str, Lowering] = {
    GATHER_BLOCKS: _gather_blocks,
    MATMUL_BNB4: _matmul_bnb4,
    MATMUL_NBITS: _matmul_nbits,
}
