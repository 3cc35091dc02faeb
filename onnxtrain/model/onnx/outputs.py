"""Read how a graph ends, to find the scores behind its probabilities and labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Op, Tensors, Value, ops_behind
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import UNKNOWN, is_float, look_past

_EXTRACT = "ai.onnx.ml::ArrayFeatureExtractor"


@dataclass(frozen=True)
class Ending:
    """The tensor that a loss should read, and what the model does with it."""

    scores: Value
    link: Link = "identity"
    classifies: bool = False
    classes: Array | None = None
    class_axis: int | None = None
    #: Whether the label is the class with the highest clipped score.
    clips: bool = False


def read_ending(output: Value) -> Ending:
    """Walk back from an output, through whatever turns scores into probabilities or labels."""
    found = pending = Ending(output)
    while (op := pending.scores.op) is not None:
        if (skipped := _skip(op, pending)) is not None:
            pending = skipped  # This counts only if something decisive lies behind it.
        elif (passed := _pass(op, pending)) is not None:
            found = pending = replace(passed, classifies=True)
        else:
            break
    return found


def _skip(op: Op, ending: Ending) -> Ending | None:
    if ending.link != "identity" or ending.class_axis not in (None, 1, -1):
        return None
    if op.kind in RESHAPES or (op.kind == _EXTRACT and op.inputs[1].constant is not None):
        return replace(ending, scores=op.input)
    if op.kind in ("Gather", _EXTRACT) and op.input.constant is not None:
        return replace(ending, scores=op.inputs[1], classes=op.input.constant.ravel())
    if (table := _label_table(op)) is not None:
        return replace(ending, scores=op.input, classes=table)
    if op.kind == "Div" and _softmax_axis(op) is None and (part := _normalized(op)) is not None:
        return replace(ending, scores=part)
    if op.kind == "Transpose" and op.input.made_by("Softmax", "LogSoftmax"):
        return replace(ending, scores=op.input)
    return None


def _pass(op: Op, ending: Ending) -> Ending | None:
    if op.kind == "Concat" and ending.link != "softmax" and _is_two_sided(op):
        return replace(ending, scores=op.inputs[1])
    if ending.link != "identity":
        return None
    if op.kind == "ai.onnx.ml::ZipMap":
        labels = op.get("classlabels_strings") or op["classlabels_int64s"]
        cast = op.input.made_by("Cast")  # It takes only float32.
        return replace(ending, scores=(cast or op).input, classes=_labels(labels))
    if op.kind == "ArgMax":
        return replace(ending, scores=op.input, class_axis=op["axis"])
    if op.kind == "ai.onnx.ml::Binarizer" or (
        op.kind == "Greater" and op.inputs[1].scalar in (0, 0.5)
    ):
        return replace(ending, scores=op.input)
    if op.kind in ("Softmax", "LogSoftmax"):
        return replace(ending, scores=op.input, link="softmax", class_axis=op["axis"])
    if (axis := _softmax_axis(op)) is not None and (exp := op.input.op):
        return replace(ending, scores=exp.input, link="softmax", class_axis=axis)
    if (logits := _logistic_input(op)) is not None:
        return replace(ending, scores=logits, link="logistic")
    # Modified Huber's probability is (clip(z, -1, 1) + 1) / 2.
    shifted = _plus_one(op.input) if op.kind == "Div" and _number(op.inputs[1]) == 2 else None
    if shifted is not None and (clip := shifted.made_by("Clip")):
        return replace(ending, scores=clip.input, link="clipped")
    return None


def _number(value: Value) -> float | None:
    single = value.constant is not None and value.constant.size == 1 and is_float(value.dtype)
    return value.constant.item() if single and value.constant is not None else None


def _plus_one(value: Value) -> Value | None:
    if add := value.made_by("Add"):
        for a, b in (add.inputs, add.inputs[::-1]):
            if _number(b) == 1:
                return a
    return None


def _negated(value: Value) -> Value | None:
    op = value.made_by("Neg", "Mul")
    return op.input if op and (op.kind == "Neg" or _number(op.inputs[1]) == -1) else None


def _logistic_input(op: Op) -> Value | None:
    if op.kind == "Sigmoid":
        return op.input
    if op.kind == "Reciprocal" or (op.kind == "Div" and _number(op.input) == 1):
        exponential = _plus_one(op.inputs[-1])
        if exponential is not None and (exp := exponential.made_by("Exp")):
            return _negated(exp.input)
    return None


def _softmax_axis(op: Op) -> int | None:
    """Find the axis of the sum, if this is ``exp(z) / Σexp(z)``, as JAX writes a softmax."""
    if op.kind != "Div" or not op.input.made_by("Exp"):
        return None
    summed = look_past(op.inputs[1], "Expand", *RESHAPES).made_by("ReduceSum")
    if summed is None or summed.input is not op.input or (axes := summed.optional(1)) is None:
        return None
    return axes.constant.item() if axes.constant is not None and axes.constant.size == 1 else None


def _is_two_sided(concat: Op) -> bool:
    """Tell whether the columns are ``-z, z`` or ``1 - p, p``."""
    if len(concat.inputs) != 2:
        return False
    left, right = concat.inputs
    rest = left.made_by("Sub")
    complement = rest is not None and _number(rest.input) == 1 and rest.inputs[1] is right
    return complement or _negated(left) is right


def _normalized(division: Op) -> Value | None:
    """Find `p`, if this is ``p / Σp``, with or without a guard against a sum of zero."""
    part = division.input
    if (guard := part.made_by("Add")) and guard.inputs[1].made_by("Cast"):
        part = guard.input
    between = ops_behind([division.inputs[1]], stop={part})
    plain = {"Abs", "Add", "Cast", "Equal", "Mul", "Not", "ReduceL1", "ReduceSum"}
    kinds = {op.kind for op in between}
    return part if kinds <= plain and kinds & {"ReduceL1", "ReduceSum"} else None


def _label_table(op: Op) -> Array | None:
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


def class_scores(outputs: Tensors, chosen: Value | None) -> Ending:
    """Find the ending to classify with: that of `chosen`, or the only one among the outputs."""
    endings = {name: read_ending(value) for name, value in outputs.items()}
    if chosen is None:
        # Labels may be taken ahead of the activation, and so know less about the same scores.
        classifying = {name: e.scores for name, e in endings.items() if e.classifies}
        scores = _only(classifying or {name: e.scores for name, e in endings.items()})
        own = []
    else:
        own = [read_ending(chosen)]
        scores = own[0].scores
    same = [ending for ending in (*own, *endings.values()) if ending.scores is scores]
    return Ending(
        scores,
        next((e.link for e in same if e.link != "identity"), "identity"),
        any(e.classifies for e in same),
        next((e.classes for e in same if e.classes is not None), None),
        next((e.class_axis for e in same if e.class_axis is not None), None),
        any(e.link == "clipped" and e.class_axis is not None for e in same),
    )


def regression_output(outputs: Tensors, chosen: Value | None, log: bool) -> Ending:
    """Find the ending to regress with. With `log`, the loss reads the input of a final Exp."""
    scores = _only({name: unzipped(y) for name, y in outputs.items()}) if chosen is None else chosen
    if not log:
        return Ending(scores)
    if exp := look_past(scores, *RESHAPES).made_by("Exp"):
        return Ending(exp.input, "exp")
    if chosen is not None and chosen not in outputs.values():
        return Ending(chosen, "exp")
    raise ValueError(
        "The Poisson loss reads the logarithm of the mean, so the model must end in Exp. "
        "If another tensor holds that logarithm, name it with output=."
    )


def _only(candidates: Tensors) -> Value:
    floats = {n: v for n, v in candidates.items() if is_float(v.dtype) or v.dtype == UNKNOWN}
    # Where one candidate is computed from another, as a softmax from its logits, take the first.
    distinct = set(floats.values())
    later = {
        v for v in distinct if v.made_by("Concat") and distinct & set(v.op.inputs if v.op else ())
    }
    if len(distinct - later) == 1:
        return (distinct - later).pop()
    if "logits" in floats:
        return floats["logits"]
    if not floats:
        raise UnsupportedModelError(
            f"No float scores were found behind the outputs {list(candidates)}. "
            "Name the tensor that the loss should read with output=."
        )
    raise ValueError(f"The model has several outputs, {list(floats)}. Choose one with output=.")


def unzipped(output: Value) -> Value:
    """Give the probabilities behind a ZipMap, and any other tensor as it is."""
    return look_past(output, "ai.onnx.ml::ZipMap")
