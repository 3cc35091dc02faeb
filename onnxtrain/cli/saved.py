"""A model's file, with all that its graph, its record and the flags tell about its task."""

import math
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from onnxtrain.cli.messages import say
from onnxtrain.cli.parameters import component
from onnxtrain.cli.record import Record
from onnxtrain.data.sequences.tokens import ids_input
from onnxtrain.data.targets import Coding
from onnxtrain.data.text import Vocabularies
from onnxtrain.estimator.estimators import OrtClassifier, OrtRegressor
from onnxtrain.estimator.estimators import OrtGradientForwardBackwardOptimizer as Estimator
from onnxtrain.estimator.outputs.frames import frame_coding
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.graph.values import look_past
from onnxtrain.learning import CTCLearningLoss
from onnxtrain.model.metadata import revise_entry
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.inputs.pasts import find_pasts
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.onnx.vocabulary import find_vocabularies

CLASSIFICATION, REGRESSION = "classification", "regression"
NEXT_TOKEN_ADVICE = "For a language model, pass --learning-loss next_token."


def refuse_ctc(loss: object) -> None:
    if isinstance(loss, CTCLearningLoss):
        raise ValueError("With CTC, the command line only predicts. Train and score in Python.")


def _without_pasts(model: PreparedModel, given: Collection[str] = ()) -> PreparedModel:
    """Leave a decoder's past keys and values empty, as the estimator does unless they are given."""
    if ids_input(model.declared):
        model.leave_empty(find_pasts(model.declared, given, model.trace))
    return model


