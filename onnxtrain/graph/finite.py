"""Tell from a graph alone where infinities and NaN can come from."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxtrain.graph.control import feedback
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import Op, Value, is_float, is_varying

# These have a pole or a bounded domain, or overflow on numbers of an everyday size.
_FRAGILE = frozenset({
    "Acos", "Acosh", "Asin", "Atanh", "Cosh", "CumProd", "Exp", "MeanVarianceNormalization",
    "ReduceLogSum", "ReduceProd", "Sinh",
})  # fmt: skip
# The position of the input that these need to be positive.
_NEEDS_POSITIVE = {"Div": 1, "Log": 0, "Mod": 1, "Reciprocal": 0}

_NEVER_NEGATIVE = frozenset(
    {"Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid", "Softmax"}
)
_KEEPS_SIGN = frozenset(
    {*RESHAPES, "Expand", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Sqrt", "Transpose"}
)
# They spread an infinity over whole rows or make it finite, so no later node can single it out.
_OPAQUE = frozenset({"Conv", "ConvTranspose", "Einsum", "MatMul", "Softmax"})
# How far the searches go, so that a long chain of operators does not take quadratic time.
_DEPTH, _NEARBY = 10, 64
# Larger constants are tables of weights, which are too slow to read for every rule.
_LARGEST_MASK = 2**20


def is_fragile(op: Op) -> bool:
    """Tell whether `op` can give an infinity or NaN for finite inputs of an everyday size."""
    if op.kind not in _FRAGILE and op.kind not in (*_NEEDS_POSITIVE, "Pow", "Sqrt"):
        return False
    if not is_float(op.output.dtype):
        return False
    if op.kind == "Pow":
        n = op.inputs[1].scalar
        whole = n is not None and n >= 0 and n.is_integer()
        return not whole and (n is None or not _has_sign(op.input, strict=n < 0))
    if op.kind == "Sqrt":
        return not _has_sign(op.input, strict=False)
    return op.kind in _FRAGILE or not is_positive(op.inputs[_NEEDS_POSITIVE[op.kind]])


def is_positive(x: Value) -> bool:
    """Tell whether `x` is sure to be above 0, as a variance plus an epsilon is."""
    return _has_sign(x, strict=True)


def _has_sign(x: Value, *, strict: bool, depth: int = _DEPTH) -> bool:
    """Tell whether `x` is sure to be at least 0, or above 0 if `strict`."""
    if x.constant is not None:
        numeric = x.dtype.kind in "biuf"
        return numeric and bool((x.constant > 0 if strict else x.constant >= 0).all())
    if x.symbolic is not None and all(map(is_varying, x.symbolic.flat)):
        return True
    if (op := x.op) is None or not depth:
        return False

    def has(value: Value, strict: bool = strict) -> bool:
        return _has_sign(value, strict=strict, depth=depth - 1)

    if op.kind in _NEVER_NEGATIVE or (op.kind == "Mul" and op.input is op.inputs[1]):
        return not strict
    if op.kind in _KEEPS_SIGN:
        return has(op.input)
    if op.kind == "Add":
        return all(has(term, False) for term in op.inputs) and any(map(has, op.inputs))
    if op.kind in ("Mul", "Div"):
        return all(map(has, op.inputs))
    if op.kind == "Clip":
        return len(op.inputs) > 1 and all(map(has, op.inputs[1:]))
    return op.kind == "Max" and any(map(has, op.inputs))


def near_sources(value: Value) -> Iterator[Value]:
    """Yield `value`, and the nearest of the values whose elements can reach it one by one."""
    found = [value]
    for index, x in enumerate(found):
        if index == _NEARBY:
            return
        yield x
        if (op := x.op) is not None and op.kind not in _OPAQUE:
            results = (y for body in op.bodies for y in body.outputs)
            behind = (*(op.inputs[2:] if op.kind == "Gemm" else op.inputs), *results)
            found += [y for y in dict.fromkeys(behind) if is_float(y.dtype) and y not in found]


def may_be_nonfinite(value: Value) -> bool:
    """Tell whether some elements of `value` may be infinite or NaN while the others are in use."""
    return any(_is_mask(x) or (x.op and is_fragile(x.op)) for x in near_sources(value))


def _is_mask(x: Value) -> bool:
    small = x.constant is not None and is_float(x.dtype) and x.constant.size <= _LARGEST_MASK
    return small and not np.isfinite(np.asarray(x.constant)).all()


def fragile_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield those of `ops`, and of their subgraphs, that some weights can make not finite."""
    for op in ops:
        inner = [each for body in op.bodies for each in body.ops]
        yield from fragile_ops(inner)
        # A state that nothing squashes can grow with each iteration.
        grows = feedback(op) and not any(each.kind in ("Sigmoid", "Tanh") for each in inner)
        chooses_mask = op.kind == "Where" and any(map(_is_mask, op.inputs[1:]))
        trains_variance = op.kind == "BatchNormalization" and op.inputs[4].constant is None
        divides = trains_variance or op.attributes.get("epsilon") == 0
        if is_fragile(op) or grows or chooses_mask or divides or "::" in op.kind:
            yield op
