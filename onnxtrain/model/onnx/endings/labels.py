"""Read an output from its end: any label that it picks, and then the link behind that."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from onnxtrain.graph import Array, Op, Value
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import is_float, look_past
from onnxtrain.model.onnx.endings.formulas import EXTRACT, from_the_end, number_in
from onnxtrain.model.onnx.endings.links import Ending, read_link
from onnxtrain.model.onnx.endings.probabilities import holds_probabilities

_BINARIZER = "ai.onnx.ml::Binarizer"


def read_ending(output: Value) -> Ending:
    """Walk back from an output, through whatever turns scores into probabilities or labels."""
    if zipped := look_past(output, *RESHAPES).made_by("ai.onnx.ml::ZipMap"):
        labels = zipped.get("classlabels_strings") or zipped["classlabels_int64s"]
        cast = zipped.input.made_by("Cast")  # It takes only float32.
        ending = read_link((cast or zipped).input)
        return replace(ending, classifies=True, classes=_labels(labels))
    decision, classes = _read_label(output)
    if decision is None:
        return read_link(output)
    ending = replace(read_link(decision.input), classes=classes, decision=decision.output)
    if decision.kind != "ArgMax":
        logistic = ending.probabilities is decision.input and not ending.normalizes
        middle = 0 if ending.link == "identity" else 0.5 if logistic else None
        usual = _threshold(decision) == middle and decision.kind in ("Greater", _BINARIZER)
        # A regressor may well compare its prediction with some other number.
        classifies = (
            ending.classifies or ending.link != "identity" or _threshold(decision) in (0, 0.5)
        )
        return replace(ending, classifies=classifies, picks_the_best=usual)
    axis, own = decision["axis"], ending.class_axis
    if own is None and (axis in (1, -1) or ending.scores.shape == decision.input.shape):
        own = axis
    picked = from_the_end(decision.input, axis)
    same = own is not None and picked == from_the_end(ending.scores, own)
    usual = same and ending.picks_the_best and not decision["select_last_index"]
    clips = ending.link == "clipped"
    return replace(ending, classifies=True, class_axis=own, clips=clips, picks_the_best=usual)


def _read_label(output: Value) -> tuple[Op | None, Array | None]:
    """Find the operator that picks a class, if `output` is a label, and any table of labels."""
    value, classes = output, None
    while (op := look_past(value, *RESHAPES).op) is not None:
        if op.kind == "ArgMax" or _threshold(op) is not None:
            return op, classes
        if (table := _label_table(op)) is None:
            break
        # Of two tables in a row, the inner one gives the indices into the outer.
        classes = table if classes is None else classes[table.astype(int)]
        value = op.inputs[op.kind in ("Gather", EXTRACT)]
    return None, None


def _threshold(op: Op) -> float | None:
    if op.kind == "Round":
        return 0.5 if holds_probabilities(op.input) else None
    if op.kind == _BINARIZER:
        return float(op["threshold"])
    if op.kind not in ("Greater", "GreaterOrEqual") or op.inputs[1].constant is None:
        return None
    number = number_in(op.inputs[1])
    # A threshold for each class is no one number.
    return math.nan if number is None and is_float(op.input.dtype) else number


def _label_table(op: Op) -> Array | None:
    """Find the label for each index, if `op` looks them up."""
    if op.kind in ("Gather", EXTRACT):
        table = op.input.constant
        return None if table is None or table.squeeze().ndim != 1 else table.ravel()
    if op.kind == "Where":
        sides = [x.constant.ravel() for x in op.inputs[:0:-1] if x.constant is not None]
        return np.concatenate(sides) if [side.size for side in sides] == [1, 1] else None
    if op.kind == "ai.onnx.ml::LabelEncoder":
        keys, labels = op.get("keys_int64s"), op.get("values_strings") or op.get("values_int64s")
    elif op.kind == "ai.onnx.ml::CategoryMapper":
        keys, labels = op.get("cats_int64s"), op.get("cats_strings")
    else:
        return None
    if not keys or not labels or sorted(keys) != list(range(len(keys))):
        return None
    return _labels(labels)[np.argsort(keys)]


def _labels(labels: list[Any]) -> Array:
    return np.array(labels, object if isinstance(labels[0], str) else np.int64)
