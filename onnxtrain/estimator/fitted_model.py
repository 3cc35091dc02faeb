"""A model with its objective and its state of training: what a fit starts from and returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx

from onnxtrain import learning
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.sequences.frames import SequenceCoding
from onnxtrain.data.sequences.next_tokens import TokenCoding
from onnxtrain.data.tables import BatchShape, Rows, RowType
from onnxtrain.data.targets import Coding, Link, check_rows
from onnxtrain.errors import UnsupportedModelError, listed, warn
from onnxtrain.estimator.objectives import is_implied
from onnxtrain.estimator.outputs.opening import refuse_weights
from onnxtrain.estimator.outputs.output import FileLoss, Output, is_paired, network_of
from onnxtrain.estimator.outputs.reading import Reader
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array, Shape
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.graph.rows import Mixing
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty
from onnxtrain.learning.base import LearningComponent
from onnxtrain.learning.groups import Groups
from onnxtrain.learning.losses import NAMES, scheme_of, stored_name
from onnxtrain.model.network import Network
from onnxtrain.model.onnx.edits.embedding import added_embedding
from onnxtrain.model.onnx.format_1 import review_format_1
from onnxtrain.model.onnx.joint import JointSource
from onnxtrain.model.onnx.language.source import LanguageSource
from onnxtrain.model.onnx.recorded import record_columns_only, record_fit
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.saving import save_trained
from onnxtrain.model.sklearn.objectives import DataScale
from onnxtrain.model.sklearn.source import SklearnSource
from onnxtrain.model.source import Source
from onnxtrain.training.auto.schedule import AutoRate, schedule_for
from onnxtrain.training.evaluation import Predictor
from onnxtrain.training.exported_step import step_model
from onnxtrain.training.objective import Objective
from onnxtrain.training.optimizer import Conditioning, Optimizer
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe

#: The version of what `FittedModel.save` gives. A change needs a migration in `load`.
FORMAT = 4
_SOURCES: dict[str, type[Source]] = {
    "onnx": OnnxSource,
    "joint": JointSource,
    "language": LanguageSource,
    "sklearn": SklearnSource,
}


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model and its state of training. It is immutable, and holds no compiled graph."""

    source: Source
    schema: InputSchema
    outputs: tuple[Output, ...]
    network: Network
    #: The parameters that must stay the same for the fit to be continued.
    identity: Mapping[str, Any]
    #: The shape of a row of each input in the last fit.
    row_shapes: Mapping[str, Shape]
    penalty: BaseLearningPenalty
    schedule: Schedule
    scale: DataScale
    conditioning: Conditioning
    state: TrainState

    @property
    def output(self) -> Output:
        """The only output, for what cannot do with several."""
        if self.outputs[0].name is not None:
            raise UnsupportedModelError(
                f"The model was trained on {listed(self.source.parts)} by name, so it works only "
                "alone. Save it with get_trained_onnx."
            )
        return self.outputs[0]

    @property
    def coding(self) -> Coding:
        return self.output.coding

    @property
    def loss(self) -> BaseLearningLoss:
        return self.output.loss

    @property
    def link(self) -> Link:
        return self.output.link

    @property
    def recipe(self) -> Recipe:
        objective = Objective(tuple(output.term for output in self.outputs), self.penalty)
        rule, n_batches = self.schedule.rule, self.schedule.accumulate_steps
        optimizer = Optimizer(rule, self.penalty, self.conditioning, accumulate_steps=n_batches)
        return Recipe(self.network, objective, optimizer)

    def batch_shape(self, rows: int | str) -> BatchShape:
        """Describe a batch of rows like those of the last fit."""
        inputs, targets = dict(self.source.inputs), dict[str, RowType]()
        for output in self.outputs:
            inputs |= output.partner_inputs
            targets |= output.targets
        shaped = {name: RowType(x.dtype, self.row_shapes[name]) for name, x in inputs.items()}
        return BatchShape(rows, shaped, targets)

    def read(self, X: Any) -> Rows:
        return self.source.read_features(self.schema, X)

    def readers(self, schema: InputSchema) -> dict[str | None, Reader]:
        return {o.name: Reader(o.source, schema, o.coding, o.loss) for o in self.outputs}

    def predictor(self, name: str | None = None) -> Predictor:
        output, types = self._named(name), self.batch_shape("rows").inputs
        typical = {name: types[name] for name in self.source.inputs}
        return Predictor(output.source, output.coding, self.state.params, typical)

    def losses(self, scores: Array, y: Any, name: str | None = None) -> Array:
        """Compute the loss of each row of an output's `scores`."""
        output = self._named(name)
        check_rows(scores, y := output.coding.read(y))
        return output.losses(scores, y)

    def _named(self, name: str | None) -> Output:
        return self.output if name is None else next(o for o in self.outputs if o.name == name)

    @property
    def mixing(self) -> Mixing | None:
        """Where the rows of a batch affect each other, in the model or in the loss."""
        return self.recipe.objective.mixing(self.network, self.batch_shape("rows"))

    def to_onnx(self) -> onnx.ModelProto:
        return self._with_record(self.source.to_skeleton(self.state.params)).whole()

    def write(self, path: str | os.PathLike[str], adapter: str | os.PathLike[str] | None) -> None:
        """Save the trained ONNX model, and LoRA's factors apart if there is a path for them."""
        save_trained(self.source, self.state.params, self._with_record, path, adapter)

    def _with_record(self, model: Skeleton) -> Skeleton:
        """Note the loss, the labels and the columns in the trained model."""
        names = list(self.schema.attributes.get("feature_names_in_", ()))
        inputs = list(self.source.inputs)
        shapes = [self.row_shapes[name] for name in inputs]
        # A converted model has its names already, and so has one with an input for each column.
        is_matrix = (
            len(shapes) == 1 and np.prod(np.array(shapes[0])) == len(names) and names != inputs
        )
        named = is_matrix and isinstance(self.source, OnnxSource)
        return self.recorded_in(model, names if named else None)

    def recorded_in(self, model: Skeleton, features: list[str] | None = None) -> Skeleton:
        """Note in `model`, which ends as this one does, what training it again needs to know."""
        if self.outputs[0].name is not None or self.output.is_loss:
            record_columns_only(model, features)
            return model
        new_head, labels = self.identity["head"] is not None, self.coding.labels
        if self.source.classes is not None or self.coding.indicators:
            labels = None
        source = self.source
        pooled = isinstance(source, OnnxSource) and source.batching.scores == added_embedding(
            source.model
        )
        record_fit(
            model,
            classifies=self.coding.labels is not None,
            output=None if new_head or pooled else self.identity["output"],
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
        if weighted:
            refuse_weights(self.source)
        if settings.accumulate_steps > 1:
            raise ValueError(
                "The step does not apply accumulate_steps: each run of it is one update. Set "
                "accumulate_steps=1, and feed it all the rows of an update at once."
            )
        for scheme in filter(None, (output.coding.scheme for output in self.outputs)):
            raise ValueError(
                f"The step cannot hold {scheme}, whose labels are checked and counted outside the "
                "graph. Use partial_fit."
            )
        if self.source.steps:
            raise ValueError(
                "The step cannot hold the transformers of a pipeline. Put them ahead of this "
                "estimator in a Pipeline, and feed the step what they give."
            )
        shape = self.batch_shape("rows" if batch_size is None else int(batch_size))
        state, mean = self.schedule.resume(self.state), self.scale.mean_weight if weighted else None
        sizes = self.schedule.step_sizes(state)
        codings = {name: output.coding for output in self.outputs for name in output.targets}
        return step_model(self.recipe, state, sizes, shape, codings, mean)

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
            "outputs": [_save_output(output) for output in self.outputs],
            "penalty": _describe(self.penalty),
            **{name: getattr(self, name) for name in ("identity", "row_shapes")},
            **{name: vars(getattr(self, name)) for name in ("scale", "conditioning")},
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any], schema: InputSchema) -> Self:
        if saved["format"] > FORMAT:
            raise ValueError(
                f"The estimator was saved in format {saved['format']}; this onnxtrain reads up to "
                f"{FORMAT}. Upgrade onnxtrain."
            )
        source = _SOURCES[saved["source"]["kind"]].load(saved["source"])
        # Before format 3, the items of the only output stood among the others.
        outputs = tuple(_load_output(source, each) for each in saved.get("outputs", [saved]))
        codings = {output.name: output.coding for output in outputs}
        paired = [output.name for output in outputs if is_paired(output.loss)]
        model = cls(
            source,
            schema,
            outputs,
            network_of(source, codings, paired, saved["trained"], saved["train_mode"]),
            schedule=schedule_for(None if saved["automatic"] else _rebuild(saved["rule"])),
            scale=DataScale(**saved["scale"]),
            conditioning=Conditioning(**saved["conditioning"]),
            state=TrainState.load(saved["progress"]),
            penalty=_rebuild(saved["penalty"]),
            **{name: saved[name] for name in ("identity", "row_shapes")},
        )
        if saved["format"] == 1 and isinstance(source, OnnxSource):
            as_scores = model.coding.labels is not None and source.link == "identity"
            for note in review_format_1(source.batching, model.batch_shape(1).inputs, as_scores):
                warn(note)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model for Dask's workers, with the schedule that `save` leaves out."""
        return FittedModel.load, (self.save(), self.schema), {"schedule": self.schedule}


