"""A stored tensor of codes, and the float copy through which it trains."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxtrain.graph import Array, Builder, Value
from onnxtrain.graph.importer.domains.quantized.codes import NIBBLES, code_range, pack


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Codes that stand for ``(code − zero)·scale``. The scales and zero points never change."""

    stored: Array
    #: The shape of the float copy.
    shape: tuple[int, ...]
    #: Vectors of one length, whose entries take turns at the codes, each for a `run` of them.
    scale: Array
    zero: Array
    run: int
    #: The width of a code if several share a byte, or else 0.
    bits: int = 0

    def floats(self) -> Array:
        """Dequantize to float32."""
        codes = unpacked(self.stored, self.bits).reshape(self._layout)
        return np.reshape((codes.astype(np.float32) - self._zero) * self._step, self.shape)

    def encode(self, floats: Array) -> Array:
        """Round and clip `floats` to a tensor that can take the place of the stored one."""
        exact = np.asarray(floats, np.float32).reshape(self._layout) / self._step + self._zero
        codes = np.clip(np.round(exact), *self._range).astype(self.stored.dtype)
        if self.bits:
            fields = codes.reshape(-1, 8 // self.bits) << _shifts(self.bits)
            codes = np.bitwise_or.reduce(fields, axis=1)
        return np.reshape(codes, self.stored.shape)

    def codes(self, g: Builder, w: Value) -> Value:
        """`encode` as a graph. Its gradient is that of ``w / scale``, also where it clips."""
        exact = g.reshape(g.cast(w, np.float32), self._layout) / self._step + self._zero
        rounded = g.Round(exact)
        # A cast to integers is flat. This is always 0, and it carries the gradient.
        carrier = g.QuantizeLinear(exact - rounded, 1.0, np.int8(0))
        codes = g.cast(g.Clip(rounded, *self._range), np.int32) + g.cast(carrier, np.int32)
        if self.bits:
            return pack(g, g.reshape(codes, [*self.stored.shape, 8 // self.bits]), self.bits)
        codes = g.reshape(codes, self.stored.shape)
        if self.stored.dtype.name in NIBBLES:
            return g.QuantizeLinear(g.cast(codes, np.float32), 1.0, np.zeros((), self.stored.dtype))
        return g.cast(codes, self.stored.dtype)

    @property
    def _layout(self) -> tuple[int, ...]:
        return -1, self.scale.size, self.run

    @cached_property
    def _step(self) -> Array:
        """A block of zeros has the scale 0, and its codes must still come back from its floats."""
        return np.where(self.scale == 0, 1e-30, self.scale).astype(np.float32).reshape(-1, 1)

    @cached_property
    def _zero(self) -> Array:
        return self.zero.astype(np.float32).reshape(-1, 1)

    @cached_property
    def _range(self) -> tuple[int, int]:
        """Keep to 7 bits if the quantizer did, since some processors overflow on 8."""
        if self.bits:
            return 0, 2**self.bits - 1
        if self.stored.dtype == np.int32:
            return -(2**30), 2**30  # float32 cannot hold the highest int32.
        low, high = code_range(self.stored.dtype)
        ranges = [(-64, 64), (-127, 127)] if low else [(0, 127)]
        least, most = int(self.stored.min()), int(self.stored.max())
        is_kernel = self.stored.ndim > 1 and high - low == 255
        return next(
            ((a, b) for a, b in ranges if is_kernel and a <= least <= most <= b), (low, high)
        )


def unpacked(stored: Array, bits: int) -> Array:
    """Split each byte on the last axis into codes of `bits` bits, unless that is 0."""
    if not bits:
        return stored
    codes = (stored[..., None] >> _shifts(bits)) & np.uint8(2**bits - 1)
    return np.reshape(codes, (*stored.shape[:-1], -1))


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint8)
