"""The graph as the builder holds it: values that point back to the operators that make them."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

if TYPE_CHECKING:
    from onnxtrain.graph.builder import Builder, Operand

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = Mapping[str, Array]
DType: TypeAlias = np.dtype[Any]
#: A size, or a symbol for a size known only at run time. Equal symbols are equal sizes.
Dim: TypeAlias = int | str
Shape: TypeAlias = tuple[Dim, ...]

#: The dtype of sequences, maps and tensors whose type could not be inferred.
UNKNOWN: DType = np.dtype("V0")

_symbols = itertools.count()
_VARYING = re.compile(r"\((\d+\|)+\d+\)")


def new_symbol() -> str:
    """A size that is not known to equal any other."""
    return f"?{next(_symbols)}"


def varying_size(examples: Sequence[int]) -> Dim:
    """Name a size for its values in some example batches, as `graph.varying` describes."""
    return examples[0] if len(set(examples)) == 1 else f"({'|'.join(map(str, examples))})"


def is_varying(dim: object) -> bool:
    return isinstance(dim, str) and _VARYING.fullmatch(dim) is not None


def is_known(dim: Dim) -> bool:
    """Whether a size is known now, or follows from the shape of the batch."""
    return isinstance(dim, int) or is_varying(dim)


def examples_of(dim: str) -> list[int]:
    return [int(size) for size in dim[1:-1].split("|")]


def typical(dim: Dim) -> int:
    """A size for estimates: the mean of one that varies, and 1 for one that is unknown."""
    if isinstance(dim, int):
        return dim
    return round(statistics.fmean(examples_of(dim))) if is_varying(dim) else 1


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_tiny_float(dtype: DType) -> bool:
    """Whether it is one of the float types of 8 bits or fewer, which quantize what they hold."""
    return dtype.itemsize == 1 and dtype.name.startswith("float")


def frozen(content: Any) -> Hashable:
    """Make a key of attributes or of an array, which is equal only for equal contents."""
    if isinstance(content, int | float | str):
        return content
    if isinstance(content, np.ndarray):
        items = tuple(content.flat) if content.dtype == object else content.tobytes()
        return content.dtype, content.shape, items
    if isinstance(content, dict):
        return tuple([(name, frozen(content[name])) for name in sorted(content)])
    if isinstance(content, list | tuple):
        return tuple([frozen(item) for item in content])
    return content if isinstance(content, Hashable) else repr(content)


class UnknownShapeError(ValueError):
    """A rank or a size was needed while building a graph, and is known only at run time."""


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor in a graph under construction.

    Arithmetic (``+ - * / ** @``) and ordering (``< <= > >=``) add nodes, and broadcast as NumPy
    does. ``==`` compares identity, so values can be dictionary keys.

    Attributes
    ----------
    dtype : numpy.dtype
    shape : tuple or None
        An int for each size known now and a string for the others. None if the rank is unknown.
    constant : ndarray or None
        The content, if it is known now.
    """

    builder: Builder
    dtype: DType
    shape: Shape | None
    op: Op | None = None
    name: str = ""
    constant: Array | None = None
    #: The content of a shape computation that still holds symbols, as an object array.
    symbolic: Array | None = None
    #: The full type of a sequence, map or optional.
    container: onnx.TypeProto | None = None

    # Makes ``array * value`` defer to `__rmul__`.
    __array_ufunc__ = None

    @property
    def dims(self) -> Shape:
        """The shape, for code that cannot go on without the rank."""
        if self.shape is None:
            raise UnknownShapeError(f"the rank of {self!r} is known only at run time")
        return self.shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every size is known now, else None."""
        sizes = tuple([dim for dim in self.shape or () if isinstance(dim, int)])
        return sizes if sizes == self.shape else None

    @property
    def is_sized(self) -> bool:
        """Whether every size `is_known`."""
        return self.shape is not None and all(map(is_known, self.shape))

    @property
    def scalar(self) -> float | None:
        """The number held by a numeric constant of rank 0, else None."""
        if self.constant is None or self.constant.ndim or self.dtype.kind not in "fiu":
            return None
        return float(self.constant)

    def made_by(self, *op_types: str) -> Op | None:
        """The operator that computes this value, if it is one of `op_types`."""
        return self.op if self.op is not None and self.op.kind in op_types else None

    def __repr__(self) -> str:
        label = self.name or (self.op.kind if self.op else "value")
        return f"<{label}: {self.dtype}{'[...]' if self.shape is None else list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("A graph value has no truth value yet; use g.Where(condition, a, b).")

    def __add__(self, other: Operand) -> Value:
        return self.builder.op("Add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.op("Add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.op("Sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.op("Mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.op("Div", other, self)

    def __pow__(self, other: Operand) -> Value:
        return self.builder.op("Pow", self, other)

    def __rpow__(self, other: Operand) -> Value:
        return self.builder.op("Pow", other, self)

    def __matmul__(self, other: Operand) -> Value:
        return self.builder.op("MatMul", self, other)

    def __neg__(self) -> Value:
        return self.builder.op("Mul", self, -1)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.op("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.op("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.op("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.op("GreaterOrEqual", self, other)


Tensors: TypeAlias = Mapping[str, Value]

#: Stands for an optional input that is left out.
ABSENT = Value(None, UNKNOWN, None, name="absent")  # type: ignore[arg-type]


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """One application of an ONNX operator. ``op["axis"]`` reads an attribute or its default.

    Attributes
    ----------
    kind : str
        The operator: ``"Relu"``, or ``"domain::Name"`` outside the default domain.
    inputs, outputs : tuple of Value
    attributes : mapping
    """

    kind: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[Value, ...] = ()
    #: The name of the node that this came from.
    name: str = ""
    #: How many subgraphs enclose it.
    depth: int = 0
    #: Whether any indices that it reads are sure to lie within their table.
    in_range: bool = False
    #: Takes the output's gradient straight to that of a value further back, in place of a rule.
    shortcut: Callable[[Value], tuple[Value, Value]] | None = None

    @property
    def input(self) -> Value:
        """The first input."""
        return self.inputs[0]

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs, then the outer values that its subgraphs read."""
        if not self.attributes or not self.bodies:
            return self.inputs
        return (*self.inputs, *dict.fromkeys(v for body in self.bodies for v in body.captures))

    def optional(self, index: int) -> Value | None:
        """An optional input, or None if it is left out."""
        present = index < len(self.inputs) and self.inputs[index] is not ABSENT
        return self.inputs[index] if present else None

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute, else the operator's own default for it, else `default`."""
        if attribute in self.attributes:
            return self.attributes[attribute]
        schema = self.output.builder.schema(self.kind)
        return schema.defaults.get(attribute, default) if schema else default

    def __getitem__(self, attribute: str) -> Any:
        if (value := self.get(attribute)) is None:
            raise ValueError(f"{self!r} has no attribute {attribute!r}")
        return value

    def __repr__(self) -> str:
        if self.name:
            return f"{self.kind} node {self.name!r}"
        named = next((value.name for value in self.outputs if value.name), "")
        return f"{self.kind} node" + (f" that computes {named!r}" if named else "")


