"""Turn an ONNX model into a network, and write trained weights back into a copy of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx

from onnxtrain.data.inputs import Columns, Steps
from onnxtrain.data.tables import Rows
from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.model.network import FrozenPart, Network, TrainMode
from onnxtrain.model.onnx.batch_axis import Batching, find_batching
from onnxtrain.model.onnx.edits.pipeline import prepend
from onnxtrain.model.onnx.frozen import split_frozen
from onnxtrain.model.onnx.outputs import Ending
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.roles import Role
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend


@dataclass
class OnnxSource(Source):
    """Training works on a prepared copy; weights go back into a copy of the original."""

    batching: Batching
    link: Link
    classes: Array | None
    class_axis: int | None

    def __post_init__(self) -> None:
        self.model = model = self.batching.model
        self.inputs, self.dtype, self.steps = model.inputs, model.dtype, []
        self.arrays, self.allows_nan = model.arrays, model.allows_nan

    @classmethod
    def open(cls, model: PreparedModel, ending: Ending, sample: Arrays) -> Self:
        """Check the prepared model against the file on `sample`, a few rows of each input."""
        scores = model.name_of(ending.scores, last=True)
        roles = model.roles(scores)
        batching = find_batching(model, scores, sample)
        axis = ending.class_axis
        if axis is not None and (batching.flattened or len(batching.row_shape) == 1):
            axis = -1
        source = cls(batching, ending.link, ending.classes, axis)
        vars(source)["roles"] = roles
        return source

    @cached_property
    def roles(self) -> Mapping[str, Role]:  # type: ignore[override]
        return self.model.roles(self.batching.scores)

    def forward(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        return self.batching.forward(g, inputs, params, mode)

    def split_frozen(
        self, network: Network, features: Rows, backend: Backend
    ) -> tuple[FrozenPart | None, Network]:
        return split_frozen(self.batching, network, features, backend)

    def with_params(self, params: Arrays) -> Self:
        model = PreparedModel(self.to_onnx(params), self.model.requested_dtype)
        return replace(self, batching=replace(self.batching, model=model))

    def to_onnx(self, params: Arrays) -> onnx.ModelProto:
        return self.model.with_tensors(self.changed(params))

    def to_onnx_after(self, steps: Steps, columns: Columns, params: Arrays) -> onnx.ModelProto:
        if len(self.inputs) > 1:
            raise UnsupportedModelError("A pipeline cannot feed a model with several inputs.")
        prepend(model := self.to_onnx(params), steps, columns, self.dtype)
        return model

    def content(self) -> list[Any]:
        return [self.model.original.SerializeToString(deterministic=True), self.batching.scores]

    def save(self) -> dict[str, Any]:
        dtype = self.model.requested_dtype
        return {
            "kind": "onnx",
            "model": self.model.original.SerializeToString(),
            "dtype": dtype and dtype.name,
            "batching": {k: v for k, v in vars(self.batching).items() if k != "model"},
            "link": self.link,
            "classes": self.classes,
            "class_axis": self.class_axis,
        }

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> Self:
        dtype = state["dtype"] and np.dtype(state["dtype"])
        model = PreparedModel(onnx.ModelProto.FromString(state["model"]), dtype)
        batching = Batching(model, **state["batching"])
        return cls(batching, state["link"], state["classes"], state["class_axis"])
