"""Find the nodes that multiply rows by a stored matrix, in each form that a file may have."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx
from onnx import TensorProto

from onnxtrain.graph.importer.domains.quantized.layers import LAYERS
from onnxtrain.graph.io.protos import all_graphs
from onnxtrain.graph.schemas import attributes_of, split_kind

_FLOAT_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul")
# The position of the matrix among the inputs of each operator.
_KERNEL_AT = dict.fromkeys(_FLOAT_PRODUCTS, 1) | {
    split_kind(kind)[1]: x.kernel for kind, x in LAYERS.items() if x.twin in _FLOAT_PRODUCTS
}


@dataclass(frozen=True)
class Product:
    """A node whose result is ``alpha·x·W``, plus any bias."""

    #: The number of the node's graph in `all_graphs`, and its own in that graph.
    place: tuple[int, int]
    #: The numbers of inputs and of outputs of ``W``, and whether it is stored the other way round.
    shape: tuple[int, int]
    transposed: bool
    alpha: float
    #: The name of ``x``. If it is quantized, also those of its scale and zero point.
    x: tuple[str, ...]
    #: The scale and zero point of the result, if it is quantized.
    y_quantization: tuple[str, ...] = ()
    #: The type of the floats that ``x`` and the result are, or stand for.
    element_type: int = TensorProto.FLOAT


class _Placed(NamedTuple):
    node: onnx.NodeProto
    place: tuple[int, int]


class Products:
    """An index of a model's tensors, in all its graphs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.readers: dict[str, list[_Placed]] = defaultdict(list)
        self._writers: dict[str, list[_Placed]] = defaultdict(list)
        copies: dict[str, list[onnx.TensorProto]] = defaultdict(list)
        for number, graph in enumerate(all_graphs(model.graph)):
            for tensor in graph.initializer:
                copies[tensor.name].append(tensor)
            for index, node in enumerate(graph.node):
                for names, table in ((node.input, self.readers), (node.output, self._writers)):
                    for name in dict.fromkeys(names):
                        table[name].append(_Placed(node, (number, index)))
                if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                    copies[node.output[0]].append(node.attribute[0].t)
        #: The stored tensors, but for names that mean different ones in different graphs.
        self.stored = {n: x[0] for n, x in copies.items() if all(y == x[0] for y in x[1:])}

    def of(self, kernel: str) -> list[Product] | None:
        """List the products with a stored tensor, or give None if anything else reads it too."""
        tensor, found = self.stored[kernel], []
        pending = [(kernel, self.readers[kernel], False, tensor.data_type)]
        for name, readers, transposed, element_type in pending:
            for reader in readers:
                node, onward = reader.node, (reader.node.output[0], self._after(reader))
                if node.op_type == "DequantizeLinear" and node.input[0] == name:
                    pending.append((*onward, transposed, self._type_of(node.input[1])))
                elif node.op_type == "Transpose" and attributes_of(node).get("perm") != [0, 1]:
                    pending.append((*onward, not transposed, element_type))
                elif product := self._product(reader, name, tensor, transposed, element_type):
                    found.append(product)
                elif node.op_type != "Shape":
                    return None
        return found if len({(each.shape, each.transposed) for each in found}) == 1 else None

    def _near(self, table: Mapping[str, list[_Placed]], name: str, at: _Placed) -> list[_Placed]:
        """Look a name up. The branches of an If may use it for different tensors."""
        is_unique = len(self._writers[name]) < 2
        return [each for each in table[name] if is_unique or each.place[0] == at.place[0]]

    def _after(self, writer: _Placed) -> list[_Placed]:
        return self._near(self.readers, writer.node.output[0], writer)

    def _type_of(self, scale: str) -> int:
        return self.stored[scale].data_type if scale in self.stored else TensorProto.FLOAT

    def _product(
        self, reader: _Placed, name: str, kernel: TensorProto, transposed: bool, element_type: int
    ) -> Product | None:
        node, place = reader
        kind, given, inputs = node.op_type, attributes_of(node), tuple(node.input)
        if [i for i, x in enumerate(inputs) if x == name] != [_KERNEL_AT.get(kind)]:
            return None
        if any(given.get(flag) for flag in ("transA", "transBatchA", "transBatchB")):
            return None
        transposed ^= bool(given.get("transB"))
        dims = tuple(kernel.dims)[:: -1 if transposed else 1]
        if kind in ("MatMulNBits", "MatMulBnb4"):
            dims, element_type = (given["K"], given["N"]), self._type_of(inputs[2])
        elif kind not in _FLOAT_PRODUCTS:
            element_type = TensorProto.FLOAT
        if len(dims) != 2 or (kind == "MatMulBnb4" and not given.get("transB", 1)):
            return None
        shape, alpha = (dims[0], dims[1]), given.get("alpha", 1.0)
        product = Product(place, shape, transposed, alpha, inputs[:1], (), element_type)
        if kind in ("QLinearMatMul", "QGemm"):
            output = inputs[6:8] if kind == "QLinearMatMul" else inputs[7:9]
            return replace(product, x=inputs[:3], y_quantization=tuple(filter(None, output)))
        if kind == "MatMulIntegerToFloat":
            x = self._unquantized(reader) or (inputs[0], inputs[2], *inputs[4:5])
            return replace(product, x=x)
        return self._rescaled(product, reader) if kind == "MatMulInteger" else product

    def _unquantized(self, reader: _Placed) -> tuple[str, ...]:
        """Name the floats that a node's first input was quantized from at run time, if it was."""
        writers = (node for node, _ in self._near(self._writers, reader.node.input[0], reader))
        return tuple(node.input[0] for node in writers if node.op_type == "DynamicQuantizeLinear")

    def _rescaled(self, product: Product, last: _Placed) -> Product | None:
        """Follow a product of integers through the Cast and the Mul that give it its units."""
        x = self._unquantized(last)
        for kind in ("Cast", "Mul"):
            if [node.op_type for node, _ in self._after(last)] != [kind]:
                return None
            (last,) = self._after(last)
        return replace(product, x=x, place=last.place) if x else None
