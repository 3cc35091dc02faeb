"""Read how a graph ends, to find the scores behind its probabilities and labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Op, Value, ops_behind
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import is_float, look_past
from onnxtrain.model.onnx.endings.probabilities import distribution_axis, holds_probabilities

_EXTRACT, _BINARIZER = "ai.onnx.ml::ArrayFeatureExtractor", "ai.onnx.ml::Binarizer"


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
    #: Whether `scores` already holds probabilities, so that the link must be inverted.
    wrapped: bool = False
    #: The probabilities that the model gives, if any, and whether it makes them sum to 1.
    probabilities: Value | None = None
    normalizes: bool | None = None
    #: Whether the model gives those another shape than the scores have.
    rearranged: bool = False
    #: The tensor in which the model picks a class, and whether that is simply the best score's.
    decision: Value | None = None
    picks_the_best: bool = True

    def taken_as_given(self) -> "Ending":
        """Read the probabilities one by one. That suits any, whatever axis they sum to 1 along."""
        if self.probabilities is None:
            raise UnsupportedModelError(
                f"The model's LogSoftmax of {self.scores.name!r} does not run over the classes of "
                "y. Check the shape of y, or name another tensor with output=."
            )
        scores = self.probabilities
        changes: dict[str, Any] = {"link": "logistic", "class_axis": None, "normalizes": False}
        return replace(self, scores=scores, wrapped=True, picks_the_best=False, **changes)


def read_ending(output: Value) -> Ending:
    """Walk back from an output, through whatever turns scores into probabilities or labels."""
    if zipped := look_past(output, *RESHAPES).made_by("ai.onnx.ml::ZipMap"):
        labels = zipped.get("classlabels_strings") or zipped["classlabels_int64s"]
        cast = zipped.input.made_by("Cast")  # It takes only float32.
        ending = _read_link((cast or zipped).input)
        return replace(ending, classifies=True, classes=_labels(labels))
    decision, classes = _read_label(output)
    if decision is None:
        return _read_link(output)
    ending = replace(_read_link(decision.input), classes=classes, decision=decision.output)
    if decision.kind != "ArgMax":
        logistic = ending.link != "softmax" and ending.probabilities is decision.input
        middle = 0 if ending.link == "identity" else 0.5 if logistic else None
        usual = _threshold(decision) == middle and decision.kind in ("Greater", _BINARIZER)
        # A regressor may well compare its prediction with some other number.
        classifies = ending.classifies or ending.wrapped or _threshold(decision) in (0, 0.5)
        return replace(ending, classifies=classifies, picks_the_best=usual)
    axis, own = decision["axis"], ending.class_axis
    if own is None and (axis in (1, -1) or ending.scores.shape == decision.input.shape):
        own = axis
    same = own is not None and _from_the_end(decision.input, axis) == _from_the_end(
        ending.scores, own
    )
    usual = same and not decision["select_last_index"]
    clips = ending.link == "clipped"
    return replace(ending, classifies=True, class_axis=own, clips=clips, picks_the_best=usual)


def _from_the_end(x: Value, axis: int) -> int:
    return axis if axis < 0 else axis - (2 if x.shape is None else x.rank)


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
        value = op.inputs[op.kind in ("Gather", _EXTRACT)]
    return None, None


def _threshold(op: Op) -> float | None:
    if op.kind == "Round":
        return 0.5 if holds_probabilities(op.input) else None
    if op.kind == _BINARIZER:
        return float(op["threshold"])
    return _number(op.inputs[1]) if op.kind in ("Greater", "GreaterOrEqual") else None


def _read_link(output: Value) -> Ending:
    """Find the scores from which `output` is computed, exactly, by one of the usual links."""
    ending, value = Ending(output, probabilities=output), output
    while (op := value.op) is not None:
        if op.kind in RESHAPES:
            if ending.class_axis is not None and _changes_rank(op):
                break  # Behind this, the classes are on another axis.
            value = op.input  # This counts only if something decisive lies behind it.
            continue
        ending = replace(ending, rearranged=ending.rearranged or value.shape != output.shape)
        if op.kind == "Transpose" and not ending.normalizes:
            behind = _read_link(op.input)
            logged = behind.probabilities is not op.input
            if behind.link == "identity" or not _keeps_positions(op, behind, logged):
                break
            given = behind.probabilities if logged else ending.probabilities
            classifies = ending.classifies or behind.classifies
            return replace(behind, classifies=classifies, probabilities=given, rearranged=True)
        if (linked := _linked(op, ending)) is not None:
            pair = linked.scores.op if linked.link != "softmax" else None
            if pair and pair.kind == "Concat" and _is_two_sided(pair):
                linked = replace(linked, scores=pair.inputs[1])
            return replace(linked, classifies=True)
        if op.kind == "Log" and holds_probabilities(op.input):
            value, ending = op.input, replace(ending, probabilities=op.input)
        elif (normalized := _normalized(op)) and holds_probabilities(normalized[0]):
            value, ending = (
                normalized[0],
                replace(ending, normalizes=True, class_axis=normalized[1]),
            )
        elif (pair := _pair_of_columns(op)) is not None:
            axis = None if _from_the_end(pair.output, pair["axis"]) == -1 else pair["axis"]
            value, ending = pair.inputs[1], replace(ending, classifies=True, class_axis=axis)
        else:
            break
        ending = replace(ending, scores=value)
    if not holds_probabilities(ending.scores):
        return Ending(ending.scores, classifies=ending.classifies, class_axis=ending.class_axis)
    rivals, axis = distribution_axis(ending.scores)
    return replace(
        ending,
        link="softmax" if rivals else "logistic",
        class_axis=axis if ending.class_axis is None else ending.class_axis,
        wrapped=True,
        normalizes=bool(ending.normalizes),
    )


def _changes_rank(op: Op) -> bool:
    before, after = op.input.shape, op.output.shape
    return before is not None and after is not None and len(before) != len(after)


def _linked(op: Op, ending: Ending) -> Ending | None:
    softmax = replace(ending, link="softmax", normalizes=True)
    if op.kind in ("Softmax", "LogSoftmax"):
        given = ending.probabilities if op.kind == "Softmax" else None
        return replace(softmax, scores=op.input, class_axis=op["axis"], probabilities=given)
    if (axis := _softmax_axis(op)) is not None and (exp := op.input.op):
        return replace(softmax, scores=exp.input, class_axis=axis)
    separate = replace(ending, normalizes=bool(ending.normalizes))
    if (logits := _logistic_input(op)) is not None:
        return replace(separate, scores=logits, link="logistic")
    # Modified Huber's probability is (clip(z, -1, 1) + 1) / 2.
    shifted = _plus_one(op.input) if op.kind == "Div" and _number(op.inputs[1]) == 2 else None
    clip = None if shifted is None else shifted.made_by("Clip")
    if clip and [*map(_number, clip.inputs[1:])] == [-1, 1]:
        return replace(separate, scores=clip.input, link="clipped")
    return None


def _keeps_positions(transpose: Op, ending: Ending, logged: bool) -> bool:
    """Tell whether the axes that hold neither rows nor classes are sure to keep their order."""
    perm = transpose.get("perm") or range(len(transpose.input.shape or "???"))[::-1]
    if len(perm) < 3 or ending.class_axis is None:
        return len(perm) < 3 + logged  # Logarithms cannot be taken as they are given.
    others = [axis for axis in perm if axis != ending.class_axis % len(perm)]
    return len(perm) == 3 or (others == sorted(others) and not ending.rearranged)


def _pair_of_columns(op: Op) -> Op | None:
    """Find the Concat, if this is ``-z, z`` or ``1 - z, z``, or the second of those columns."""
    if op.kind == _EXTRACT and (index := op.inputs[1].constant) is not None:
        pair = op.input.made_by("Concat") if index.ravel().tolist() == [1] else None
        return pair and _pair_of_columns(pair)
    return op if op.kind == "Concat" and _is_two_sided(op) else None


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
    shape = concat.input.shape
    width = shape[concat["axis"]] if shape else ""
    last = _from_the_end(concat.output, concat["axis"]) == -1
    if len(concat.inputs) != 2 or not (width == 1 or (last and isinstance(width, str))):
        return False
    left, right = concat.inputs
    rest = left.made_by("Sub")
    complement = rest is not None and _number(rest.input) == 1 and rest.inputs[1] is right
    return complement or _negated(left) is right


def _normalized(op: Op) -> tuple[Value, int] | None:
    """Find `p` and the axis, if this is ``p / Σp``, with or without a guard against 0/0."""
    if op.kind == "LpNormalization":
        return (op.input, op["axis"]) if op["p"] == 1 else None
    if op.kind != "Div":
        return None
    part = op.input
    if (guard := part.made_by("Add")) and guard.inputs[1].made_by("Cast"):
        part = guard.input
    between = ops_behind([op.inputs[1]], stop={part})
    sums = [each for each in between if each.kind in ("ReduceL1", "ReduceSum")]
    if len(sums) != 1 or not all(_only_guards(each) for each in between if each is not sums[0]):
        return None
    (total,) = sums
    axes = total.inputs[-1].constant if len(total.inputs) > 1 and total["keepdims"] else None
    whole = axes is not None and axes.size == 1 and look_past(total.input, "Abs") is part
    return (part, axes.item()) if whole and axes is not None else None


def _only_guards(op: Op) -> bool:
    """Tell whether `op` may be part of a term that changes a sum only where that is about 0."""
    if op.kind == "Mul":
        return any(x.made_by("Cast") for x in op.inputs)
    if op.kind == "Add":
        return all(x.constant is None or abs(x.constant).max() <= 1e-6 for x in op.inputs)
    return op.kind in ("Abs", "Cast", "Equal", "Not")


def _label_table(op: Op) -> Array | None:
    """Find the label for each index, if `op` looks them up."""
    if op.kind in ("Gather", _EXTRACT):
        table = op.input.constant
        return (
            table.ravel() if table is not None and table.size == max(table.shape or [0]) else None
        )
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
