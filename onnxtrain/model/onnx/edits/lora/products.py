"""Find the nodes that multiply rows by a stored matrix, in each form that a file may have."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import onnx
from onnx import TensorProto

from onnxtrain.graph.io.protos import all_graphs
from onnxtrain.graph.schemas import attributes_of

_FLOAT_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul")
# The position of the matrix among the inputs of each operator.
_KERNEL_AT = dict.fromkeys(["QLinearMatMul", "QGemm"], 3) | dict.fromkeys(
    [*_FLOAT_PRODUCTS, "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "MatMulInteger",
     "MatMulIntegerToFloat"], 1,
)  # fmt: skip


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


class Products:
    """An index of a model's tensors, in all its graphs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graphs = all_graphs(model.graph)
        self.stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._nodes = {
            name: (node, (number, index))
            for number, graph in enumerate(graphs)
            for index, node in enumerate(graph.node)
            for name in node.output
        }
        # The branches of an If may use one name for different tensors.
        counts = Counter(name for graph in graphs for node in graph.node for name in node.output)
        self._ambiguous = {name for name, count in counts.items() if name and count > 1}
        for node in (node for graph in graphs for node in graph.node):
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.stored[node.output[0]] = node.attribute[0].t

    def of(self, kernel: str) -> list[Product] | None:
        """List the products with a stored tensor, or give None if anything else reads it too."""
        found, pending = [], [(kernel, False, self.stored[kernel].data_type)]
        for name, transposed, element_type in pending:
            for node in self.readers[name]:
                if self._ambiguous.intersection(node.output):
                    return None
                if node.op_type == "DequantizeLinear" and node.input[0] == name:
                    pending.append((node.output[0], transposed, self._type_of(node.input[1])))
                elif node.op_type == "Transpose" and attributes_of(node).get("perm") != [0, 1]:
                    pending.append((node.output[0], not transposed, element_type))
                elif product := self._product(node, name, kernel, transposed, element_type):
                    found.append(product)
                elif node.op_type != "Shape":
                    return None
        return found if len({(each.shape, each.transposed) for each in found}) == 1 else None

    def _type_of(self, scale: str) -> int:
        return self.stored[scale].data_type if scale in self.stored else TensorProto.FLOAT

    def _product(
        self, node: onnx.NodeProto, name: str, kernel: str, transposed: bool, element_type: int
    ) -> Product | None:
        kind, given, inputs = node.op_type, attributes_of(node), tuple(node.input)
        if [i for i, x in enumerate(inputs) if x == name] != [_KERNEL_AT.get(kind)]:
            return None
        if any(given.get(flag) for flag in ("transA", "transBatchA", "transBatchB")):
            return None
        transposed ^= bool(given.get("transB"))
        dims = tuple(self.stored[kernel].dims)[:: -1 if transposed else 1]
        if kind in ("MatMulNBits", "MatMulBnb4"):
            dims, element_type = (given["K"], given["N"]), self._type_of(inputs[2])
        elif kind not in _FLOAT_PRODUCTS:
            element_type = TensorProto.FLOAT
        if len(dims) != 2 or (kind == "MatMulBnb4" and not given.get("transB", 1)):
            return None
        place, alpha = self._nodes[node.output[0]][1], given.get("alpha", 1.0)
        product = Product(
            place, (dims[0], dims[1]), transposed, alpha, inputs[:1], (), element_type
        )
        if kind in ("QLinearMatMul", "QGemm"):
            output = inputs[6:8] if kind == "QLinearMatMul" else inputs[7:9]
            return replace(product, x=inputs[:3], y_quantization=tuple(filter(None, output)))
        if kind == "MatMulIntegerToFloat":
            x = self._unquantized(inputs[0]) or (inputs[0], inputs[2], *inputs[4:5])
            return replace(product, x=x)
        if kind == "MatMulInteger":
            return self._rescaled(product, node)
        return product

    def _unquantized(self, name: str) -> tuple[str, ...]:
        node = self._nodes[name][0] if name in self._nodes else None
        return (node.input[0],) if node and node.op_type == "DynamicQuantizeLinear" else ()

    def _rescaled(self, product: Product, node: onnx.NodeProto) -> Product | None:
        """Follow a product of integers through the Cast and the Mul that give it its units."""
        for kind in ("Cast", "Mul"):
            if [reader.op_type for reader in self.readers[node.output[0]]] != [kind]:
                return None
            (node,) = self.readers[node.output[0]]
        x = self._unquantized(product.x[0])
        return replace(product, x=x, place=self._nodes[node.output[0]][1]) if x else None
