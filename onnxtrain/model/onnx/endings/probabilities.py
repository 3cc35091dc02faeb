"""Recognize a tensor that holds probabilities, whatever computes them, and recover its scores."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from onnxtrain.data.targets import Link
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.importer.domains.quantized import unrounded_probabilities
from onnxtrain.graph.schemas import ELEMENTWISE, RESHAPES
from onnxtrain.graph.values import is_float, look_past
from onnxtrain.model.onnx.endings.formulas import EXTRACT

_Bounds: TypeAlias = tuple[float, float]
_ANY = (-math.inf, math.inf)
_RANGES: dict[str, _Bounds] = {
    **dict.fromkeys(["Sigmoid", "HardSigmoid", "Softmax", "Hardmax"], (0, 1)),
    **dict.fromkeys(["Tanh", "Erf", "Softsign", "Sin", "Cos"], (-1, 1)),
    **dict.fromkeys(["Softplus", "ReduceL1"], (0, math.inf)),
    "LogSoftmax": (-math.inf, 0),
}
# These only move the elements of their first input, or of all for Concat.
_MOVES = frozenset({
    *RESHAPES, "Concat", "DepthToSpace", "Expand", "Gather", "Slice", "Tile", "Transpose",
    EXTRACT,
})  # fmt: skip
_SELECTS = frozenset({"Concat", "Gather", "Slice", "Split", EXTRACT})
# These stay between the least and the greatest element of their first input.
_AVERAGES = frozenset({
    "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin",
    "Split",
})  # fmt: skip
_SQUASHING = ("Exp", "HardSigmoid", "LogSoftmax", "Sigmoid", "Softmax")
_WEIGHTLESS = (
    ELEMENTWISE
    | _MOVES
    | _AVERAGES
    | {"AveragePool", "If", "LpNormalization", "Mean", "Pad", "Resize"}
)
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
# No ending is longer than this, and a body can be deeper than Python's stack.
_DEPTH = 24


def holds_probabilities(value: Value) -> bool:
    """Tell whether the operators alone keep `value` between 0 and 1."""
    if value.constant is not None or not (is_float(value.dtype) or value.shape is None):
        return False
    low, high = _bounds(value)
    return low >= -1e-6 and high <= 1 + 1e-6


def _bounds(value: Value) -> _Bounds:
    @functools.cache
    def of(x: Value, depth: int) -> _Bounds:
        x = unrounded_probabilities(x)
        if x.constant is not None and x.constant.size and x.dtype.kind in "biuf":
            return float(x.constant.min()), float(x.constant.max())
        if x.dtype.kind == "b":
            return 0, 1
        if x.op is None or depth > _DEPTH:
            return _ANY
        if x.op.kind == "If":
            lows, highs = zip(*(of(y, depth + 1) for y in _branches(x)), strict=True)
            return min(lows), max(highs)
        low, high = _bounds_after(x.op, lambda index: of(x.op.inputs[index], depth + 1))  # type: ignore[union-attr]
        return (low, high) if low <= high else _ANY

    return of(value, 0)


def _branches(value: Value) -> list[Value]:
    """List what each branch gives for an output of If."""
    op = value.op
    return [body.outputs[op.outputs.index(value)] for body in op.bodies] if op else []


def _bounds_after(op: Op, of: Callable[[int], _Bounds]) -> _Bounds:
    kind, every = op.kind, range(len(op.inputs))
    if kind in _RANGES:
        return _RANGES[kind]
    if kind in ("Concat", "Mean", "Where"):
        lows, highs = zip(*map(of, every[kind == "Where" :]), strict=True)
        return min(lows), max(highs)
    if kind in _MOVES or kind in _AVERAGES or (kind == "Resize" and op["mode"] != "cubic"):
        return of(0)
    if kind in ("AveragePool", "Pad"):  # Padding counts as zeros, unless it has a value.
        lows, highs = zip(of(0), of(2) if op.optional(2) is not None else (0, 0), strict=True)
        return min(lows), max(highs)
    if kind in ("ReduceSum", "ReduceL2", "ReduceSumSquare"):
        return (0, math.inf) if kind != "ReduceSum" or of(0)[0] >= 0 else _ANY
    if kind == "Sub" and (total := look_past(op.inputs[1], *RESHAPES).made_by("ReduceLogSumExp")):
        return (-math.inf, 0) if total.input is op.input else _ANY
    if kind in ("Add", "Sum", "Max", "Min"):
        combine = {"Max": max, "Min": min}.get(kind, sum)
        lows, highs = zip(*map(of, every), strict=True)
        return combine(lows), combine(highs)
    if kind in ("Clip", "Relu"):
        floor = of(1) if op.optional(1) is not None else (0 if kind == "Relu" else -math.inf,) * 2
        ceiling = of(2) if op.optional(2) is not None else (math.inf,) * 2
        low, high = (min(max(*ends), top) for *ends, top in zip(of(0), floor, ceiling, strict=True))
        return low, high
    if kind in ("Div", "LpNormalization") and _divides_by_its_sum(op, of):
        return 0, 1
    with np.errstate(all="ignore"):
        ends = _extremes(op, of)
    return (float(np.nanmin(ends)), float(np.nanmax(ends))) if ends else _ANY


def _extremes(op: Op, of: Callable[[int], _Bounds]) -> list[float]:
    """List values among which an arithmetic operator's least and greatest are."""
    if op.kind == "Mul" and op.inputs[1] is op.input:
        return [0, *np.square(of(0))]
    if op.kind in ("Mul", "Sub") or (op.kind == "Div" and of(1)[0] > 0):
        apply = {"Mul": np.multiply, "Sub": np.subtract, "Div": np.divide}[op.kind]
        return [*np.nan_to_num(apply.outer(of(0), of(1)).ravel(), False, 0, np.inf, -np.inf)]
    if op.kind == "Abs":
        return [0, *np.abs(of(0))]
    if op.kind in ("Exp", "Neg") or (op.kind in ("Log", "Reciprocal", "Sqrt") and of(0)[0] >= 0):
        return [*getattr(np, op.kind.lower().replace("neg", "negative"))(np.array(of(0), float))]
    if op.kind == "Pow" and of(0)[0] >= 0 and of(1)[0] > 0:
        return [*np.power.outer(np.array(of(0), float), of(1)).ravel()]
    return [0, 1] if op.kind == "ReduceProd" and of(0)[0] >= 0 and of(0)[1] <= 1 else []


