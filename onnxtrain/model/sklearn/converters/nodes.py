"""Add nodes to the model that skl2onnx is building."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxtrain.graph import Array, DType
from onnxtrain.graph.schemas import read_type, split_kind, to_element_type


def dtype_of(variable: Any) -> DType:
    return read_type(variable.type.to_onnx_type())[0]


@dataclass(frozen=True)
class Nodes:
    """Writes at the opset of the conversion, which is the file's own ahead of an ONNX model."""

    scope: Any
    container: Any

    def op(
        self, kind: str, *inputs: str | Array, since: int | None = None, **attributes: Any
    ) -> str:
        """Add an operator and name its output. `since` is the oldest opset with this signature."""
        domain, op_type = split_kind(kind)
        output = self.scope.get_unique_variable_name(op_type)
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.container.add_node(op_type, names, output, domain, since, **attributes)
        return str(output)

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=to_element_type(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, np.array(shape, np.int64))

    def concat(self, parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=1)

    def finish(self, operator: Any, x: str, width: int) -> None:
        """Make `x` the operator's output, which has `width` columns for any number of rows."""
        (output,) = operator.outputs
        output.type.shape = [None, width]
        self.container.add_node("Identity", x, output.full_name)

    def _constant(self, array: Array) -> str:
        name = self.scope.get_unique_variable_name("constant")
        element = to_element_type(array.dtype)
        self.container.add_initializer(name, element, array.shape, array.ravel().tolist())
        return str(name)