@dataclass(frozen=True)
class SavedModel:
    prepared: PreparedModel
    #: The file's own, as the flags have overruled it.
    record: Record
    #: Whether the last layer is about to change, so that its classes no longer count.
    new_head: bool = False
    #: The labels that ``--head extend`` is about to add.
    new_labels: tuple[Any, ...] = ()

    @classmethod
    def open(cls, arguments: Namespace) -> Self:
        loss = component(arguments, "learning_loss")
        proto = (skeleton := load_skeleton(arguments.model)).proto
        record = Record.read(skeleton, arguments.model)
        if record.labels:  # The estimator gets their positions, and must not take those for them.
            revise_entry(proto, labels=None)
        constants = record.constants_for(proto, arguments.constant_inputs)
        task = arguments.task or (loss and loss.task) or record.task
        had_tokens = record.reads_tokens
        output = arguments.output_tensor or record.output
        head, dtype = getattr(arguments, "head", None), getattr(arguments, "dtype", None)
        new_head = head in ("replace", "append")
        if new_head or (task, output) != (record.task, record.output):
            labels = record.labels if task == record.task and not new_head else None
            record = Record(task, record.features, record.targets, labels, output=output)
        record = replace(record.with_loss(loss) if loss else record, constant_inputs=constants)
        if record.reads_tokens != had_tokens:  # The last fit's columns had another meaning.
            record = replace(record, features=[], targets=[])
        prepared = PreparedModel(skeleton, dtype and np.dtype(dtype), constants)
        return cls(_without_pasts(prepared), record, new_head)

    def given(self, columns: Collection[str]) -> Self:
        """Take those past keys and values as inputs again that a table has `columns` for."""
        model, record = self.prepared, self.record
        if model.pasts.keys() & columns:
            model = PreparedModel(model.skeleton, model.requested_dtype, record.constant_inputs)
            model = _without_pasts(model, columns)
        if model.pasts and not (record.task or record.output or self.new_head):
            raise ValueError(f"The model takes past keys and values. {NEXT_TOKEN_ADVICE}")
        return self if model is self.prepared else replace(self, prepared=model)

    def tell_of_a_missing_adapter(self) -> None:
        """A base model has inputs for LoRA's factors, which are empty by default."""
        graph = self.prepared.skeleton.proto.graph
        empty = {tensor.name for tensor in graph.initializer if 0 in tensor.dims}
        if any(x.name in empty and "lora" in x.name.lower() for x in graph.input):
            say(
                "warning: this is a base model, and is used without its adapter file. For a model "
                "that includes what LoRA has learned, fit without --save-adapter."
            )

    @cached_property
    def task(self) -> str | None:
        """The task, or None if only the target can tell."""
        task, output = self.record.task, self.record.output
        if task is None and self.prepared.ending(output, classifies=True).classifies:
            return CLASSIFICATION
        return task

    @cached_property
    def ending(self) -> Ending:
        classifies, log = self.task == CLASSIFICATION, self.record.link == "exp"
        return self.prepared.ending(self.record.output, classifies, log)

    @property
    def classes(self) -> Array | None:
        """The label of each score, if the graph or the record gives them."""
        if self.new_head or self.task != CLASSIFICATION or self.record.reads_tokens:
            return None
        known = self.record.labels if self.ending.classes is None else self.ending.classes
        if known is None:
            return None
        return np.append(known, self.new_labels) if self.new_labels else np.asarray(known)

    @property
    def hides_labels(self) -> bool:
        """Whether only the record has the labels. The estimator then gets their positions."""
        return self.classes is not None and self.ending.classes is None

    @cached_property
    def categories(self) -> dict[str, list[Any]]:
        """The values that an input must be among, if it goes straight to a strict encoder."""
        inputs = {self.prepared.tensor(name): name for name in self.prepared.inputs}
        found = {}
        for value in self.prepared.tensors.values():
            encoder = value.made_by("ai.onnx.ml::OneHotEncoder")
            if encoder is None or encoder.get("zeros") != 0:
                continue
            encoded = look_past(encoder.input, "Gather", "Identity", "Reshape")
            if encoded in inputs and (encoded.shape or ())[1:] == (1,):
                found[inputs[encoded]] = encoder.get("cats_strings") or encoder["cats_int64s"]
        return found

    @cached_property
    def vocabularies(self) -> Vocabularies:
        return find_vocabularies(self.prepared)

    @property
    def takes_empty_rows(self) -> bool:
        """Whether the model reads categories, and has a result for a row that lacks every value."""
        columns = [words for each in self.vocabularies.values() for words in each]
        only_text = len(self.vocabularies) == len(self.prepared.inputs)
        fills_text = bool(columns) and all(words and words.missing is not None for words in columns)
        return fills_text and (only_text or self.prepared.allows_nan)

    def coding(self, source: OnnxSource) -> Coding:
        """Work out how scores turn into predictions, when there are no targets to tell."""
        record, shape = self.record, source.batching.row_shape
        if isinstance(record.loss, CTCLearningLoss):
            return frame_coding(source, record.loss.blank)
        by_position = sum(size > 1 for size in shape) > 1
        if record.link is not None:
            coding = Coding(None, record.rank, record.indicators, record.class_axis)
        elif self.task != CLASSIFICATION:
            coding = Coding(None, len(shape) + 1 if by_position else 1)
        elif self._ends_in_separate_chances and math.prod(shape) > 1:
            coding = Coding(None, len(shape) + 1, indicators=True)
        elif by_position:  # Images have their classes first, and sequences have them last.
            axis = source.class_axis or (1 if len(shape) > 2 else -1)
            coding = Coding(None, len(shape), class_axis=axis)
        else:
            coding = Coding(None, 1)
        if self.task != CLASSIFICATION:
            return coding
        has_class_axis = coding.rank > 1 and not coding.indicators
        width = max(2, (0, *shape)[coding.class_axis] if has_class_axis else math.prod(shape))
        labels = np.arange(width) if self.classes is None or coding.indicators else self.classes
        if len(labels) != width:
            raise ValueError(f"The model has {len(labels)} labels but {width} scores for each row.")
        return replace(coding, labels=labels)

    @property
    def _ends_in_separate_chances(self) -> bool:
        """Whether the graph ends in a sigmoid, and does not go on to choose one class."""
        ending = self.ending
        return ending.link == "logistic" and ending.class_axis is None and ending.classes is None

    def settings(self, **parameters: Any) -> Settings:
        """Check the estimator's `parameters` for this model, and fill in the defaults."""
        refuse_ctc(parameters.get("learning_loss", self.record.loss))
        kind = {CLASSIFICATION: OrtClassifier, REGRESSION: OrtRegressor, None: Estimator}[self.task]
        parameters |= {"output": self.record.output, "constant_inputs": self.record.constant_inputs}
        return Settings.of(kind(self.prepared.skeleton, **parameters))
