"""The user's model, opened for training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxtrain.graph import Array, DType
from onnxtrain.model.network import Input, Link, Network
from onnxtrain.model.roles import Role
from onnxtrain.model.selection import Selection, select_weights


@dataclass(frozen=True)
class Outputs:
    """What a model must predict, for building one that fits the targets."""

    #: The number of scores for each row, or for each position.
    width: int
    #: None for a regressor.
    classes: Array | None = None
    multilabel: bool = False
    #: The rank of the targets, rows included.
    rank: int = 1


class Source(ABC):
    """A private copy of a model, which gives a `Network` and takes trained weights back."""

    inputs: Mapping[str, Input]
    dtype: DType
    link: Link
    #: The labels that the model itself gives to its columns of scores, if it does.
    classes: Array | None
    #: The axis of the scores that holds the classes, if the model shows it.
    class_axis: int | None = None
    #: Whether the model fills in missing values itself.
    allows_nan: bool = False
    #: Every float tensor that could be trained, in the precision that it is stored in.
    arrays: Mapping[str, Array]
    roles: Mapping[str, Role]

    @abstractmethod
    def network(self, selection: Selection, train_mode: bool = False) -> Network:
        """The forward graph, with the weights of `selection` to train."""

    @abstractmethod
    def with_weights(self, weights: Mapping[str, Array]) -> Source:
        """The same model with other values for some weights."""

    @abstractmethod
    def to_onnx(self, weights: Mapping[str, Array]) -> onnx.ModelProto:
        """A new ONNX model with these weights."""

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """The state to pickle."""

    def present(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The weights in the shapes that the user knows them by."""
        return dict(weights)

    def starting_weights(self, selection: Selection) -> tuple[dict[str, Array], frozenset[str]]:
        """The selected weights in the precision of training, and the names of those to penalize."""
        names = select_weights(self.roles, selection)
        weights = {name: np.asarray(self.arrays[name], self.dtype) for name in names}
        for name, array in weights.items():
            if not np.isfinite(array).all():
                raise ValueError(f"The model's weight {name!r} holds NaN or infinity.")
        return weights, frozenset(name for name in names if self.roles[name].kind == "kernel")

    def changed(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The weights that training moved, in their stored precision. The rest keep every bit."""
        with np.errstate(over="ignore"):
            moved = {
                name: array.astype(self.arrays[name].dtype)
                for name, array in weights.items()
                if not np.array_equal(array, np.asarray(self.arrays[name], array.dtype))
            }
        for name, array in moved.items():
            if not np.isfinite(array).all():
                raise ValueError(f"The trained {name!r} is too large for the file's {array.dtype}.")
        return moved