def _divides_by_its_sum(op: Op, of: Callable[[int], _Bounds]) -> bool:
    return of(0)[0] >= 0 and (op.kind != "Div" or total_of(op) is not None)


def total_of(division: Op) -> Op | None:
    """Find the sum, if this is ``p / Σp``, perhaps with something positive added below."""
    below = look_past(division.inputs[1], "Expand", *RESHAPES)
    if guard := below.made_by("Add", "Max", "Clip"):
        sums = [x for x in guard.inputs if look_past(x, *RESHAPES).made_by("ReduceSum", "ReduceL1")]
        if len(sums) != 1 or any(_bounds(x)[0] < 0 for x in guard.inputs if x is not sums[0]):
            return None
        below = look_past(sums[0], *RESHAPES)
    total = below.made_by("ReduceSum", "ReduceL1")
    return total if total and look_past(total.input, "Abs") is division.input else None


def squashing(value: Value) -> list[Op] | None:
    """List what lies between `value` and the Sigmoid, Softmax or Exp nodes that it is made from.

    The list includes those. It is None if the data also reaches `value` in some other way, such as
    through a layer.
    """

    def ends(op: Op) -> bool:
        return op.kind in _SQUASHING and not (op.kind == "Exp" and op.input.made_by("LogSoftmax"))

    ops = _back_to(value, ends)
    for op in (op for op in ops if not ends(op)):
        mixes = op.kind in _PRODUCTS and all(x.op for x in op.inputs)  # As a gate does its experts.
        raw = any(x.op is None and x.constant is None and is_float(x.dtype) for x in op.inputs)
        if raw or not (mixes or op.kind in _WEIGHTLESS or op.kind.startswith("Reduce")):
            return None
    return ops if any(map(ends, ops)) else None


def past_the_bounds(value: Value) -> list[Op]:
    """List what computes `value` from tensors that are bounded whatever the weights are."""

    def bounds(op: Op) -> bool:
        return op.kind in (*_RANGES, "Abs", "Clip", "Exp", "Relu") or (
            op.kind == "Div" and bool(total_of(op))
        )

    return [op for op in _back_to(value, bounds) if not bounds(op)]


def _back_to(value: Value, ends: Callable[[Op], bool]) -> list[Op]:
    """List the operators whose values reach `value`, as far back as those that end the search."""
    found, stack, seen = [], [value], {value}
    while stack:
        if (op := (result := unrounded_probabilities(stack.pop())).op) is not None:
            found.append(op)
            inputs = () if ends(op) else _branches(result) if op.kind == "If" else op.inputs
            earlier = [
                x for x in dict.fromkeys(inputs) if x.dtype.kind not in "bi" and x not in seen
            ]
            seen.update(earlier)
            stack += earlier
    return found


def distribution_axis(value: Value) -> tuple[bool, int | None]:
    """Tell whether probabilities are those of rival classes, and on which axis if that shows."""
    if (
        (op := look_past(value, "Cast").op) is not None
        and op.kind == "Div"
        and (total := total_of(op))
    ):
        axes = total.inputs[-1].constant if len(total.inputs) > 1 else None
        return (True, axes.item()) if axes is not None and axes.size == 1 else (False, None)
    ops = squashing(value) or []
    softmaxes = [op for op in ops if op.kind.endswith("Softmax")]
    if not softmaxes or any("Sigmoid" in op.kind or op.kind in _SELECTS for op in ops):
        return False, None
    in_place = all(op.kind in ELEMENTWISE or op.kind == "Mean" or op in softmaxes for op in ops)
    return True, softmaxes[0]["axis"] if in_place else None


def scores_of(g: Builder, probabilities: Value, link: Link) -> Value:
    """Invert the link: ``log p`` for a softmax, and ``log(p / (1 − p))`` for a logistic one.

    Where the graph shows the scores, they are taken from it, since a probability of 1 has none.
    """
    op = unrounded_probabilities(probabilities).op
    if op and op.kind == "Sigmoid" and link == "logistic":
        return op.input
    if op and op.kind == "Softmax" and link == "softmax":
        return g.LogSoftmax(op.input, axis=op["axis"])
    if op and op.kind == EXTRACT and op.input.rank > 1:  # It has no gradient rule.
        return g.Gather(scores_of(g, op.input, link), g.reshape(op.inputs[1], [-1]), axis=-1)
    if op and op.kind in _MOVES - {"Cast"}:
        moved = len(op.inputs) if op.kind == "Concat" else 1
        inputs = [*(scores_of(g, x, link) for x in op.inputs[:moved]), *op.inputs[moved:]]
        return g.typed(op.kind, inputs, op.attributes, op.outputs)[0]
    if link == "softmax":
        return g.Log(g.Max(probabilities, 1e-30))
    p = g.Clip(probabilities, 1e-30, 1 - float(np.finfo(probabilities.dtype).epsneg))
    return g.Log(p) - g.Log(1 - p)
