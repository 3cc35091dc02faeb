"""Infer the type and shape of one operator's outputs.

Going node by node means that one operator without inference costs only its own shapes.
"""

from __future__ import annotations

import math
import string
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import numpy_helper

from onnxtrain.graph import schemas
from onnxtrain.graph.values import (
    ABSENT,
    UNKNOWN,
    Dim,
    DType,
    Op,
    Shape,
    Value,
    frozen,
    is_known,
    new_symbol,
)

if TYPE_CHECKING:
    from onnxtrain.graph.builder import Builder

_SAME_TYPE = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Min", "Sum"})
_UNARY = frozenset({"Abs", "Exp", "Log", "Relu", "Sigmoid", "Sqrt", "Tanh"})
# ONNX declares no output shape for these, although it is that of the input.
_ML_ELEMENTWISE = frozenset({"ai.onnx.ml::Imputer", "ai.onnx.ml::Binarizer"})
_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
# Inference is shown the content of constants up to this size.
_SHOWN_SIZE = 256
_MOST_ANSWERS = 2048
_answers: dict[Hashable, Sequence[onnx.TypeProto]] = {}


def broadcast(shapes: Iterable[Shape | None]) -> Shape | None:
    """NumPy's broadcasting, for shapes that may hold symbols."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not (shape and result) or shape == result:
            result = result or shape
            continue
        rank = max(len(result), len(shape))
        a, b = ((1,) * (rank - len(s)) + s for s in (result, shape))
        if any(_clash(m, n) for m, n in zip(a, b, strict=True)):
            raise ValueError(f"shapes {list(result)} and {list(shape)} do not broadcast")
        result = tuple(_broadcast_dim(m, n) for m, n in zip(a, b, strict=True))
    return result


def _clash(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b)


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    return a if isinstance(a, int) else new_symbol()


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """What is known about a value that has either shape."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else new_symbol() for m, n in zip(a, b, strict=True))


def infer(g: Builder, op: Op, n_outputs: int) -> tuple[Value, ...]:
    """New values for the outputs of `op`. Raises ValueError if its inputs do not fit it."""
    if op.kind in _SAME_TYPE or op.kind in _UNARY or op.kind in _ML_ELEMENTWISE:
        # The bulk of every graph, and ten times quicker without a round trip through protobuf.
        return (Value(g, _common_dtype(op), broadcast(value.shape for value in op.inputs), op),)
    if op.kind == "Einsum" and all(value.shape is not None for value in op.inputs):
        return (Value(g, _common_dtype(op), _einsum_shape(op), op),)
    if op.kind == "Reshape" and _is_plain_shape(op.inputs[1]) and not op.input.container:
        return (Value(g, op.input.dtype, _requested_shape(op), op),)
    if op.kind == "StringNormalizer" and not op.attributes.get("stopwords"):
        return (g.like(op.input, op),)  # ONNX allows for dropped strings even then.
    if op.kind == "com.microsoft::Tokenizer":
        # skl2onnx's text models declare no type from here up to their linear layer.
        shape = op.input.shape and (*op.input.shape, new_symbol())
        return (Value(g, op.input.dtype, shape, op),)
    outputs = tuple(g.like_type(proto, op) for proto in _ask_onnx(g, op, n_outputs))
    if op.kind in ("Reshape", "Expand", "ConstantOfShape"):
        outputs[0].shape = _requested_shape(op) or outputs[0].shape
    if op.kind in _POOLS and op.attributes.get("ceil_mode") and g.opsets[""] < 22:
        outputs = _infer_rounded_pool(g, op, outputs)
    if (axis := _first_doubtful_axis(op)) is not None:
        for y in outputs:
            dims = y.shape or ()
            y.shape = (*dims[:axis], *(new_symbol() for _ in dims[axis:])) or None
    return outputs


def _is_plain_shape(x: Value) -> bool:
    """Tell whether `x` is a constant list of positive sizes, which ONNX need not check."""
    sizes = x.constant
    return sizes is not None and x.dtype == np.int64 and x.rank == 1 and bool((sizes > 0).all())


def _common_dtype(op: Op) -> DType:
    dtypes = {value.dtype for value in op.inputs} - {UNKNOWN}
    if len(dtypes) > 1:
        raise ValueError(f"its inputs mix {' and '.join(sorted(map(str, dtypes)))}")
    return dtypes.pop() if dtypes else UNKNOWN


def _einsum_shape(op: Op) -> Shape:
    """ONNX takes a letter's size from its first use, even if that is a 1 which is broadcast."""
    terms, result = spell_out(op)
    sizes: dict[str, Dim] = {}
    for x, term in zip(op.inputs, terms, strict=True):
        if len(term) != x.rank:
            raise ValueError(f"{term!r} does not have a letter for each axis of {x!r}")
        for letter, size in zip(term, x.dims, strict=True):
            if _clash(known := sizes.get(letter, 1), size):
                raise ValueError(f"its axis {letter!r} has both size {known} and size {size}")
            sizes[letter] = _broadcast_dim(known, size)
    return tuple(sizes[letter] for letter in result)


def _infer_rounded_pool(g: Builder, op: Op, before_22: tuple[Value, ...]) -> tuple[Value, ...]:
    """Before opset 22, ONNX counts a last window that starts in the padding. The kernels do not."""
    outputs = tuple(g.like_type(proto, op) for proto in _ask_onnx(g, op, len(before_22), 22))
    pairs = zip(before_22[0].shape or (), outputs[0].shape or (), strict=True)
    if any(isinstance(old, int) and old != new for old, new in pairs):
        # onnxruntime would infer the wrong size too, and refuse the graph or fold it wrongly.
        g.opsets[""] = 22
    return outputs


