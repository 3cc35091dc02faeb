"""Recognize the formulas in which exporters spell out a softmax, a sigmoid and the like."""

from onnxtrain.graph import Op, Value, ops_behind
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import is_float, look_past

EXTRACT = "ai.onnx.ml::ArrayFeatureExtractor"


def from_the_end(x: Value, axis: int) -> int:
    return axis if axis < 0 else axis - (2 if x.shape is None else x.rank)


def number_in(value: Value) -> float | None:
    single = value.constant is not None and value.constant.size == 1 and is_float(value.dtype)
    return value.constant.item() if single and value.constant is not None else None


def plus_one(value: Value) -> Value | None:
    if add := value.made_by("Add"):
        for a, b in (add.inputs, add.inputs[::-1]):
            if number_in(b) == 1:
                return a
    return None


def _negated(value: Value) -> Value | None:
    op = value.made_by("Neg", "Mul")
    return op.input if op and (op.kind == "Neg" or number_in(op.inputs[1]) == -1) else None


def logistic_input(op: Op) -> Value | None:
    if op.kind == "Sigmoid":
        return op.input
    if op.kind == "Div" and (exp := op.input.made_by("Exp")) and plus_one(op.inputs[1]) is op.input:
        return exp.input
    if op.kind == "Reciprocal" or (op.kind == "Div" and number_in(op.input) == 1):
        exponential = plus_one(op.inputs[-1])
        if exponential is not None and (exp := exponential.made_by("Exp")):
            return _negated(exp.input)
    return None


def softmax_axis(op: Op) -> int | None:
    """Find the axis of the sum, if this is ``exp(z) / Σexp(z)``, as JAX writes a softmax."""
    if op.kind != "Div" or not op.input.made_by("Exp"):
        return None
    summed = look_past(op.inputs[1], "Expand", *RESHAPES).made_by("ReduceSum")
    if summed is None or summed.input is not op.input or (axes := summed.optional(1)) is None:
        return None
    return axes.constant.item() if axes.constant is not None and axes.constant.size == 1 else None


def pair_of_columns(op: Op) -> Op | None:
    """Find the Concat, if this is ``-z, z`` or ``1 - z, z``, or the second of those columns."""
    if op.kind == EXTRACT and (index := op.inputs[1].constant) is not None:
        pair = op.input.made_by("Concat") if index.ravel().tolist() == [1] else None
        return pair and pair_of_columns(pair)
    return op if op.kind == "Concat" and is_two_sided(op) else None


def is_two_sided(concat: Op) -> bool:
    """Tell whether the columns are ``-z, z`` or ``1 - p, p``."""
    shape = concat.input.shape
    width = shape[concat["axis"]] if shape else ""
    last = from_the_end(concat.output, concat["axis"]) == -1
    if len(concat.inputs) != 2 or not (width == 1 or (last and isinstance(width, str))):
        return False
    return is_complement(concat) or _negated(concat.input) is concat.inputs[1]


def is_complement(concat: Op) -> bool:
    rest = concat.input.made_by("Sub")
    return rest is not None and number_in(rest.input) == 1 and rest.inputs[1] is concat.inputs[1]


def normalized_part(op: Op) -> tuple[Value, int] | None:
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
