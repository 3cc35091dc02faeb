"""Write one function of LLVM IR, together with the arguments of a call to it."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from onnxtrain.graph import DType
from onnxtrain.runtime.jit.nodes import Shape


class Place(NamedTuple):
    """Where a matrix lies among the buffers of a run. Distances count elements."""

    buffer: int
    offset: int = 0
    #: From one row to the next, and from one column to the next. Both are 0 where it broadcasts.
    stride: int = 0
    step: int = 0

    @classmethod
    def of(cls, shape: Shape, buffer: int, offset: int = 0, stride: int | None = None) -> Self:
        rows, columns = shape
        return cls(buffer, offset, (stride or columns) if rows > 1 else 0, int(columns > 1))

    def moved(self, rows: int, columns: int) -> Self:
        return self._replace(offset=self.offset + rows * self.stride + columns * self.step)


@dataclass
class Loop:
    index: str
    #: Values handed from one round to the next. The body replaces them.
    carried: list[str]


class Code:
    """The body of ``void f(ptr %arguments, i64 %step)``, which works on vectors of `lanes` floats.

    Sizes and addresses go into `arguments` and not into the text, so that a text is compiled once
    and serves matrices of any size.
    """

    NO_BUFFER = -1

    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.scalar = {4: "float", 8: "double"}[dtype.itemsize]
        self.vector = self.vector_of(self.scalar)
        #: Each is a buffer's index and a count of bytes into it, or `NO_BUFFER` and a number.
        self.arguments: list[tuple[int, int]] = []
        self._lines = ["entry:"]
        self._block = "entry"
        self._numbers = itertools.count()

    @property
    def text(self) -> str:
        return "\n".join([*self._lines, "ret void"])

    def vector_of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    # Arguments

    def number(self, value: int) -> str:
        return self._argument("i64", self.NO_BUFFER, value)

    def pointer(self, place: Place) -> str:
        return self._argument("ptr", place.buffer, place.offset * self.dtype.itemsize)

    def _argument(self, kind: str, buffer: int, value: int) -> str:
        address = self.let(f"getelementptr i64, ptr %arguments, i64 {len(self.arguments)}")
        self.arguments.append((buffer, value))
        return self.let(f"load {kind}, ptr {address}")

    # Memory

    def at(self, pointer: str, index: str | int, stride: str | None = None) -> str:
        """The address of the element `index`, or `index` times `stride`."""
        offset = index if stride is None else self.let(f"mul i64 {index}, {stride}")
        return self.let(f"getelementptr {self.scalar}, ptr {pointer}, i64 {offset}")

    def load(self, pointer: str) -> str:
        return self.let(f"load {self.vector}, ptr {pointer}, align {self.dtype.itemsize}")

    def store(self, pointer: str, vector: str) -> None:
        self.do(f"store {self.vector} {vector}, ptr {pointer}, align {self.dtype.itemsize}")

    def broadcast(self, pointer: str) -> str:
        """Load one element into every lane."""
        return self.splat(self.scalar, self.let(f"load {self.scalar}, ptr {pointer}"))

    # Vectors

    def literal(self, value: float) -> str:
        bits = struct.pack(">d", np.array(value, self.dtype)).hex()
        return f"splat ({self.scalar} 0x{bits})"

    def splat(self, element: str, value: str) -> str:
        vector = self.vector_of(element)
        first = self.let(f"insertelement {vector} poison, {element} {value}, i64 0")
        lanes = self.vector_of("i32")
        return self.let(f"shufflevector {vector} {first}, {vector} poison, {lanes} zeroinitializer")

    def indices(self, values: Sequence[int]) -> str:
        return f"{self.vector_of('i32')} <{', '.join(f'i32 {value}' for value in values)}>"

    @contextmanager
    def loop(self, stop: str | None, step: int = 1, carried: Sequence[str] = ()) -> Iterator[Loop]:
        """Repeat a body for ``range(0, stop, step)``, which must not be empty, or run it once."""
        if stop is None:
            yield Loop("0", list(carried))
            return
        before, head = self._block, self._label()
        self._lines += [f"br label %{head}", f"{head}:"]
        self._block, first = head, len(self._lines)
        names = [self.let("phi i64"), *(self.let(f"phi {self.vector}") for _ in carried)]
        yield (loop := Loop(names[0], names[1:]))

        index = self.let(f"add nuw nsw i64 {loop.index}, {step}")
        values = zip(["0", *carried], [index, *loop.carried], strict=True)
        for line, (start, then) in enumerate(values, first):
            self._lines[line] += f" [{start}, %{before}], [{then}, %{self._block}]"
        goes_on, self._block = self.let(f"icmp slt i64 {index}, {stop}"), self._label()
        self._lines += [f"br i1 {goes_on}, label %{head}, label %{self._block}", f"{self._block}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[str], None]]:
        """Repeat a body until it leaves, by calling what is yielded on a condition that holds."""
        head, after = self._label(), self._label()

        def leave_if(condition: str) -> None:
            self._block = block = self._label()
            self._lines += [f"br i1 {condition}, label %{after}, label %{block}", f"{block}:"]

        self._lines += [f"br label %{head}", f"{head}:"]
        self._block = head
        yield leave_if
        self._lines += [f"br label %{head}", f"{after}:"]
        self._block = after

    def _label(self) -> str:
        return f"b{next(self._numbers)}"