@dataclass(eq=False)
class Body:
    """A subgraph. Its operators are those at `depth`; what else it reads is captured."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    depth: int
    captures: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        ops = self.ops
        inner = {*self.inputs, *(value for op in ops for value in op.outputs), ABSENT}
        read = itertools.chain(*(op.operands for op in ops), self.outputs)
        outer = (value for value in read if value not in inner and value.constant is None)
        self.captures = tuple(dict.fromkeys(outer))

    @property
    def ops(self) -> list[Op]:
        return ops_behind(self.outputs, depth=self.depth)

    def needed_for(self, outputs: Sequence[Value]) -> set[Value]:
        """The inputs, captures and inner values that some of its values are computed from."""
        ops = ops_behind(outputs, depth=self.depth)
        return {*outputs, *(value for op in ops for value in op.operands)}


def ops_behind(outputs: Iterable[Value], stop: Container[Value] = (), depth: int = 0) -> list[Op]:
    """The operators needed for `outputs`, each after those that it reads.

    The search does not go behind the values in `stop`, nor out of the subgraph at `depth`.
    """
    order: list[Op] = []
    seen: set[Op] = set()
    # An explicit stack: real graphs are deeper than Python's recursion limit.
    stack: list[tuple[Op | None, Iterator[Value]]] = [(None, iter(outputs))]
    while stack:
        for value in stack[-1][1]:
            op = value.op
            if op is not None and op not in seen and op.depth >= depth and value not in stop:
                seen.add(op)
                stack.append((op, iter(op.operands)))
                break
        else:
            if (done := stack.pop()[0]) is not None:
                order.append(done)
    return order


def look_past(value: Value, *kinds: str) -> Value:
    """Where a chain of these operators to `value` begins, going by their first inputs."""
    while op := value.made_by(*kinds):
        value = op.input
    return value


def values_after(sources: Iterable[Value], ops: Iterable[Op]) -> set[Value]:
    """`sources`, and all that `ops`, which are in order, compute from any of them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.operands):
            reached.update(op.outputs)
    return reached
