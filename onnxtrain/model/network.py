"""What training sees of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxtrain.data.tables import RowType
from onnxtrain.graph import Array, Builder, DType, Value

Tensors: TypeAlias = Mapping[str, Value]


@dataclass
class TrainMode:
    """What a forward pass in training mode needs, and what it changes."""

    #: Inputs for Dropout: uniform numbers in [0, 1), fresh at each step.
    noise: list[Value] = field(default_factory=list)
    #: The new running statistics, by name.
    statistics: dict[str, Value] = field(default_factory=dict)


Forward: TypeAlias = Callable[[Builder, Tensors, Tensors, TrainMode | None], Value]


@dataclass(frozen=True)
class Network:
    """A function from a batch of rows and some weights to scores, with the rows first."""

    inputs: Mapping[str, RowType]
    #: ``forward(g, inputs, weights, mode)``. Weights that are not given keep the model's values.
    forward: Forward
    dtype: DType
    #: The starting values of the weights to train.
    weights: Mapping[str, Array]
    penalized: frozenset[str]
    #: The starting values of the running statistics that a `TrainMode` updates.
    statistics: Mapping[str, Array] = field(default_factory=dict)
    train_mode: bool = False

    def input_values(self, g: Builder, rows: int | str) -> dict[str, Value]:
        return {name: spec.value(g, name, rows) for name, spec in self.inputs.items()}

    def weight_values(self, g: Builder) -> dict[str, Value]:
        arrays = {**self.weights, **self.statistics}
        return {name: g.input(name, array.dtype, array.shape) for name, array in arrays.items()}
