"""Write ONNX operators as `nodes`, a family at a time.

A tensor becomes a matrix with a row for each entry of its first axis, and a vector becomes a row.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from onnxtrain.errors import listed
from onnxtrain.graph import DType, Value, ops_behind
from onnxtrain.graph.values import ABSENT, Op, look_past
from onnxtrain.runtime.jit import functions as f
from onnxtrain.runtime.jit.nodes import (
    Node,
    NotCompilableError,
    Shape,
    apply,
    check_broadcast,
    where,
)

#: Takes an operator and a node for each of its inputs, and computes its output.
Rule: TypeAlias = Callable[..., Node]
_R = TypeVar("_R", bound=Rule)

#: The rules of operators whose inputs are broadcast against each other, and those of the rest.
ELEMENTWISE: dict[str, Rule] = {}
STRUCTURAL: dict[str, Rule] = {}

# Integers are held as floats, which keep their order against any constant below this.
_LARGEST_INTEGER = 2**24


def lower(outputs: Sequence[Value], inputs: Mapping[Value, Node], dtype: DType) -> list[Node]:
    """Compute `outputs` from the nodes that stand for `inputs`."""
    nodes = dict(inputs)

    def node_of(value: Value) -> Node:
        if value.constant is None:
            return nodes[value]
        # Each use gets its own, so that equal hyperparameters give the same code as unequal ones.
        return constant(value.constant, matrix(value.constant.shape), dtype)

    ops = ops_behind(outputs, stop=inputs)
    if unknown := [op for op in ops if op.kind not in ELEMENTWISE and op.kind not in STRUCTURAL]:
        raise NotCompilableError(f"the compiler does not know the {unknown[0]!r}")
    for op in ops:
        try:
            _check_types(op, dtype)
            operands = [None if x is ABSENT else node_of(x) for x in op.inputs]
            nodes[op.output] = _lower(op, operands)
        except NotCompilableError:
            raise NotCompilableError(
                f"the {op!r} on {listed(op.inputs)} is no operation on matrices of {dtype}"
            ) from None
    return [node_of(value) for value in outputs]


def _lower(op: Op, operands: list[Node | None]) -> Node:
    shape = matrix(op.output.static_shape)
    if op.kind in STRUCTURAL:
        return STRUCTURAL[op.kind](op, *operands).reshaped(shape)
    pairs = zip(operands, op.inputs, strict=True)
    aligned = (None if x is None else _aligned(x, value, op.output) for x, value in pairs)
    return ELEMENTWISE[op.kind](op, *aligned).expanded(shape)


def matrix(shape: Sequence[int] | None) -> Shape:
    if shape is None or 0 in shape:
        raise NotCompilableError("some of its sizes are unknown or zero")
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def constant(content: object, shape: Shape, dtype: DType) -> Node:
    return Node("constant", shape, dtype, (), np.asarray(content, dtype).reshape(shape))


def _aligned(x: Node, value: Value, result: Value) -> Node:
    """Lay out an operand so that it broadcasts against a matrix as it does against `result`."""
    x = x.reshaped(matrix((1,) * (result.rank - value.rank) + _sizes(value)))
    check_broadcast(x.shape, matrix(result.static_shape))  # Not if only some later axes do.
    return x


def _sizes(value: Value) -> tuple[int, ...]:
    if (shape := value.static_shape) is None:
        raise NotCompilableError
    return shape


def _check_types(op: Op, dtype: DType) -> None:
    """Refuse what would give another result in `dtype`, in which everything is held."""
    given, result = [x for x in op.inputs if x is not ABSENT], op.output.dtype
    if any(x.dtype.kind not in "biuf" for x in given) or len(op.outputs) > 1:
        raise NotCompilableError
    if op.kind == "Cast" or STRUCTURAL.get(op.kind) is _same:
        is_exact = result in (dtype, np.bool_) or np.can_cast(op.input.dtype, result)
    elif result == np.bool_ and op.input.dtype.kind in "iu":
        known = (x.constant for x in given if x.constant is not None)
        is_exact = any(np.abs(array).max() < _LARGEST_INTEGER for array in known)
    else:
        is_exact = result == dtype or (result == np.bool_ and np.can_cast(op.input.dtype, dtype))
    if not is_exact:
        raise NotCompilableError


def rule(table: dict[str, Rule], *kinds: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        table.update(dict.fromkeys(kinds, function))
        return function

    return register


# Formulas without attributes

_FORMULAS: dict[str, Callable[..., Node]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.mul,
    "Ceil": lambda x: -f.floor(-x),
    "Div": operator.truediv,
    "Equal": f.equal,
    "Erf": f.erf,
    "Exp": f.exp,
    "Floor": f.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": lambda x: x * f.minimum(f.maximum(x / 6 + 0.5, 0), 1),
    "IsNaN": lambda x: 1 - f.equal(x, x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": f.log,
    "Max": lambda *xs: functools.reduce(f.maximum, xs),
    "Min": lambda *xs: functools.reduce(f.minimum, xs),
    "Mish": lambda x: x * f.tanh(f.softplus(x)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda x: 1 - x,
    "Or": f.maximum,
    "PRelu": lambda x, slope: where(x < 0, slope * x, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: f.maximum(x, 0),
    "Round": f.rint,
    "Sigmoid": f.sigmoid,
    "Sign": lambda x: where(abs(x) > 0, apply("copysign", 1, x), x),
    "Softplus": f.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": f.sqrt,
    "Sub": operator.sub,
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Tanh": f.tanh,
    "Where": where,
    "Xor": lambda a, b: abs(a - b),
}


@rule(ELEMENTWISE, *_FORMULAS)
def _formula(op: Op, *operands: Node) -> Node:
    return _FORMULAS[op.kind](*operands)


# Activations with attributes

ELEMENTWISE |= {
    "Celu": lambda op, x: where(x < 0, op["alpha"] * f.expm1(x / op["alpha"]), x),
    "Elu": lambda op, x: where(x < 0, op["alpha"] * f.expm1(x), x),
    "HardSigmoid": lambda op, x: f.minimum(f.maximum(op["alpha"] * x + op["beta"], 0), 1),
    "LeakyRelu": lambda op, x: where(x < 0, op["alpha"] * x, x),
    "Selu": lambda op, x: op["gamma"] * where(x < 0, op["alpha"] * f.expm1(x), x),
    "ThresholdedRelu": lambda op, x: where(x > op["alpha"], x, 0),
}


@rule(ELEMENTWISE, "Gelu")
def _gelu(op: Op, x: Node) -> Node:
    if op["approximate"] == "tanh":
        return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))


@rule(ELEMENTWISE, "Clip")
def _clip(op: Op, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else f.maximum(x, low)
    return x if high is None else f.minimum(x, high)


@rule(ELEMENTWISE, "Cast")
def _cast(op: Op, x: Node) -> Node:
    return 1 - f.equal(x, 0) if op.output.dtype == np.bool_ else x


@rule(ELEMENTWISE, "Pow")
def _pow(op: Op, x: Node, y: Node) -> Node:
    exponent = op.inputs[1].scalar
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    return f.sqrt(x) if exponent == 0.5 else apply("power", x, y)


# Shapes


@rule(STRUCTURAL, "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
def _same(op: Op, x: Node, sizes: Node | None = None) -> Node:
    return x


@rule(STRUCTURAL, "Expand")
def _expand(op: Op, x: Node, sizes: Node) -> Node:
    return _aligned(x, op.input, op.output).expanded(matrix(op.output.static_shape))


@rule(STRUCTURAL, "Transpose")
def _transpose(op: Op, x: Node) -> Node:
    if op.input.rank != 2:
        raise NotCompilableError
    return x if list(op.get("perm", ())) == [0, 1] else x.transposed()


@rule(STRUCTURAL, "GatherND")
def _one_hot(op: Op, table: Node, index: Node) -> Node:
    """Rows of an identity matrix, by comparison: no address may ever depend on the data."""
    n, rows = table.shape[0], op.input.constant
    if rows is None or index.shape[1] != 1 or not np.array_equal(rows, np.eye(n)):
        raise NotCompilableError
    # Other indices than labels may be out of range, which onnxruntime reports.
    labels = look_past(op.inputs[1], "Cast", "Reshape", "Unsqueeze")
    if op["batch_dims"] or labels not in labels.builder.targets:
        raise NotCompilableError
    return f.equal(index, constant(range(n), (1, n), index.dtype))


# Products


@rule(STRUCTURAL, "MatMul")
def _matmul(op: Op, a: Node, b: Node) -> Node:
    if max(x.rank for x in op.inputs) > 2:
        raise NotCompilableError
    return a @ (b if op.inputs[1].rank == 2 else b.transposed())


@rule(STRUCTURAL, "Gemm")
def _gemm(op: Op, a: Node, b: Node, c: Node | None = None) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else x * constant(np.float32(factor), (1, 1), x.dtype)

    product = (a.transposed() if op["transA"] else a) @ (b.transposed() if op["transB"] else b)
    product = scaled(product, op["alpha"])
    return product if c is None or not op["beta"] else product + scaled(c, op["beta"])


# Reductions


def _log_sum_exp(x: Node, shape: Shape) -> Node:
    largest = x.reduced("maximum", shape)
    shift = where(abs(largest) < math.inf, largest, 0)
    return f.log(f.exp(x - shift).reduced("add", shape)) + shift


def _mean(x: Node, shape: Shape) -> Node:
    count = math.prod(x.shape) // math.prod(shape)
    return x.reduced("add", shape) / constant(count, (1, 1), x.dtype)


_REDUCTIONS: dict[str, Callable[[Node, Shape], Node]] = {
    "ReduceL1": lambda x, shape: abs(x).reduced("add", shape),
    "ReduceL2": lambda x, shape: f.sqrt((x * x).reduced("add", shape)),
    "ReduceLogSum": lambda x, shape: f.log(x.reduced("add", shape)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, shape: x.reduced("maximum", shape),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, shape: x.reduced("minimum", shape),
    "ReduceSum": lambda x, shape: x.reduced("add", shape),
    "ReduceSumSquare": lambda x, shape: (x * x).reduced("add", shape),
}


@rule(STRUCTURAL, *_REDUCTIONS)
def _reduce(op: Op, x: Node, axes: Node | None = None) -> Node:
    if axes is not None and axes.kind == "constant":
        return _REDUCTIONS[op.kind](x, _without(op.input, axes.detail.astype(int).ravel()))
    if axes is not None or op["noop_with_empty_axes"]:
        raise NotCompilableError
    return _REDUCTIONS[op.kind](x, (1, 1))


@rule(STRUCTURAL, "Softmax", "LogSoftmax")
def _softmax(op: Op, x: Node) -> Node:
    shape = _without(op.input, [op["axis"]])
    shifted = x - x.reduced("maximum", shape)
    total = f.exp(shifted).reduced("add", shape)
    return f.exp(shifted) / total if op.kind == "Softmax" else shifted - f.log(total)


def _without(x: Value, axes: Sequence[int]) -> Shape:
    """The matrix that is left of `x` when `axes` are reduced to size 1."""
    reduced = {axis % x.rank for axis in axes}
    return matrix([1 if axis in reduced else size for axis, size in enumerate(_sizes(x))])
