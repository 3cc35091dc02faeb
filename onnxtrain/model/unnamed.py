"""Find the stored tensors that a model's `arrays` lack, so that their roles can be told too."""

from typing import Any

import onnx_ir as ir

from onnxtrain.graph import Array, Builder, Value
from onnxtrain.graph.values import is_float, is_tiny_float
from onnxtrain.model.roles import Unnamed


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
        for index, (source, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if source is not None and _is_stored(source) and value.constant is not None:
                inputs[index] = self._stand_in(source, value, value.constant)

    def _stand_in(self, source: ir.Value, value: Value, array: Array) -> Value:
        name, graph = source.name or "", source.graph
        function = None if graph is None else self._functions.get(graph)
        if function and is_float(array.dtype) and array.dtype.itemsize > 1 and array.size > 1:
            name, reason = f"{function}/{name}", "it is inside a local function"
        elif array.dtype.itemsize == 1 and array.dtype != bool and array.ndim > 1:
            reason = f"it is quantized to {'floats' if is_tiny_float(array.dtype) else 'integers'}"
        else:
            return value
        self.found.append(Unnamed(name, self._g.like(value), array, reason))
        return self.found[-1].value


def _is_stored(source: ir.Value) -> bool:
    node = source.producer()
    return source.is_initializer() if node is None else node.op_type == "Constant"
