"""The user's model, opened for training."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx

from onnxtrain.data.inputs import Columns, InputSchema, Steps, read_inputs, read_through
from onnxtrain.data.tables import Rows, RowType
from onnxtrain.data.targets import Coding, Link
from onnxtrain.graph import Array, Arrays, Builder, DType, Tensors, Value
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.graph.rows import Mixing
from onnxtrain.model.network import SCORES, Forward, FrozenPart, Network, Parameter, TrainMode
from onnxtrain.model.onnx.edits.lora.record import Adaptation
from onnxtrain.model.roles import Role
from onnxtrain.model.selection import Selection, select_weights, selection_notes
from onnxtrain.runtime import Backend


class Source(ABC):
    """A private copy of a model of any kind, which gives a `Network` and takes its weights back."""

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
    arrays: Arrays
    roles: Mapping[str, Role]
    #: The fitted steps of a pipeline, which X goes through before the network reads it.
    steps: Steps
    #: As in `Network`.
    mixing: Mixing | None = None
    group: int = 1
    #: Warnings about what was inferred when the model was opened.
    notes: tuple[str, ...] = ()
    #: What LoRA has added to the model, if anything.
    adaptation: Adaptation | None = None

    @abstractmethod
    def forward(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        """Build the scores of a batch."""

    @abstractmethod
    def with_params(self, params: Arrays) -> Self:
        """Make the same model with other values for some weights."""

    @abstractmethod
    def to_onnx(self, params: Arrays) -> onnx.ModelProto:
        """Make a new ONNX model with these weights."""

    def to_skeleton(self, params: Arrays) -> Skeleton:
        """Do as `to_onnx` does, for a model of any size."""
        return Skeleton(self.to_onnx(params))

    def to_base_and_adapter(self, params: Arrays) -> tuple[Skeleton, dict[str, Array]]:
        """Do as `to_skeleton` does, but leave LoRA's factors out, and give them apart."""
        raise ValueError("There is no adapter to save. Fit with adapter=LoRA().")

    @abstractmethod
    def to_onnx_after(self, steps: Steps, columns: Columns, params: Arrays) -> onnx.ModelProto:
        """Make an ONNX model that first puts `columns` through a pipeline's fitted `steps`."""

    @abstractmethod
    def content(self) -> list[Any]:
        """List what tells this model from any other. Checkpoints are found by it."""

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """Describe the source in plain data, for `load`."""

    @classmethod
    @abstractmethod
    def load(cls, state: Mapping[str, Any]) -> Self: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load, (self.save(),)

    @property
    def parts(self) -> Mapping[str | None, "Source"]:
        """The model up to each of its trained outputs. An only one has no name."""
        return {None: self}

    def scores(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> dict[str | None, Value]:
        """Build the scores of each of `parts`."""
        return {None: self.forward(g, inputs, params, mode)}

    def network(
        self, coding: Coding, trained: Sequence[str] = (), train_mode: bool = False
    ) -> Network:
        """Make the network that trains these weights, with its scores laid out for the targets."""

        def forward(g: Builder, x: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
            return {SCORES: coding.arrange(g, self.forward(g, x, params, mode))}

        return self.with_forward(forward, trained, train_mode)

    def with_forward(self, forward: Forward, trained: Sequence[str], train_mode: bool) -> Network:
        """Make the network that trains these weights through `forward`."""

        def parameters(names: Iterable[str]) -> dict[str, Parameter]:
            arrays = {name: np.asarray(self.arrays[name], self.dtype) for name in names}
            return {name: Parameter(array, self.roles[name]) for name, array in arrays.items()}

        params = parameters(trained)
        for name, parameter in params.items():
            if not np.isfinite(parameter.initial).all():
                raise ValueError(f"The model's weight {name!r} holds NaN or infinity.")
        roles = self.roles if train_mode else {}
        running = (n for n, role in roles.items() if role.kind == "statistic" and n not in params)
        statistics = parameters(running)
        return Network(forward, self.dtype, params, statistics, train_mode, self.mixing, self.group)

    def select(self, selection: Selection) -> list[str]:
        """List the weights that ``weights_to_train=selection`` stands for, and those of LoRA."""
        lora = self.adaptation or Adaptation([], [])
        chosen, factors = {*lora.factors, *lora.head}, set(lora.factors)
        # A number of last layers is counted from each output.
        parts = self.parts.values() if isinstance(selection, numbers.Integral) else [self]
        for part in parts if selection is not None or not chosen else ():
            own = {name: role for name, role in part.roles.items() if name not in factors}
            chosen |= set(select_weights(own, selection))
        return [name for name in self.roles if name in chosen]

    def selection_notes(self, selection: Selection) -> list[str]:
        return [] if self.adaptation else selection_notes(self.roles, selection)

    @property
    def kernels(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the matrices that a sparse input may be multiplied by."""
        return {name: array.shape for name, array in self.arrays.items() if array.ndim == 2}

    def decisions(self) -> Network | None:
        """Make a network that gives the index of each label, unless that is the best score's."""
        return None

    def split_frozen(
        self, network: Network, features: Rows, backend: Backend
    ) -> tuple[FrozenPart | None, Network]:
        """Split off the part ahead of every trained weight, if that pays. Also return the rest."""
        return None, network

    def read_features(self, schema: InputSchema, X: Any) -> Rows:
        """Check `X` against the columns of the first fit, and match it to `inputs`."""
        if self.steps:
            return read_through(schema, X, self.steps, self.inputs)
        return read_inputs(schema, X, self.inputs, self.allows_nan, reset=False)

    def with_settings(self, predictor: Any) -> Self:
        """Keep the weights, and take on a scikit-learn predictor's loss, alpha and the like."""
        return self

    def to_sklearn(self, params: Arrays, losses: Sequence[float] = ()) -> Any:
        """Make a fitted scikit-learn model with these weights and this curve of training losses."""
        raise TypeError("The model is an ONNX graph, not a scikit-learn one. Use get_trained_onnx.")

    @abstractmethod
    def linear_weights(self, params: Arrays, coding: Coding) -> tuple[Array, Any] | None:
        """Give scikit-learn's ``coef_`` and ``intercept_``, if the scores are linear in X."""

    def present(self, params: Arrays) -> dict[str, Array]:
        """Give the weights the shapes that the user knows them by."""
        return dict(params)

    def as_stored(self, params: Arrays) -> dict[str, Array]:
        """Round the weights as the saved file will. Any that it cannot hold stay as they are."""
        stored = dict(params)
        for name, w in params.items():
            if not np.can_cast(w.dtype, dtype := self.arrays[name].dtype):
                with np.errstate(over="ignore"):
                    rounded = w.astype(dtype)
                stored[name] = rounded.astype(w.dtype) if np.isfinite(rounded).all() else w
        return stored

    def review(self, params: Arrays, features: Rows) -> list[str]:
        """List warnings about what saving would do to these trained weights."""
        coarse = {n: w for n, w in params.items() if self.arrays[n].itemsize < w.itemsize}
        try:
            self.changed(coarse)
        except ValueError as error:
            return [f"{error} The model cannot be saved."]
        stored = self.as_stored(coarse)
        update = sum(np.square(w - self.arrays[n].astype(w.dtype)).sum() for n, w in coarse.items())
        lost = sum(np.square(w - stored[name]).sum() for name, w in coarse.items())
        if lost <= update / 4:
            return []
        dtype = self.arrays[next(iter(coarse))].dtype
        return [
            f"Rounding to the file's {dtype} loses most of what training changed, in predict too. "
            "Raise learning_rate or max_iter, or train a file with more precise weights."
        ]

    def changed(self, params: Arrays, copy: bool = True) -> dict[str, Array]:
        """Cast the weights that moved to their stored precision. The rest keep every bit."""
        with np.errstate(over="ignore"):
            moved = {
                name: array.astype(self.arrays[name].dtype, copy=copy)
                for name, array in params.items()
                if not np.array_equal(array, np.asarray(self.arrays[name], array.dtype))
            }
        for name, array in moved.items():
            if not np.isfinite(array).all():
                raise ValueError(f"The trained {name!r} is too large for the file's {array.dtype}.")
        return moved
