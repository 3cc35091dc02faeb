"""Decide in a first fit what y is to a model: values, labels, or probabilities of labels."""

import math
from dataclasses import replace
from typing import Any

from onnxtrain.data.soft_labels import classes_of, is_one_hot, is_soft
from onnxtrain.data.targets import (
    Coding,
    Outputs,
    outputs_for,
    outputs_for_soft,
    sizes_match,
)
from onnxtrain.errors import listed, warn
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array
from onnxtrain.learning import BaseLearningLoss, NegLogLearningLoss
from onnxtrain.learning.base import check_number
from onnxtrain.learning.losses import is_ours
from onnxtrain.model.extension import column_numbers
from onnxtrain.model.onnx.endings.channels import likely_channel_axis
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.recorded import recorded_labels
from onnxtrain.model.onnx.source import OnnxSource


def coding_of(outputs: Outputs) -> Coding:
    return Coding(outputs.classes, outputs.rank, outputs.multilabel)


def value_coding(loss: BaseLearningLoss | None, y: Array, shape: tuple[int, ...]) -> Coding:
    """Make the coding of a regressor whose scores for a row have this `shape`."""
    own = loss is not None and not is_ours(loss)
    return Coding(None, y.ndim, own_shape=own and not sizes_match(y.shape[1:], shape))


def class_coding(
    settings: Settings, y: Array, classes: Any, separate: bool, source: OnnxSource
) -> Coding:
    """Match a classifier's hard or soft labels to the model's scores."""
    shape, known, axis = source.batching.row_shape, source.classes, source.class_axis
    # Then the shape of y cannot tell the classes from the positions.
    if square := len(shape) > 1 and len(set(shape)) == 1:
        axis = shown_class_axis(source)
    if y[:1].size == math.prod(shape):
        soft = not separate and _holds_probabilities(settings, y)
    else:  # A single score has two classes, and head="extend" may be about to add some.
        soft = is_soft(y) or (len(shape) == 1 and _holds_probabilities(settings, y))
    if known is None and (soft or not is_soft(y)):
        known = recorded_labels(source.model, None if soft else y, classes, shape, settings.extends)
    if known is None and settings.extends and y.ndim - soft == max(len(shape), 1):
        hard = classes_of(y, classes) if soft else y
        known = column_numbers(shape[-1] if hard.ndim > 1 else math.prod(shape), hard, classes)
    coding = (Coding.for_soft if soft else Coding.for_classifier)(y, shape, known, classes, axis)
    if square and axis is None and coding.by_index and coding.rank > 1:
        warn_of_guess(coding, source)
    return coding


def shown_class_axis(source: OnnxSource) -> int | None:
    """Give the axis of the classes: a Softmax's, or else the one that the layers show."""
    if source.class_axis is not None:
        return source.class_axis or -1
    rows = source.batching.axis
    axis = likely_channel_axis(source.model.tensor(source.batching.scores), rows)
    return axis or (-1 if rows else None)  # A recurrent layer puts the positions ahead of the rows.


def warn_of_guess(coding: Coding, source: OnnxSource) -> None:
    warn(
        f"A row's scores have shape {list(source.batching.row_shape)}, and the file does not show "
        f"which axis holds the classes. The {'last' if coding.class_axis == -1 else 'first'} is "
        "taken. To choose, end the model in a Softmax or LogSoftmax over its classes."
    )


def check_indicator_names(source: OnnxSource, names: list[str] | None) -> None:
    """Refuse columns of 0 and 1 that name the model's classes in another order than its own."""
    known = source.classes
    if known is None:
        known = recorded_labels(source.model, None, None, source.batching.row_shape, False)
    if names and known is not None and set(names) == set(known) and names != known.tolist():
        raise ValueError(
            f"The columns of y are {listed(names)}, but the model's are {listed(known)}. Put them "
            "in that order, or pass a label for each row."
        )


def new_outputs(
    settings: Settings,
    y: Array,
    classifies: bool,
    classes: Any,
    separate: bool,
    per_position: bool = False,
) -> Outputs:
    """Describe a new last layer. With `separate`, soft labels do not exclude each other."""
    if classifies and not per_position and _holds_probabilities(settings, y):
        return outputs_for_soft(y, classes, separate)
    outputs = outputs_for(y, classifies, classes, per_position)
    if classifies or settings.loss is None or settings.loss.n_outputs is None:
        return outputs
    check_number(settings.loss, "n_outputs", 1, integer=True)
    return replace(outputs, width=settings.loss.n_outputs)


def has_separate_labels(ending: Ending, loss: BaseLearningLoss | None) -> bool:
    """Tell whether each of a model's scores is about a label of its own."""
    if ending.link == "identity":
        return is_ovr(loss) and ending.classes is None
    chooses = ending.normalizes or ending.class_axis is not None or ending.classes is not None
    return ending.link != "softmax" and not chooses


def is_ovr(loss: BaseLearningLoss | None) -> bool:
    return isinstance(loss, NegLogLearningLoss) and loss.multi_class == "ovr"


def _holds_probabilities(settings: Settings, y: Array) -> bool:
    """Tell soft labels from hard ones. A loader's one-hot rows may be followed by mixed ones."""
    return is_soft(y) or (settings.streamed and is_one_hot(y))