def _first_doubtful_axis(op: Op) -> int | None:
    """From which axis on ONNX may infer other sizes than onnxruntime computes."""
    if op.kind == "Attention":  # Its inference takes an unknown size for 0.
        shapes = [x.shape for x in op.inputs if x is not ABSENT]
        known = all(s is not None and all(isinstance(dim, int) for dim in s[1:]) for s in shapes)
        return None if known else 1
    if op.kind in _POOLS and op.attributes.get("auto_pad", "").startswith("SAME"):
        # onnxruntime pads as if the window were not dilated.
        return 2 if any(step > 1 for step in op.attributes.get("dilations", ())) else None
    return None


def _ask_onnx(g: Builder, op: Op, n_outputs: int, opset: int = 0) -> Sequence[onnx.TypeProto]:
    """Ask once for each distinct question: layers repeat within a model, and models in a search."""
    schema = schemas.find_schema(op.kind, opset) if opset else g.schema(op.kind)
    # Large attributes, such as a model's trees or coefficients, are not to be kept alive.
    if "::" in op.kind or op.bodies or any(value.container for value in op.inputs):
        return _infer_with_onnx(schema, op, n_outputs)
    question = (schema, n_outputs, frozen(op.attributes), *map(_as_onnx_sees, op.inputs))
    if (answer := _answers.get(question)) is None:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        answer = _answers[question] = _infer_with_onnx(schema, op, n_outputs)
    return answer


def _as_onnx_sees(x: Value) -> Hashable:
    shown = x.constant is not None and x.constant.size <= _SHOWN_SIZE
    return x is ABSENT, x.dtype, x.shape, frozen(x.constant) if shown else None


def _infer_with_onnx(
    schema: schemas.Schema | None, op: Op, n_outputs: int
) -> Sequence[onnx.TypeProto]:
    present = {f"i{i}": value for i, value in enumerate(op.inputs) if value is not ABSENT}
    if schema is None or any(v.dtype == UNKNOWN and not v.container for v in present.values()):
        return [onnx.TypeProto()] * n_outputs
    inputs = ["" if value is ABSENT else f"i{i}" for i, value in enumerate(op.inputs)]
    outputs = [f"o{i}" for i in range(n_outputs)]
    try:
        types = onnx.shape_inference.infer_node_outputs(
            schema.definition,
            schemas.node_proto(op.kind, inputs, outputs, op.attributes, schema),
            {name: schemas.type_proto(value) for name, value in present.items()},
            {
                name: numpy_helper.from_array(value.constant)
                for name, value in present.items()
                if value.constant is not None and value.constant.size <= _SHOWN_SIZE
            },
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from None
    return [types.get(name, onnx.TypeProto()) for name in outputs]


def _requested_shape(op: Op) -> Shape | None:
    """The output shape of an operator that takes it as an input, keeping the symbols."""
    request = op.inputs[-1]
    content = request.constant if request.constant is not None else request.symbolic
    if content is not None:
        dims: list[Dim] = np.ravel(content).tolist()
    elif request.static_shape is not None and request.rank == 1:
        dims = [new_symbol() for _ in range(request.static_shape[0])]
    else:
        return None
    if op.kind == "Expand":
        return broadcast([op.input.shape, tuple(dims)])
    if op.kind == "Reshape":
        return _reshaped(op.input.shape, dims, bool(op.attributes.get("allowzero")))
    return tuple(dims)


def _reshaped(before: Shape | None, dims: list[Dim], allow_zero: bool) -> Shape:
    if not allow_zero:
        dims = [
            (before[i] if before else new_symbol()) if d == 0 else d for i, d in enumerate(dims)
        ]
    if before is None:
        return tuple(new_symbol() if dim == -1 else dim for dim in dims)
    symbols = [dim for dim in before if isinstance(dim, str)]
    for dim in dims:
        if isinstance(dim, str):
            if dim not in symbols:
                return tuple(new_symbol() if dim == -1 else dim for dim in dims)
            symbols.remove(dim)
    have = math.prod(dim for dim in before if isinstance(dim, int))
    want = math.prod(dim for dim in dims if isinstance(dim, int) and dim != -1)
    if not symbols and (have % max(want, 1) if -1 in dims else have != want):
        raise ValueError(f"shape {list(before)} cannot be reshaped to {dims}")
    rest: Dim = have // max(want, 1)
    if symbols:
        rest = symbols[0] if len(symbols) == 1 and have == want else new_symbol()
    return tuple(rest if dim == -1 else dim for dim in dims)


def spell_out(op: Op) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of any ellipsis."""
    equation: str = op.attributes["equation"].replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    widths = [
        x.rank - len(term.replace("...", "")) if "..." in term else 0
        for x, term in zip(op.inputs, terms, strict=True)
    ]
    batch = "".join(c for c in string.ascii_letters if c not in equation)[: max(widths)]
    spelled = [
        term.replace("...", batch[len(batch) - width :])
        for term, width in zip(terms, widths, strict=True)
    ]
    return spelled, result.replace("...", batch)


def sizes_differ(a: Value, b: Value, n_axes: int) -> bool:
    """Tell whether two values are known to differ in size on one of their first `n_axes` axes."""
    pairs = zip((a.shape or ())[:n_axes], (b.shape or ())[:n_axes], strict=False)
    return any(m != n and is_known(m) and is_known(n) for m, n in pairs)
