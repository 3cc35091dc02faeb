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
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array
from onnxtrain.learning import BaseLearningLoss, NegLogLearningLoss
from onnxtrain.learning.base import check_number
from onnxtrain.learning.losses import is_ours
from onnxtrain.model.extension import column_numbers
from onnxtrain.model.onnx.edits.site import has_channels_first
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
    if axis is None and len(shape) > 1 and len(set(shape)) == 1:  # The shape of y cannot tell.
        axis = likely_class_axis(source)
    if y[:1].size == math.prod(shape):
        soft = not separate and _holds_probabilities(settings, y)
    else:  # A single score has two classes, and head="extend" may be about to add some.
        soft = is_soft(y) or (len(shape) == 1 and _holds_probabilities(settings, y))
    if known is None and (soft or not is_soft(y)):
        known = recorded_labels(source.model, None if soft else y, classes, shape, settings.extends)
    if known is None and settings.extends and y.ndim - soft == max(len(shape), 1):
        hard = classes_of(y, classes) if soft else y
        known = column_numbers(shape[-1] if hard.ndim > 1 else math.prod(shape), hard, classes)
    return (Coding.for_soft if soft else Coding.for_classifier)(y, shape, known, classes, axis)


def likely_class_axis(source: OnnxSource) -> int | None:
    """Tell whether plain scores have their classes ahead of the positions (1) or last (-1).

    The number of classes is not free, and the last layer shows where it puts its results.
    """
    scores = source.model.tensor(source.batching.scores)
    free = [isinstance(size, str) for size in scores.shape or ()][1:]
    if source.batching.axis or len(free) < 2:
        return None
    first = free[-1] if free[0] != free[-1] else has_channels_first(scores)
    return None if first is None else 1 if first else -1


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
