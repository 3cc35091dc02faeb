"""Expressions on matrices of one float type: all that the kernels know how to compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxtrain.graph import DType

Shape: TypeAlias = tuple[int, int]


class NotCompilableError(Exception):
    """Says what keeps a step from being compiled."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A matrix, and how it is computed. Truth values are 0 and 1.

    The kinds that are not elementwise:

    - ``input``, ``constant``: lie in memory. A constant's `detail` is its content.
    - ``literal``: the number `detail`, which becomes part of the code.
    - ``view``: a row as a column, or a column as a row. Both lie in memory alike.
    - ``transpose``, and ``product``, whose `detail` tells if its left operand is transposed.
    - ``down``, ``across``: combine each column or each row by the elementwise kind `detail`.
    """

    kind: str
    shape: Shape
    dtype: DType
    operands: tuple[Node, ...] = ()
    detail: Any = None

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Node:
        return apply("negate", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("less", other, self)

    def __le__(self, other: Operand) -> Node:
        return apply("at_most", self, other)

    def __ge__(self, other: Operand) -> Node:
        return apply("at_most", other, self)

    def __matmul__(self, other: Node) -> Node:
        (rows, inner), columns = self.shape, other.shape[1]
        turned = self.kind == "transpose"
        if inner == 1:
            return self * other
        # Vectors run along the result's rows, so a result of one column is computed another way.
        if columns == 1 and turned:
            return (other.transposed() @ self.transposed()).transposed()
        if columns == 1:
            return (self * other.transposed()).reduced("add", (rows, 1))
        left = self.transposed() if turned else self
        return Node("product", (rows, columns), self.dtype, (left, other), turned)

    def transposed(self) -> Node:
        rows, columns = self.shape
        if 1 in self.shape:
            return self.reshaped((columns, rows))
        if self.kind == "transpose":
            return self.operands[0]
        return Node("transpose", (columns, rows), self.dtype, (self,))

    def reshaped(self, shape: Shape) -> Node:
        if shape == self.shape:
            return self
        if 1 not in shape or shape != self.shape[::-1]:
            raise NotCompilableError
        return self.operands[0] if self.kind == "view" else Node("view", shape, self.dtype, (self,))

    def expanded(self, shape: Shape) -> Node:
        check_broadcast(self.shape, shape)
        return self if shape == self.shape else Node("copy", shape, self.dtype, (self,))

    def reduced(self, kind: str, shape: Shape) -> Node:
        """Combine the entries along each axis on which `shape` is 1."""
        check_broadcast(shape, self.shape)
        rows, columns = self.shape
        if shape == self.shape:
            return self
        if columns == 1:
            return self.transposed().reduced(kind, shape)
        if shape[0] < rows:
            return Node("down", (1, columns), self.dtype, (self,), kind).reduced(kind, shape)
        return Node("across", shape, self.dtype, (self,), kind)


Operand: TypeAlias = Node | float


def apply(kind: str, *operands: Operand) -> Node:
    """Compute one of `kernels`' instructions on each element, broadcasting as NumPy does."""
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else Node("literal", (1, 1), dtype, (), x) for x in operands]
    shape = max(x.shape[0] for x in nodes), max(x.shape[1] for x in nodes)
    return Node(kind, shape, dtype, tuple(nodes))


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, then, otherwise)


def check_broadcast(small: Shape, large: Shape) -> None:
    if small[0] not in (1, large[0]) or small[1] not in (1, large[1]):
        raise NotCompilableError