def _save_output(output: Output) -> dict[str, Any]:
    plain = {name: getattr(output, name) for name in ("name", "target_shape", "weight")}
    loss = None if output.is_loss else _describe(output.loss)
    return plain | {"coding": vars(output.coding), "loss": loss}


def _load_output(source: Source, saved: Mapping[str, Any]) -> Output:
    name, loss = saved.get("name"), _rebuild(saved["loss"]) or FileLoss()
    kind = {each.scheme: each for each in (Coding, SequenceCoding, TokenCoding)}[scheme_of(loss)]
    coding, weight = kind(**saved["coding"]), saved.get("weight", 1.0)
    return Output(name, source.parts[name], coding, loss, saved["target_shape"], weight)


def _describe(component: LearningComponent | Groups) -> Any:
    """Describe one of our classes by name and parameters. A user's own is pickled as it is."""
    if isinstance(component, Groups):
        return vars(component) | {"rules": tuple(map(_describe, component.rules))}
    if isinstance(component, BaseLearningLoss) and (key := stored_name(component)):
        return {"class": key, "parameters": component.get_params()}
    name = type(component).__name__
    ours = getattr(learning, name, None) is type(component)
    return {"class": name, "parameters": component.get_params()} if ours else component


def _rebuild(saved: Any) -> Any:
    ours = isinstance(saved, dict)
    if ours and "rules" in saved:
        return Groups(**saved | {"rules": tuple(map(_rebuild, saved["rules"]))})
    if not ours:
        return saved
    return (NAMES.get(saved["class"]) or getattr(learning, saved["class"]))(**saved["parameters"])
