"""Keep a model's large weights beside it, so that it is cheap to copy, to edit and to run.

Protobuf copies a tensor's bytes whenever they are read, so a model and its arrays would otherwise
hold each weight twice.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.values import Array, Arrays, DType

_LEAST_SIZE = 2**14


def is_large(dtype: DType, shape: Iterable[int]) -> bool:
    """Tell whether a stored tensor is a weight that is worth keeping out of a model's bytes."""
    return dtype in (np.float16, np.float32, np.float64) and math.prod(shape) >= _LEAST_SIZE


@dataclass(frozen=True)
class Skeleton:
    """A model in which some initializers are hollow: they have all but their ``raw_data``."""

    proto: onnx.ModelProto
    #: The content of the hollow initializers, by name.
    weights: Arrays = field(default_factory=dict)

    @classmethod
    def take_from(cls, model: onnx.ModelProto) -> Self:
        """Take the large float initializers out of a model, which is of no use afterwards."""
        if model.producer_name == "skl2onnx":
            return cls(model)  # Lowering its linear models reads their initializers.
        weights = {}
        for tensor in model.graph.initializer:
            is_plain = tensor.HasField("raw_data") and not tensor.external_data
            if is_plain and is_large(to_dtype(tensor.data_type), tensor.dims):
                weights[tensor.name] = numpy_helper.to_array(tensor)
                tensor.ClearField("raw_data")
        # A message frees no memory while it lives.
        return cls(copy_model(model) if weights else model, weights)

    def edited(self, proto: onnx.ModelProto) -> Self:
        """Give an edited copy of `proto` those weights that it has neither dropped nor replaced."""
        return type(self)(proto, {tensor.name: array for tensor, array in self._hollow(proto)})

    def whole(self) -> onnx.ModelProto:
        """Return the model with its weights. It must not be modified."""
        return self.fill(copy_model(self.proto)) if self.weights else self.proto

    def fill(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """Put the weights back into a copy of `proto`, in place."""
        for tensor, array in self._hollow(proto):
            tensor.raw_data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        return proto

    def taking_weights(self) -> onnx.ModelProto:
        """Return a copy that can be run, because it has the weights as further inputs."""
        graph = (proto := copy_model(self.proto)).graph
        listed = {info.name for info in graph.input}
        for tensor, _ in list(self._hollow(proto)):
            if tensor.name not in listed:
                info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(info)
            graph.initializer.remove(tensor)
        return proto

    def _hollow(self, proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, Array]]:
        for tensor in proto.graph.initializer:
            if tensor.name in self.weights and not tensor.HasField("raw_data"):
                yield tensor, self.weights[tensor.name]
