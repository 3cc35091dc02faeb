"""Go between floats and codes: the integers that stand for ``(code − zero)·scale``."""

import re

import numpy as np

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.importer.domains.unhandled import UnhandledError, unhandled
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import ABSENT, DType, Value, is_float, look_past

#: The types of 4 bits, for which older builds of onnxruntime have no Cast.
NIBBLES = ("int4", "uint4")


def code_range(dtype: DType) -> tuple[int, int]:
    """The lowest and the highest code. NumPy does not know those of fewer than 8 bits."""
    if (name := re.fullmatch(r"(u?)int(\d+)", dtype.name)) is None:
        raise UnhandledError(f"it rounds to {dtype}, and gradients pass only through integers")
    count = 2 ** int(name[2])
    return (0, count - 1) if name[1] else (-count // 2, count // 2 - 1)


def as_floats(g: Builder, codes: Value, dtype: DType | type = np.float32) -> Value:
    if codes.dtype.name in NIBBLES:
        codes = g.DequantizeLinear(codes, 1.0)
    return g.cast(codes, dtype)


def spread(g: Builder, setting: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Lay out a scale or a zero point so that it broadcasts against `x`."""
    if setting.shape in ((), (1,)):
        return g.reshape(setting, [])
    if block_size:
        blocks = g.Range(0, g.Gather(g.Shape(x), axis), 1) / block_size
        return g.Gather(setting, blocks, axis=axis)
    trailing = range(1, x.rank - axis % x.rank) if setting.rank == 1 else ()
    return g.Unsqueeze(setting, list(trailing)) if trailing else setting


def centered(
    g: Builder, codes: Value, zero: Value = ABSENT, axis: int = 1, block_size: int = 0
) -> Value:
    """``codes − zero``."""
    x = as_floats(g, codes)
    return x if zero is ABSENT else x - spread(g, as_floats(g, zero), x, axis, block_size)


def scaled(
    g: Builder, codes: Value, scale: Value, zero: Value = ABSENT, axis: int = 1, block_size: int = 0
) -> Value:
    """``(codes − zero)·scale``."""
    x = g.cast(centered(g, codes, zero, axis, block_size), scale.dtype)
    return x * spread(g, scale, x, axis, block_size)


def dequantize(
    g: Builder, codes: Value, scale: Value, zero: Value = ABSENT, axis: int = 1
) -> Value:
    """`scaled`, in one pass where DequantizeLinear can do it."""
    alike = zero is ABSENT or (zero.dtype, zero.shape) == (codes.dtype, scale.shape)
    if codes.dtype in (np.int8, np.uint8) and alike and scale.rank < 2:
        return g.DequantizeLinear(codes, scale, zero, axis=axis)
    return scaled(g, codes, scale, zero, axis)


def unrounded(
    g: Builder, x: Value, scale: Value, zero: Value = ABSENT, axis: int = 1, block_size: int = 0
) -> Value:
    """``x / scale + zero``, which QuantizeLinear rounds and clips."""
    steps = as_floats(g, x) / spread(g, as_floats(g, scale), x, axis, block_size)
    return steps if zero is ABSENT else steps + spread(g, as_floats(g, zero), x, axis, block_size)


def pack(g: Builder, codes: Value, bits: int) -> Value:
    """Join the int32 codes on the last axis into a byte, with the first in its lowest bits."""
    return g.cast(g.sum(codes * _place_values(g, bits), [-1]), np.uint8)


def before_packing(packed: Value) -> Value | None:
    """The codes that `pack` made these bytes of, if it did."""
    total = look_past(packed, *RESHAPES).made_by("ReduceSum") if packed.dtype == np.uint8 else None
    if total is None or (product := total.input.made_by("Mul")) is None:
        return None
    ours = any(product.inputs[1] is _place_values(packed.builder, bits) for bits in (2, 4))
    return product.input if ours else None


def unpack(g: Builder, packed: Value, bits: int) -> Value:
    """Split each byte on the last axis into its codes."""
    if bits == 8:
        return packed
    if bits not in (2, 4):
        raise unhandled(f"attribute bits={bits}")
    if is_float(packed.dtype):
        raise UnhandledError("it has no gradient with respect to packed codes")
    if (codes := before_packing(packed)) is None:
        shifted = g.BitShift(g.Unsqueeze(packed, [-1]), list(range(0, 8, bits)), direction="RIGHT")
        codes = g.BitwiseAnd(shifted, 2**bits - 1)
    return g.reshape(codes, [*(g.dim(packed, axis) for axis in range(packed.rank - 1)), -1])


def _place_values(g: Builder, bits: int) -> Value:
    return g.constant(2 ** np.arange(0, 8, bits), np.int32)
