"""The builder: write a graph as Python expressions."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxtrain.errors import listed, shortened
from onnxtrain.graph import schemas
from onnxtrain.graph.folding import fold
from onnxtrain.graph.identities import IDENTITIES
from onnxtrain.graph.limits import check_size
from onnxtrain.graph.shapes import infer
from onnxtrain.graph.values import (
    ABSENT,
    UNKNOWN,
    Array,
    Body,
    DType,
    Op,
    Value,
    frozen,
    is_varying,
    new_symbol,
)
from onnxtrain.graph.varying import Assumptions, Varying

#: What may be given as an operator's input. Numbers take the dtype that the operator expects.
Operand: TypeAlias = Value | float | Sequence[float] | Array | np.generic | None
#: Takes the builder, an operator's inputs and its attributes, and writes it in other operators.
#: None leaves the node as it is.
Lowering: TypeAlias = Callable[..., Value | Sequence[Value] | None]


class Builder:
    """Writes an ONNX graph. ``g.Relu(x)`` and ``g.Softmax(x, axis=-1)`` add any operator.

    Operators have their signatures of opset 21. Every value knows its dtype and shape. Equal
    expressions are built once, small constant ones are computed at once, and whatever no output
    needs is left out of the graph, so formulas can be written plainly. With `bounded`, an operator
    whose result is known to be absurdly large is an error.
    """

    def __init__(self, opset: int = schemas.BASE_OPSET, *, bounded: bool = False) -> None:
        self._bounded = bounded
        self.opsets = {"": max(opset, schemas.BASE_OPSET)}
        #: The name given to new operators, for error messages.
        self.node_name = ""
        #: Whether new operators read only indices that lie within their tables.
        self.in_range = False
        #: The inputs that hold y. Those of an integer type number classes that exist.
        self.targets: set[Value] = set()
        #: Follows the sizes that vary from batch to batch, once an input has one.
        self.varying: Varying | None = None
        self._constants: dict[Hashable, Value] = {}
        # What has been built in the main graph and in each subgraph that is now open.
        self._scopes: list[dict[Hashable, tuple[Value, ...]]] = [{}]

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper() or self.schema(op_type) is None:
            raise AttributeError(f"{op_type!r} is neither a Builder method nor an ONNX operator")
        return functools.partial(self.op, op_type)

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def assumptions(self) -> Assumptions:
        """What has been taken for granted so far about the sizes that vary."""
        return self.varying.assumptions if self.varying else Assumptions()

    def schema(self, kind: str) -> schemas.Schema | None:
        return schemas.find_schema(kind, self.opsets.get(schemas.split_kind(kind)[0], 1))

    # Values

    def input(self, name: str, dtype: DTypeLike, shape: Iterable[int | str | None] | None) -> Value:
        """A graph input. None stands for an unknown size, or for an unknown rank."""
        dims = None if shape is None else tuple(new_symbol() if d is None else d for d in shape)
        for symbol in filter(is_varying, dims or ()):
            self.varying = self.varying or Varying(self, Builder())
            self.varying.declare(str(symbol))
        return Value(self, np.dtype(dtype), dims, name=name)

    def like(self, value: Value, op: Op | None = None) -> Value:
        """A new value of the same type: an input, or an output of `op`."""
        return Value(self, value.dtype, value.shape, op, container=value.container)

    def like_type(self, proto: onnx.TypeProto, op: Op | None = None) -> Value:
        """A new value of an ONNX type: an input, or an output of `op`."""
        is_tensor = proto.WhichOneof("value") in ("tensor_type", None)
        return Value(self, *schemas.read_type(proto), op, container=None if is_tensor else proto)

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        """A constant tensor."""
        array = np.asarray(content, dtype)
        if array.dtype.kind == "U":
            array = array.astype(object)
        if array.size > 64 or array.dtype == object:
            return Value(self, array.dtype, array.shape, constant=array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(self, array.dtype, array.shape, constant=array)
        return self._constants[key]

    # Operators

    def op(self, kind: str, /, *inputs: Operand, **attributes: Any) -> Value:
        """Add an operator with one output. `kind` is ``"Name"`` or ``"domain::Name"``."""
        return self.multi(kind, 1, *inputs, **attributes)[0]

    def multi(
        self, kind: str, n_outputs: int, /, *inputs: Operand, **attributes: Any
    ) -> tuple[Value, ...]:
        """Add an operator with several outputs."""
        given = {name: value for name, value in attributes.items() if value is not None}
        operands = self._operands(kind, inputs)
        key = (kind, n_outputs, operands, frozen(given) if given else None)
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        op = Op(kind, operands, given, (), self.node_name, self.depth, self.in_range)
        try:
            outputs = self._build(op, n_outputs)
        except (ValueError, IndexError, KeyError) as error:
            raise ValueError(
                f"{op!r} cannot take {listed(op.inputs)}: {shortened(error)}"
            ) from error
        # An operator that ONNX does not define may be random too.
        if kind not in schemas.RANDOM and self.schema(kind):
            self._scopes[-1][key] = outputs
        return outputs

    def _build(self, op: Op, n_outputs: int) -> tuple[Value, ...]:
        if op.kind in IDENTITIES and (simpler := IDENTITIES[op.kind](self, op)) is not None:
            return (simpler,)
        self.opsets.setdefault(schemas.split_kind(op.kind)[0], 1)
        op.outputs = infer(self, op, n_outputs)
        if self.varying:
            self.varying.settle_shapes(op)
        outputs = list(op.outputs)
        for value in outputs if self._bounded else ():
            check_size(value)
        for index, content in enumerate(fold(op) or ()):
            if content.dtype == object:
                outputs[index].symbolic = content
            else:
                outputs[index] = self.constant(content)
        return tuple(self.varying.settle_contents(op, outputs) if self.varying else outputs)

    def _operands(self, kind: str, inputs: Sequence[Operand]) -> tuple[Value, ...]:
        operands = [
            x if isinstance(x, Value) else ABSENT if x is None else self._literal(kind, inputs, i)
            for i, x in enumerate(inputs)
        ]
        while operands and operands[-1] is ABSENT:
            operands.pop()
        return tuple(operands)

    def _literal(self, kind: str, inputs: Sequence[Operand], index: int) -> Value:
        literal = np.asarray(inputs[index])
        typed = [
            (i, x.dtype)
            for i, x in enumerate(inputs)
            if isinstance(x, Value) and x.dtype != UNKNOWN
        ]
        if schema := self.schema(kind):
            for i, dtype in typed:
                if kind == "Pow" or schema.type_variable(i) == schema.type_variable(index):
                    return self.constant(literal, dtype)
        if isinstance(inputs[index], np.ndarray | np.generic):
            return self.constant(literal)
        if not literal.size:
            return self.constant(literal, np.int64)
        return self.constant(literal, {"f": np.float32, "i": np.int64}.get(literal.dtype.kind))

    def typed(
        self,
        kind: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        like: Sequence[Value],
    ) -> tuple[Value, ...]:
        """Add an operator exactly as given, whose outputs have the types of `like`."""
        op = Op(kind, tuple(inputs), attributes, name=self.node_name, depth=self.depth)
        op.outputs = tuple(self.like(value, op) for value in like)
        if like and (original := like[0].made_by(kind)):
            op.in_range = original.in_range
        self.opsets.setdefault(schemas.split_kind(kind)[0], 1)
        return op.outputs

    def distinct(self, value: Value) -> Value:
        """The same tensor as a value of its own, which no simplification merges or skips."""
        return self.typed("Identity", [value], {}, [value])[0]

    def assume(self, value: Value, like: Value) -> Value:
        """`value`, known to have the shape of `like` although inference cannot tell."""
        if like.shape is None or value.shape == like.shape or value.static_shape is not None:
            return value
        return self.typed("Identity", [value], {}, [like])[0]

    def redirect(self, old: Value, new: Value) -> None:
        """Have everything that reads `old` read `new`, an equal value that does not need it."""
        if new is not old:
            depth = old.op.depth if old.op else self.depth
            old.op = Op("Identity", (new,), {}, (old,), depth=depth)

    def body(self, inputs: Sequence[Value], build: Callable[..., Sequence[Value]]) -> Body:
        """Build a subgraph by calling `build` on new values of the types of `inputs`."""
        parameters = tuple(self.like(value) for value in inputs)
        self._scopes.append({})
        try:
            return Body(parameters, tuple(build(*parameters)), self.depth)
        finally:
            self._scopes.pop()

    # Shorthands

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """`x` as another dtype."""
        target: DType = np.dtype(dtype)
        return self.op("Cast", x, to=schemas.to_element_type(target))

    def dim(self, x: Value, axis: int) -> int | Value:
        """The size of an axis: an int if it is known now, else an int64 vector of one element."""
        if x.shape is not None and isinstance(size := x.shape[axis], int):
            return size
        return self.op("Gather", self.op("Shape", x), [axis])

    def sizes(self, dims: Iterable[int | Value]) -> Value:
        """An int64 vector from ints and from vectors such as those of `dim`."""
        parts = [d if isinstance(d, Value) else self.constant([d], np.int64) for d in dims]
        if all(part.constant is not None for part in parts):
            known = [part.constant for part in parts if part.constant is not None]
            return self.constant([size for part in known for size in part], np.int64)
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x: Value, dims: Iterable[int | Value]) -> Value:
        """`x` with the sizes `dims`, one of which may be -1."""
        return self.op("Reshape", x, self.sizes(dims))

    def reshape_like(self, x: Value, like: Value) -> Value:
        """`x` with the shape of `like`."""
        if like.shape is not None and x.shape == like.shape:
            return x
        empty = not like.is_sized or 0 in like.dims
        return self.op("Reshape", x, self.op("Shape", like), allowzero=1 if empty else None)

    def full_like(self, like: Value, fill: float) -> Value:
        """A tensor with the dtype and shape of `like`, filled with one number."""
        return self.op("Expand", self.constant(fill, like.dtype), self.op("Shape", like))

    def sum(self, x: Value, axes: Sequence[int] | None = None, keepdims: bool = False) -> Value:
        """The sum over `axes`, or over all axes."""
        if axes is not None and not axes:
            return x
        return self.op("ReduceSum", x, None if axes is None else list(axes), keepdims=int(keepdims))

    def step(self, x: Value, threshold: Operand = 0) -> Value:
        """1 where `x` exceeds `threshold`, and 0 elsewhere."""
        return self.cast(x > threshold, x.dtype)
