"""Write low-rank updates into a copy of a model, which at first computes the same."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from onnxtrain.graph.io.editor import Editor
from onnxtrain.graph.io.protos import all_graphs, copy_model, subgraphs
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.model.lora import LoRA
from onnxtrain.model.onnx.edits.lora.products import Product
from onnxtrain.model.onnx.edits.lora.record import Adaptation, AdaptedLayer
from onnxtrain.model.onnx.edits.lora.targets import Target
from onnxtrain.model.onnx.prepared import PreparedModel


def attach(
    model: PreparedModel,
    targets: Sequence[Target],
    lora: LoRA,
    head: Sequence[str],
    rng: np.random.Generator,
) -> onnx.ModelProto:
    """Give each target the factors ``<kernel>.lora_A`` and ``<kernel>.lora_B``."""
    proto = copy_model(model.skeleton.proto)
    graphs = all_graphs(proto.graph)
    # The nodes of an earlier adapter are not all named for their outputs.
    edit = Editor(proto, reserved=[node.name for graph in graphs for node in graph.node])
    writers = [_Writer(edit, target, lora, model, rng) for target in targets]
    branches = [(product, writer) for writer in writers for product in writer.target.products]
    # From the end, so that the places of the others stay as they were found.
    for product, writer in sorted(branches, key=lambda pair: pair[0].place, reverse=True):
        edit.graph, edit.position = graphs[product.place[0]], product.place[1] + 1
        writer.add_branch(product)
    for writer in (writer for writer in writers if not writer.target.products):
        writer.add_to_kernel(to_element_type(model.arrays[writer.target.kernel].dtype))
    Adaptation([writer.layer for writer in writers], list(head)).write(proto)
    return proto


class _Writer:
    """Adds the update of one layer, and keeps its record."""

    def __init__(
        self,
        edit: Editor,
        target: Target,
        lora: LoRA,
        model: PreparedModel,
        rng: np.random.Generator,
    ) -> None:
        self.edit, self.target, (n_in, n_out) = edit, target, target.shape
        self.dtype = np.promote_types(model.arrays.get(target.kernel, np.float32(0)).dtype, "f4")
        edit.prefix, rank = target.kernel, int(lora.rank)
        drawn = rng.uniform(-1, 1, (n_in, rank)) / math.sqrt(n_in)
        down = edit.constant(drawn.astype(self.dtype), "lora_A")
        up = edit.constant(np.zeros((rank, n_out), self.dtype), "lora_B")
        scale, turned = float(lora.alpha / rank), target.transposed
        self.layer = AdaptedLayer(
            target.kernel, down, up, scale, turned, target.is_float, [down, up], {}
        )

    def add_branch(self, product: Product) -> None:
        """Add ``x·A·B`` to the result of the node just ahead of the editor's position."""
        edit, quantization = self.edit, product.y_quantization
        result = (node := edit.graph.node[edit.position - 1]).output[0]
        node.output[0] = y = edit.unique(f"{self.target.kernel}/lora/base")
        self.layer.renamed[y] = result
        x = self._op("DequantizeLinear", *product.x) if product.x[1:] else product.x[0]
        x = self._cast(x, product.element_type, to_element_type(self.dtype))
        update = self._through_up(self._op("MatMul", x, self.layer.down), product.alpha)
        update = self._cast(update, to_element_type(self.dtype), product.element_type)
        y = self._op("DequantizeLinear", y, *quantization) if quantization else y
        y = self._op("Add", y, update)
        if quantization:
            self._op("QuantizeLinear", y, *quantization)
        edit.graph.node[edit.position - 1].output[0] = result

    def add_to_kernel(self, element_type: int) -> None:
        """Have the kernel's readers take ``W + A·B``, as a fused node needs."""
        edit, kernel = self.edit, self.target.kernel
        edit.graph = edit.model.graph
        readers = [
            (index, each)
            for index, node in enumerate(edit.graph.node)
            for each in (node, *(n for g in subgraphs(node) for b in all_graphs(g) for n in b.node))
            if kernel in each.input
        ]
        edit.position = readers[0][0]
        update = self._through_up(self.layer.down, 1)
        update = self._op("Transpose", update, perm=[1, 0]) if self.target.transposed else update
        update = self._cast(update, to_element_type(self.dtype), element_type)
        self.layer.renamed[adapted := self._op("Add", kernel, update)] = kernel
        for _, node in readers:
            node.input[:] = [adapted if name == kernel else name for name in node.input]

    def _through_up(self, low: str, alpha: float) -> str:
        """Scale ahead of ``B``, where there is least to scale."""
        self.edit.prefix = self.target.kernel
        scale = self.edit.constant(np.array(self.layer.scale * alpha, self.dtype), "lora_scale")
        self.layer.added.append(scale)
        return self._op("MatMul", self._op("Mul", low, scale), self.layer.up)

    def _cast(self, x: str, before: int, after: int) -> str:
        return x if before == after else self._op("Cast", x, to=after)

    def _op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        self.edit.prefix = f"{self.target.kernel}/lora"
        self.layer.added.append(name := self.edit.op(op_type, *inputs, **attributes))
        return name
