"""Find a model's quantized tensors, and their scales, from the nodes that read them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxtrain.graph import Array
from onnxtrain.graph.importer.domains.quantized.blockwise import (
    GATHER_BLOCKS,
    MATMUL_BNB4,
    MATMUL_NBITS,
)
from onnxtrain.graph.importer.domains.quantized.codes import NIBBLES
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.graph.schemas import make_kind
from onnxtrain.model.quantized.weight import QuantizedWeight, unpacked


class _Settings(NamedTuple):
    """Where a node has the settings of some codes. Their scale is the product of `scales`."""

    scales: tuple[int, ...]
    zero: int | None = None
    axis: int = -1


_MS = "com.microsoft::"
_CONV = {3: _Settings((4,), 5, 0), 8: _Settings((1, 4))}
_BOTH = {0: _Settings((1,), 2), 3: _Settings((4,), 5)}
#: For each operator, its inputs that may be stored codes.
_CODES: dict[str, dict[int, _Settings]] = {
    "ConvInteger": {1: _Settings((), 3, 0)},
    "DequantizeLinear": {0: _Settings((1,), 2, 1)},
    "MatMulInteger": {1: _Settings((), 3)},
    "QLinearConv": _CONV,
    "QLinearMatMul": {3: _Settings((4,), 5)},
    f"{_MS}DequantizeLinear": {0: _Settings((1,), 2, 1)},
    f"{_MS}DynamicQuantizeLSTM": {1: _Settings((8,), 9), 2: _Settings((10,), 11)},
    f"{_MS}DynamicQuantizeMatMul": {1: _Settings((2,), 3)},
    f"{_MS}MatMulIntegerToFloat": {1: _Settings((3,), 5)},
    f"{_MS}QAttention": {1: _Settings((4,), 7)},
    f"{_MS}QEmbedLayerNormalization": {i: _Settings((i + 6,), i + 11) for i in range(2, 7)},
    f"{_MS}QGemm": {3: _Settings((4,), 5), 6: _Settings((1, 4))},
    f"{_MS}QLinearAdd": _BOTH,
    f"{_MS}QLinearConv": _CONV,
    f"{_MS}QLinearMul": _BOTH,
    GATHER_BLOCKS: {0: _Settings((2,), 3)},
    MATMUL_BNB4: {1: _Settings((2,))},
    MATMUL_NBITS: {1: _Settings((2,), 3)},
}
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOVES = (*_RESHAPES, "Expand", "Gather", "Slice", "Transpose")
_TRAINABLE = (*NIBBLES, "int8", "uint8", "int16", "uint16", "int32")


class _Reader(NamedTuple):
    node: ir.Node
    position: int
    #: The operators that lie between the stored tensor and this node.
    through: tuple[str, ...]

    @property
    def kind(self) -> str:
        return make_kind(self.node.domain, self.node.op_type)

    @property
    def settings(self) -> _Settings | None:
        return _CODES.get(self.kind, {}).get(self.position)

    @property
    def bits(self) -> int:
        """The width of a packed code, or 0 for codes that are not packed."""
        packs = self.kind in (GATHER_BLOCKS, MATMUL_NBITS)
        return self.attribute("bits", 4) % 8 if packs else 0

    def attribute(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)

    def constant(self, index: int | None) -> Array | None:
        """The content of another input, or None if that is left out."""
        inputs = self.node.inputs
        if index is None or index >= len(inputs) or (value := inputs[index]) is None:
            return None
        if (content := _content(value)) is None:
            raise _UntrainableError("its scale or its zero point is computed at run time")
        return content


class _UntrainableError(Exception):
    """The message is the reason."""


def quantized_weights(model: ImportedModel) -> dict[str, QuantizedWeight]:
    """Find the stored tensors of codes that can train through a float copy, by name."""
    return {name: x for name, x in _search(model) if isinstance(x, QuantizedWeight)}


def untrainable_weights(model: ImportedModel) -> dict[str, str]:
    """Give the reason for each stored tensor of codes that `quantized_weights` leaves out."""
    return {name: x for name, x in _search(model) if isinstance(x, str)}


def _search(model: ImportedModel) -> Iterator[tuple[str, QuantizedWeight | str]]:
    for graph in model.model.graphs():
        for name, value in graph.initializers.items():
            if name in model.arrays or value.const_value is None or not value.const_value.size:
                continue
            readers = list(_readers(value))
            if any(reader.settings for reader in readers):
                try:
                    yield name, _weight(np.asarray(value.const_value.numpy()), readers)
                except _UntrainableError as error:
                    yield name, str(error)


def _readers(value: ir.Value, through: tuple[str, ...] = ()) -> Iterator[_Reader]:
    for node, index in value.uses():
        if node.op_type in _MOVES and not index:
            yield from _readers(node.outputs[0], (*through, node.op_type))
        elif node.op_type not in ("Shape", "Size"):
            yield _Reader(node, index, through)


def _content(value: ir.Value) -> Array | None:
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else np.asarray(tensor.numpy())


def _weight(stored: Array, readers: list[_Reader]) -> QuantizedWeight:
    """The first reader gives the scales. To any other, only the codes matter."""
    first = min(readers, key=lambda reader: len(reader.through))
    if other := next((reader for reader in readers if not reader.settings), None):
        raise _UntrainableError(f"{other.kind} reads its codes as something other than weights")
    if first.kind == MATMUL_BNB4:
        raise _UntrainableError("the codes of MatMulBnb4 are not evenly spaced")
    if stored.dtype.name not in _TRAINABLE or (first.bits and stored.dtype != np.uint8):
        raise _UntrainableError(f"it is stored as {stored.dtype}")
    if any(x.bits != first.bits or (x.bits and {*x.through} - {*_RESHAPES}) for x in readers):
        raise _UntrainableError("its bytes are rearranged, or read in several ways")
    if first.kind in (GATHER_BLOCKS, MATMUL_NBITS):
        return _in_blocks(stored, first)
    weight = _by_channel(stored, first)
    if stored.dtype == np.int32 and (weight.encode(weight.floats()) != stored).any():
        raise _UntrainableError("its codes have more digits than float32 holds")
    return weight


def _in_blocks(stored: Array, reader: _Reader) -> QuantizedWeight:
    size, bits = reader.attribute("block_size", 128), reader.attribute("bits", 4)
    scale, zero = reader.constant(2), reader.constant(3)
    assert scale is not None
    is_last = reader.kind == MATMUL_NBITS or reader.attribute("quantize_axis", 1) in (1, -1)
    if not is_last or scale.ndim > 2 or scale.size * size * bits != stored.size * 8:
        raise _UntrainableError("its blocks do not fill its rows")
    rows = reader.attribute("N", len(scale))
    if zero is None:
        zero = np.broadcast_to(np.uint8(2 ** (bits - 1)), scale.shape)
    elif zero.dtype == np.uint8:
        zero = unpacked(zero.reshape(rows, -1), reader.bits)[:, : scale.size // rows]
    shape = (rows, scale.size // rows * size)
    return QuantizedWeight(stored, shape, scale.ravel(), zero.ravel(), size, reader.bits)


def _by_channel(stored: Array, reader: _Reader) -> QuantizedWeight:
    settings = _CODES[reader.kind][reader.position]
    factors = [reader.constant(index) for index in settings.scales] or [_later_scale(reader.node)]
    scale = np.asarray(math.prod(x.astype(np.float32) for x in factors if x is not None))
    zero = np.zeros(()) if (given := reader.constant(settings.zero)) is None else given
    scale, zero = (x.ravel() for x in np.broadcast_arrays(scale.squeeze(), zero.squeeze()))
    if scale.size == 1:
        return QuantizedWeight(stored, stored.shape, scale, zero, stored.size)
    axis = (reader.attribute("axis", settings.axis) - reader.attribute("transB", 0)) % stored.ndim
    size, run = reader.attribute("block_size", 0), math.prod(stored.shape[axis + 1 :])
    if {*reader.through} - {"Identity"} or not (size or scale.size == stored.shape[axis]):
        raise _UntrainableError("its scales are not those of one of its axes")
    if size:  # Each code gets the settings of its block.
        blocks, ahead = np.arange(stored.shape[axis]) // size, math.prod(stored.shape[:axis])
        scale, zero = (x.reshape(ahead, -1, run)[:, blocks].ravel() for x in (scale, zero))
    return QuantizedWeight(stored, stored.shape, scale, zero, 1 if size else run)


def _later_scale(node: ir.Node) -> Array:
    """Find the weights' scale in ``Cast(product) * (input_scale * scale)``."""
    for cast in (x for x in node.outputs[0].consumers() if x.op_type == "Cast"):
        for scaling in (x for x in cast.outputs[0].consumers() if x.op_type == "Mul"):
            inner = (x.producer() for x in scaling.inputs if x is not None)
            products = (scaling, *(x for x in inner if x is not None and x.op_type == "Mul"))
            for factor in (x for product in products for x in product.inputs if x is not None):
                if (content := _content(factor)) is not None:
                    return content
    raise _UntrainableError("no stored scale follows its product")
