"""What ONNX says about each operator, and how its protobuf messages map to ours."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrain.graph.values import UNKNOWN, DType, Op, Shape, Value, new_symbol

#: Graphs are built at this opset or later. onnxruntime-training loads nothing newer.
BASE_OPSET = 21

#: Operators that work element by element, with NumPy's broadcasting.
ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Equal", "Erf", "Exp", "Floor",
    "Greater", "GreaterOrEqual", "HardSigmoid", "Identity", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Sigmoid",
    "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor",
})  # fmt: skip

#: Operators that change only the shape or the type of a tensor.
RESHAPES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")

#: Operators that give another result on each run, and so are never merged.
RANDOM = frozenset({
    "Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
})  # fmt: skip


def is_random(op: Op) -> bool:
    """Whether `op` gives another result on each run. Dropout does so only in training mode."""
    if op.kind == "Dropout":
        training = op.optional(2)
        return training is not None and (training.constant is None or bool(training.constant))
    return op.kind in RANDOM


class Schema:
    """An operator's signature at one opset."""

    def __init__(self, definition: onnx.defs.OpSchema) -> None:
        self.definition = definition
        declared: Mapping[str, Any] = definition.attributes
        self.attribute_types = {name: int(a.type) for name, a in declared.items()}
        self.defaults = {
            name: _plain(helper.get_attribute_value(attribute.default_value))
            for name, attribute in declared.items()
            if attribute.default_value.name
        }
        self.required = frozenset(name for name, a in declared.items() if a.required)
        self._inputs = [(formal.type_str, frozenset(formal.types)) for formal in definition.inputs]

    def type_variable(self, index: int) -> str:
        """Inputs with the same variable must have the same dtype."""
        return self._inputs[min(index, len(self._inputs) - 1)][0]

    def is_optional(self, index: int) -> bool:
        formal = self.definition.inputs[min(index, len(self._inputs) - 1)]
        return formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional

    def accepts(self, index: int, dtype: DType) -> bool:
        return type_name(dtype) in self._inputs[min(index, len(self._inputs) - 1)][1]


@functools.cache
def find_schema(kind: str, version: int) -> Schema | None:
    domain, op_type = split_kind(kind)
    try:
        return Schema(onnx.defs.get_schema(op_type, version, domain))
    except onnx.defs.SchemaError:
        return None


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute}


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return [_plain(item) for item in attribute]
    return attribute.decode() if isinstance(attribute, bytes) else attribute


def make_kind(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"


@functools.cache
def split_kind(kind: str) -> tuple[str, str]:
    domain, _, op_type = kind.rpartition("::")
    return domain, op_type


def to_dtype(element_type: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type)) if element_type else UNKNOWN


@functools.cache
def to_element_type(dtype: DType) -> int:
    return 0 if dtype == UNKNOWN else int(helper.np_dtype_to_tensor_dtype(dtype))


@functools.cache
def type_name(dtype: DType) -> str:
    """ONNX's spelling, such as ``tensor(float)``."""
    return f"tensor({onnx.TensorProto.DataType.Name(to_element_type(dtype)).lower()})"


def type_proto(value: Value) -> onnx.TypeProto:
    if value.container is not None:
        return value.container
    return helper.make_tensor_type_proto(to_element_type(value.dtype), value.shape)


def read_type(proto: onnx.TypeProto) -> tuple[DType, Shape | None]:
    """The dtype and shape of a tensor type. Sizes given as -1, "?" or nothing are unknown."""
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return to_dtype(tensor.elem_type), None
    return to_dtype(tensor.elem_type), tuple(_read_dim(dim) for dim in tensor.shape.dim)


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param if dim.dim_param not in ("", "?", "None", "-1") else new_symbol()


def node_proto(
    kind: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Mapping[str, Any],
    schema: Schema | None,
) -> onnx.NodeProto:
    domain, op_type = split_kind(kind)
    node = onnx.NodeProto(op_type=op_type, domain=domain, input=inputs, output=outputs)
    for name, value in attributes.items():
        declared: Any = schema.attribute_types.get(name) if schema else None
        if isinstance(value, np.ndarray) and declared in (None, onnx.AttributeProto.TENSOR):
            value = numpy_helper.from_array(value)
        elif declared == onnx.AttributeProto.FLOAT:
            value = float(value)
        elif declared == onnx.AttributeProto.INT:
            value = int(value)
        node.attribute.append(helper.make_attribute(name, value, attr_type=declared))
    return node
