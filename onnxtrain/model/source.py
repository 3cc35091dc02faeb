"""The user's model, opened for training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxtrain.data.inputs import Columns, InputSchema, Steps, read_inputs
from onnxtrain.data.tables import Rows, RowType
from onnxtrain.data.targets import Link
from onnxtrain.graph import Array, DType
from onnxtrain.model.network import Network
from onnxtrain.model.roles import Role
from onnxtrain.model.selection import Selection, select_weights


class Source(ABC):
    """A private copy of a model, which gives a `Network` and takes trained weights back."""

    inputs: Mapping[str, RowType]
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
    def to_onnx_after(
        self, steps: Steps, columns: Columns, weights: Mapping[str, Array]
    ) -> onnx.ModelProto:
        """Make an ONNX model that first puts `columns` through a pipeline's fitted `steps`."""

    @abstractmethod
    def content(self) -> list[Any]:
        """List what tells this model from any other. Checkpoints are found by it."""

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """The state to pickle."""

    def read_features(self, schema: InputSchema, X: Any) -> Rows:
        """Check `X` against the columns of the first fit, and match it to `inputs`."""
        return read_inputs(schema, X, self.inputs, self.allows_nan, reset=False)

    def with_settings(self, predictor: Any) -> Source:
        """Keep the weights, and take on a scikit-learn predictor's loss, alpha and the like."""
        return self

    def to_sklearn(self, weights: Mapping[str, Array], losses: Sequence[float] = ()) -> Any:
        """Make a fitted scikit-learn model with these weights and this curve of training losses."""
        raise TypeError("The model is an ONNX graph, not a scikit-learn one. Use get_trained_onnx.")

    def check_self_contained(self) -> None:
        """Raise ValueError if X must go through Python code before the network can read it."""
        return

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
