"""Find the stored tensors that a model's `arrays` lack, so that their roles can be told too."""

from typing import Any

import onnx_ir as ir

from onnxtrain.graph import Array, Builder, Value
from onnxtrain.graph.importer.domains.quantized.codes import before_packing
from onnxtrain.graph.values import is_float
from onnxtrain.model.roles import Unnamed

QUANTIZED = "it is quantized, so it needs train_quantized=True or adapter=LoRA()"


class UnnamedTensors:
    """A hook for a trace in which `arrays` are inputs. It makes inputs of the others too."""

    def __init__(self, g: Builder, model: ir.Model) -> None:
        self._g = g
        self._functions = {
            graph: function.name
            for function in model.functions.values()
            for graph in (function.graph, *function.subgraphs())
        }
        self.found: list[Unnamed] = []

    def __call__(self, node: ir.Node, inputs: list[Value], attributes: dict[str, Any]) -> None:
        is_flat = node.op_type == "MatMulBnb4"  # Its kernel is stored as a vector.
        for index, (source, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if source is not None and _is_stored(source) and value.constant is not None:
                inputs[index] = self._stand_in(source, value, value.constant, is_flat)
            elif before_packing(value) is not None:
                # The node is not to become its formula, where its scales would pass for weights.
                inputs[index] = self._g.Max(value, value)

    def _stand_in(self, source: ir.Value, value: Value, array: Array, is_flat: bool) -> Value:
        name, graph = source.name or "", source.graph
        function = None if graph is None else self._functions.get(graph)
        if function and is_float(array.dtype) and array.dtype.itemsize > 1 and array.size > 1:
            name, reason = f"{function}/{name}", "it is inside a local function"
        elif array.dtype.itemsize == 1 and array.dtype != bool and (array.ndim > 1 or is_flat):
            reason = QUANTIZED
        else:
            return value
        self.found.append(Unnamed(name, self._g.like(value), array, reason))
        return self.found[-1].value


def _is_stored(source: ir.Value) -> bool:
    node = source.producer()
    return source.is_initializer() if node is None else node.op_type == "Constant"
