"""Keep a model's large weights beside it, so that it is cheap to copy, to edit and to run.

Protobuf copies a tensor's bytes whenever they are read, so a model and its arrays would otherwise
hold each weight twice. Nor can it write more than 2 GB.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrain.graph import limits
from onnxtrain.graph.io.external import MappedFile
from onnxtrain.graph.io.protos import copy_model, opsets_of, roots
from onnxtrain.graph.io.serialization import Serialized, raw_bytes
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.values import Array, Arrays, DType

_LEAST_SIZE = 2**14
_WEIGHT_TYPES = (np.float16, np.float32, np.float64, np.int8, np.uint8)


def is_large(dtype: DType, shape: Iterable[int]) -> bool:
    """Tell whether a stored tensor is a weight that is worth keeping out of a model's bytes."""
    return dtype in _WEIGHT_TYPES and math.prod(shape) >= _LEAST_SIZE


def large_initializers(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    if model.producer_name == "skl2onnx":
        return []  # Lowering its linear models reads their initializers.
    return [t for t in model.graph.initializer if is_large(to_dtype(t.data_type), t.dims)]


@dataclass(frozen=True)
class Skeleton:
    """A model in which some initializers are hollow: they have all but their ``raw_data``."""

    proto: onnx.ModelProto
    #: The content of the hollow initializers, by name.
    weights: Arrays = field(default_factory=dict)
    #: The files that some of those are views of.
    files: tuple[MappedFile, ...] = ()

    @classmethod
    def take_from(cls, model: onnx.ModelProto) -> Self:
        """Take the large initializers out of a model, which is of no use afterwards."""
        weights = {}
        for tensor in large_initializers(model):
            if tensor.HasField("raw_data") and not tensor.external_data:
                weights[tensor.name] = numpy_helper.to_array(tensor)
                tensor.ClearField("raw_data")
        # A message frees no memory while it lives.
        return cls(copy_model(model) if weights else model, weights)

    def edited(self, proto: onnx.ModelProto, weights: Arrays | None = None) -> Self:
        """Give an edited copy of `proto` the weights that it still lacks, or else new `weights`."""
        merged = replace(self, proto=proto, weights={**self.weights, **(weights or {})})
        return replace(merged, weights={tensor.name: array for tensor, array in merged.hollow()})

    def hollow(self) -> Iterator[tuple[onnx.TensorProto, Array]]:
        self.check_files()
        for tensor in self.proto.graph.initializer:
            if tensor.name in self.weights and not tensor.HasField("raw_data"):
                yield tensor, self.weights[tensor.name]

    def check_files(self) -> None:
        for file in self.files:
            file.check()

    @property
    def fits_protobuf(self) -> bool:
        """Whether the whole model can be one message. A tensor's header takes a few bytes more."""
        size = self.proto.ByteSize() + sum(array.nbytes + 16 for array in self.weights.values())
        return size <= limits.MAX_MODEL_BYTES

    def whole(self) -> onnx.ModelProto:
        """Return the model with its weights. It is `proto` itself if none is hollow."""
        if not self.weights:
            return self.proto
        if not self.fits_protobuf:
            raise ValueError(
                "The model is larger than the 2 GB that an onnx.ModelProto can hold. Use "
                "save_trained_onnx, which writes its weights as external data."
            )
        for tensor, array in (filled := replace(self, proto=copy_model(self.proto))).hollow():
            tensor.raw_data = bytes(raw_bytes(array))
        return filled.proto

    def taking_weights(self) -> onnx.ModelProto:
        """Return a copy that can be run, because it has the weights as further inputs."""
        graph = (copy := replace(self, proto=copy_model(self.proto))).proto.graph
        listed = {info.name for info in graph.input}
        for tensor, _ in list(copy.hollow()):
            if tensor.name not in listed:
                info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(info)
            graph.initializer.remove(tensor)
        return copy.proto

    def serialized(self) -> Serialized:
        """Give the bytes of the whole model, without copying a weight."""
        self.check_files()
        return Serialized.of(self.proto, self.weights)

    def digest(self) -> str:
        """Digest all that decides what the model computes. Its metadata does not count."""
        digest = hashlib.sha256(str(sorted(opsets_of(self.proto).items())).encode())
        for root in roots(self.proto):
            for piece in Serialized.of(root, self.weights):
                digest.update(piece)
        return digest.hexdigest()
