"""A model with its objective and its state of training: what a fit starts from and returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx

from onnxtrain import learning
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.tables import BatchShape, Dataset, Rows, RowType, Table
from onnxtrain.data.targets import TARGET, Coding, Link, check_rows
from onnxtrain.errors import warn
from onnxtrain.estimator.objectives import is_implied
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array, Shape
from onnxtrain.graph.rows import Mixing
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, HingeLearningLoss
from onnxtrain.learning.base import LearningComponent
from onnxtrain.model.network import SCORES, Network
from onnxtrain.model.onnx.format_1 import review_format_1
from onnxtrain.model.onnx.recorded import record_fit
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.sklearn.objectives import DataScale
from onnxtrain.model.sklearn.source import SklearnSource
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend
from onnxtrain.training.auto.schedule import AutoRate, schedule_for
from onnxtrain.training.evaluation import Evaluator, Predictor
from onnxtrain.training.exported_step import step_model
from onnxtrain.training.objective import Objective, Term
from onnxtrain.training.optimizer import Conditioning, Optimizer
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe

#: The version of what `FittedModel.save` gives. A change needs a migration in `load`.
FORMAT = 2
_SOURCES: dict[str, type[Source]] = {"onnx": OnnxSource, "sklearn": SklearnSource}


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model and its state of training. It is immutable, and holds no compiled graph."""

    source: Source
    schema: InputSchema
    coding: Coding
    network: Network
    #: The parameters that must stay the same for the fit to be continued.
    identity: Mapping[str, Any]
    #: The shape of a row of each input, and of the target, in the last fit.
    row_shapes: Mapping[str, Shape]
    target_shape: Shape
    loss: BaseLearningLoss
    penalty: BaseLearningPenalty
    schedule: Schedule
    scale: DataScale
    conditioning: Conditioning
    state: TrainState

    @property
    def link(self) -> Link:
        """The model's own link function, or for plain scores the one that the loss implies."""
        if self.source.link != "identity" or self.coding.labels is None:
            return self.source.link
        if isinstance(self.loss, HingeLearningLoss):
            return "clipped"
        by_label = getattr(self.loss, "multi_class", "") == "ovr" or self.coding.indicators
        return "logistic" if by_label else "softmax"

    @property
    def recipe(self) -> Recipe:
        term = Term(SCORES, TARGET, self.loss, classifies=self.coding.labels is not None)
        optimizer = Optimizer(self.schedule.rule, self.penalty, self.conditioning)
        return Recipe(self.network, Objective((term,), self.penalty), optimizer)

    def batch_shape(self, rows: int | str) -> BatchShape:
        """Describe a batch of rows like those of the last fit."""
        inputs = {k: RowType(x.dtype, self.row_shapes[k]) for k, x in self.source.inputs.items()}
        dtype = np.dtype(np.int32) if self.coding.by_index else self.source.dtype
        return BatchShape(rows, inputs, {TARGET: RowType(dtype, self.target_shape)})

    def read(self, X: Any) -> Rows:
        return self.source.read_features(self.schema, X)

    def predictor(self) -> Predictor:
        typical = self.batch_shape("rows").inputs
        return Predictor(self.source, self.coding, self.state.params, typical)

    def losses(self, scores: Array, y: Any) -> Array:
        """Compute the loss of each row of `scores`."""
        check_rows(scores, y := self.coding.read(y))
        data = Dataset(Table.of({SCORES: scores}), self.coding.encode(y, self.source.dtype))
        identity = Network(lambda g, outputs, *_: outputs, scores.dtype)
        shape, backend = data.shape(len(data)), Backend(n_threads=1)
        evaluator = Evaluator(identity, self.recipe.objective, shape, backend, len(data))
        return evaluator.losses({}, data)[0]

    @property
    def mixing(self) -> Mixing | None:
        """Where the rows of a batch affect each other, in the model or in the loss."""
        return self.recipe.objective.mixing(self.network, self.batch_shape("rows"))

    def to_onnx(self) -> onnx.ModelProto:
        """Make the trained ONNX model, with a record of its loss, its labels and its columns."""
        names = list(self.schema.attributes.get("feature_names_in_", ()))
        shapes, inputs = list(self.row_shapes.values()), list(self.source.inputs)
        # A converted model has its names already, and so has one with an input for each column.
        is_matrix = (
            len(shapes) == 1 and np.prod(np.array(shapes[0])) == len(names) and names != inputs
        )
        named = is_matrix and isinstance(self.source, OnnxSource)
        return self.recorded_in(self.source.to_onnx(self.state.params), names if named else None)

    def recorded_in(
        self, model: onnx.ModelProto, features: list[str] | None = None
    ) -> onnx.ModelProto:
        """Note in `model`, which ends as this one does, what training it again needs to know."""
        new_head, labels = self.identity["head"] is not None, self.coding.labels
        if self.source.classes is not None or self.coding.indicators:
            labels = None
        record_fit(
            model,
            classifies=self.coding.labels is not None,
            output=None if new_head else self.identity["output"],
            new_head=new_head,
            link=self.link,
            loss=None if is_implied(self.loss, self.source.link, self.coding) else self.loss,
            features=features,
            labels=None if labels is None or labels.dtype.kind in "mM" else labels.tolist(),
        )
        return model

    def training_step(
        self, settings: Settings, batch_size: int | None, weighted: bool
    ) -> onnx.ModelProto:
        """Export the step that `partial_fit` would take next."""
        if batch_size is None:
            if self.network.train_mode:
                raise ValueError("With train_mode=True, the step needs a fixed batch_size.")
        elif not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
        if self.network.group > 1:
            self.network.check_rows(batch_size or 1, "batch_size")
        if settings.class_weight is not None and not weighted:
            raise ValueError(
                "The step does not apply class_weight. Pass weighted=True, and feed each row's "
                "class weight to its input 'sample_weight'."
            )
        if self.source.steps:
            raise ValueError(
                "The step cannot hold the transformers of a pipeline. Put them ahead of this "
                "estimator in a Pipeline, and feed the step what they give."
            )
        shape = self.batch_shape("rows" if batch_size is None else int(batch_size))
        state, mean = self.schedule.resume(self.state), self.scale.mean_weight if weighted else None
        rate = self.schedule.step_size(state)
        return step_model(self.recipe, state, rate, shape, self.coding, mean)

    def save(self) -> dict[str, Any]:
        """Describe the model in plain data, but for scikit-learn's objects and the user's own."""
        return {
            "format": FORMAT,
            "source": self.source.save(),
            "trained": tuple(self.network.params),
            "train_mode": self.network.train_mode,
            "rule": _describe(self.schedule.rule),
            "automatic": isinstance(self.schedule, AutoRate),
            "progress": self.state.save(),
            **{name: getattr(self, name) for name in ("identity", "row_shapes", "target_shape")},
            **{name: _describe(getattr(self, name)) for name in ("loss", "penalty")},
            **{name: vars(getattr(self, name)) for name in ("coding", "scale", "conditioning")},
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any], schema: InputSchema) -> Self:
        if saved["format"] > FORMAT:
            raise ValueError(
                f"The estimator was saved in format {saved['format']}; this onnxtrain reads up to "
                f"{FORMAT}. Upgrade onnxtrain."
            )
        source = _SOURCES[saved["source"]["kind"]].load(saved["source"])
        coding = Coding(**saved["coding"])
        model = cls(
            source,
            schema,
            coding,
            source.network(coding, saved["trained"], saved["train_mode"]),
            schedule=schedule_for(None if saved["automatic"] else _rebuild(saved["rule"])),
            scale=DataScale(**saved["scale"]),
            conditioning=Conditioning(**saved["conditioning"]),
            state=TrainState.load(saved["progress"]),
            **{name: saved[name] for name in ("identity", "row_shapes", "target_shape")},
            **{name: _rebuild(saved[name]) for name in ("loss", "penalty")},
        )
        if saved["format"] == 1 and isinstance(source, OnnxSource):
            as_scores = coding.labels is not None and source.link == "identity"
            for note in review_format_1(source.batching, model.batch_shape(1).inputs, as_scores):
                warn(note)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model for Dask's workers, with the schedule that `save` leaves out."""
        return FittedModel.load, (self.save(), self.schema), {"schedule": self.schedule}


def _describe(component: LearningComponent) -> Any:
    """Describe one of our classes by name and parameters. A user's own is pickled as it is."""
    name = type(component).__name__
    ours = getattr(learning, name, None) is type(component)
    return {"class": name, "parameters": component.get_params()} if ours else component


def _rebuild(saved: Any) -> Any:
    ours = isinstance(saved, dict)
    return getattr(learning, saved["class"])(**saved["parameters"]) if ours else saved
