"""What a fit leaves behind: it predicts, exports and pickles."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxtrain import learning
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.tables import Dataset, Rows, RowType, Table, types_of
from onnxtrain.data.targets import Coding, Link, check_rows
from onnxtrain.graph import Array, Builder, Value
from onnxtrain.learning.base import LearningComponent
from onnxtrain.model.network import Network, Tensors, TrainMode
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.sklearn.objectives import DataScale
from onnxtrain.model.sklearn.source import SklearnSource
from onnxtrain.model.source import Source
from onnxtrain.runtime import CPU, Device
from onnxtrain.training.conditioning import Conditioning
from onnxtrain.training.evaluation import Evaluator, Predictor
from onnxtrain.training.objective import Objective
from onnxtrain.training.progress import Progress

#: The version of the pickled state. A change needs a migration in `restore`.
FORMAT = 1
_compiling = threading.Lock()


def arranged(network: Network, coding: Coding, inputs: Mapping[str, RowType]) -> Network:
    """The network for these inputs, with its scores laid out for the targets."""

    def forward(g: Builder, x: Tensors, weights: Tensors, mode: TrainMode | None) -> Value:
        return coding.arrange(g, network.forward(g, x, weights, mode))

    return replace(network, inputs=inputs, forward=forward)


@dataclass(frozen=True)
class Fitted:
    """Never changed: each fit makes a new one, so a failed fit leaves the last one whole."""

    source: Source
    schema: InputSchema
    coding: Coding
    #: The parameters that must stay the same for the fit to be continued.
    identity: Mapping[str, Any]
    #: The names of the weights that the last fit trained, and whether it was in training mode.
    trained: tuple[str, ...]
    train_mode: bool
    #: The shape of a row of each input in the last fit.
    row_shapes: Mapping[str, tuple[int, ...]]
    target_shape: tuple[int, ...]
    loss: learning.BaseLearningLoss
    penalty: learning.BaseLearningPenalty
    rule: learning.BaseLearningRate
    #: Whether the step size is automatic.
    automatic: bool
    scale: DataScale
    conditioning: Conditioning
    progress: Progress
    #: Compiled graphs. They are handed on from fit to fit, and not pickled.
    compiled: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def link(self) -> Link:
        """The model's own, or for plain scores the one that the loss implies."""
        if self.source.link != "identity" or self.coding.labels is None:
            return self.source.link
        if isinstance(self.loss, learning.HingeLearningLoss):
            return "clipped"
        by_label = getattr(self.loss, "multi_class", "") == "ovr" or self.coding.indicators
        return "logistic" if by_label else "softmax"

    @cached_property
    def network(self) -> Network:
        """The whole model, with the input shapes of the last fit."""
        inputs = {
            k: RowType(spec.dtype, self.row_shapes[k]) for k, spec in self.source.inputs.items()
        }
        return arranged(self.source.network(self.trained, self.train_mode), self.coding, inputs)

    @property
    def target(self) -> RowType:
        dtype = np.dtype(np.int32) if self.coding.by_index else self.source.dtype
        return RowType(dtype, self.target_shape)

    def objective(self, network: Network) -> Objective:
        """The fit's objective, for its `network` or the trained part of it."""
        classifies = self.coding.labels is not None
        return Objective(network, self.loss, self.penalty, self.target, classifies)

    def scores(self, features: Rows, device: str, n_threads: int | None) -> Array:
        key = (self.progress, device, n_threads)
        with _compiling:
            made_for, predictor = self.compiled.get("predictor", ((None,), None))
            if made_for[0] is not key[0] or made_for[1:] != key[1:]:
                general = replace(self.network, inputs=self.source.inputs)
                predictor = Predictor(
                    general, self.network, self.progress.weights, Device.parse(device), n_threads
                )
                self.compiled["predictor"] = key, predictor
        result: Array = predictor(features)
        return result

    def losses(self, scores: Array, y: Any) -> Array:
        """The loss of each row of `scores`."""
        check_rows(scores, y := self.coding.read(y))
        rows, target = Table.of({"scores": scores}), self.coding.encode(y, self.source.dtype)
        given = Network(
            types_of(rows.columns), lambda g, x, *_: x["scores"], scores.dtype, {}, frozenset()
        )
        objective = Objective(
            given, self.loss, self.penalty, target.types["target"], self.coding.labels is not None
        )
        return Evaluator(objective, len(rows), CPU, 1).losses({}, Dataset(rows, target))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            item.name: getattr(self, item.name) for item in fields(self) if item.name != "compiled"
        }
        for name in _RECORDS:
            state[name] = {
                item.name: getattr(state[name], item.name) for item in fields(state[name])
            }
        for name in _COMPONENTS:
            state[name] = _describe(state[name])
        return restore, ({**state, "source": self.source.save(), "format": FORMAT},)


_RECORDS = {
    "schema": InputSchema,
    "coding": Coding,
    "scale": DataScale,
    "conditioning": Conditioning,
    "progress": Progress,
}
_COMPONENTS = ("loss", "penalty", "rule")


def _describe(component: LearningComponent) -> Any:
    """Ours by name and parameters. A user's own class is pickled as it is."""
    name = type(component).__name__
    ours = getattr(learning, name, None) is type(component)
    return {"class": name, "parameters": component.get_params()} if ours else component


def restore(saved: Mapping[str, Any]) -> Fitted:
    """Pickles call this by its name, which must therefore stay."""
    state = {"schema": {"owner": ""}, **saved}
    if (version := state.pop("format")) > FORMAT:
        raise ValueError(
            f"The estimator was saved in format {version}; this onnxtrain reads up to {FORMAT}."
            " Upgrade onnxtrain."
        )
    source = state["source"]
    state["source"] = (OnnxSource if source["kind"] == "onnx" else SklearnSource).load(source)
    state |= {name: record(**state[name]) for name, record in _RECORDS.items()}
    for name in _COMPONENTS:
        if isinstance(state[name], dict):
            state[name] = getattr(learning, state[name]["class"])(**state[name]["parameters"])
    return Fitted(**state)
