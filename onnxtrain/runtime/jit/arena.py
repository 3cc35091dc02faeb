"""Lay out a step's matrices in one block of memory, and list the kernels that fill them."""

import math
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np

from onnxtrain.graph import Array, DType
from onnxtrain.runtime.jit import kernels
from onnxtrain.runtime.jit.code import Code, Place
from onnxtrain.runtime.jit.fusion import Group, Sweep, fuse, in_order, shares
from onnxtrain.runtime.jit.machine import Machine
from onnxtrain.runtime.jit.nodes import Node, Shape
from onnxtrain.runtime.jit.routine import Routine

_P = ParamSpec("_P")
_CACHE_LINE = 64
# A thread is worth a few microseconds of work. An element costs as much as so many products.
_ELEMENTS_PER_THREAD, _PRODUCTS_PER_ELEMENT = 2**14, 8


class Arena:
    """Buffer 0 of a routine. Rows are padded to whole vectors, so no loop needs a remainder.

    The padding holds any numbers at all. They reach no result, since reductions mask them.
    """

    def __init__(self, machine: Machine, dtype: DType, threads: int) -> None:
        self._threads = threads
        self._machine, self._dtype, self._lanes = machine, dtype, machine.lanes(dtype)
        self._size = 0
        self._places: dict[Node, Place] = {}
        #: Where each input and constant lies.
        self._homes: dict[Node, Place] = {}
        self._stages: list[list[Code]] = []
        self._is_shared = False

    def hold(self, node: Node) -> None:
        """Make room for an input or a constant."""
        self._homes[node] = self._places[node] = self._reserve(node.shape)

    def fetch(self, node: Node, buffer: int) -> None:
        """Have each step begin by copying an input from other buffers.

        A row or a column comes from a stack in `buffer`. The rows of any other matrix come from a
        table there, by a stack of row numbers in the next buffer.
        """
        self.hold(node)
        (rows, columns), source, home = node.shape, Place(buffer), self._homes[node]
        if 1 in node.shape:
            self._stages.append([self._call(kernels.fetch, rows * columns, source, home)])
            return
        places, parts = (source, Place(buffer + 1), home), shares(rows, self._parts(rows * columns))
        self._stages.append([self._call(kernels.gather, node.shape, x, *places) for x in parts])

    def replace(self, groups: Sequence[Group]) -> None:
        """Have each step compute the next values of inputs, and write them over the old ones."""
        stored, groups = fuse(groups)
        for node in stored:
            self._store(node)
        replaced: set[Node] = set()
        for group in groups:
            # What is overwritten by then, or is read here in another shape, is copied first.
            replaced.update(group)
            for node in in_order(group.values(), self._places):
                source = node.operands[0] if node.kind == "view" else node
                if source in replaced and node not in group:
                    self._store_by_sweep(node)
        for group in groups:
            self._sweep({self._homes[old]: new for old, new in group.items()})

    def routine(self) -> Routine:
        return Routine(self._machine, self._stages, self._threads if self._is_shared else 1)

    def allocate(self) -> Array:
        """Make the block of memory, with the constants in it."""
        memory = aligned_zeros(self._size, self._dtype)
        for node in self._homes:
            if node.kind == "constant":
                self.view(memory, node)[...] = node.detail
        return memory

    def view(self, memory: Array, node: Node) -> Array:
        (rows, columns), place = node.shape, self._homes[node]
        stride = place.stride or columns
        return memory[place.offset :][: rows * stride].reshape(rows, stride)[:, :columns]

    def _store(self, node: Node) -> None:
        operands = node.operands
        if node.kind == "constant":
            self.hold(node)
        elif node.kind == "view":
            self._places[node] = Place.of(node.shape, 0, self._places[operands[0]].offset)
        elif node.kind == "transpose":
            self._places[node] = place = self._reserve(node.shape)
            source = self._places[operands[0]]
            self._stages.append([self._call(kernels.transpose, node.shape, source, place)])
        elif node.kind == "product":
            self._places[node] = self._reserve(node.shape)
            self._multiply(node)
        elif node.kind != "input":
            self._store_by_sweep(node)

    def _multiply(self, node: Node) -> None:
        (rows, columns), inner = node.shape, node.operands[1].shape[0]
        places, stage = [self._places[x] for x in (*node.operands, node)], []
        for part in shares(rows, self._parts(rows * columns * inner // _PRODUCTS_PER_ELEMENT)):
            tiles = kernels.tiles((len(part), columns), self._lanes, self._machine.registers)
            stage += [self._call(kernels.product, node, places, t, part, v) for t, v in tiles]
        self._stages.append(stage)

    def _store_by_sweep(self, node: Node) -> None:
        self._sweep({(place := self._reserve(node.shape)): node})
        self._places[node] = place

    def _sweep(self, writes: dict[Place, Node]) -> None:
        sweep = Sweep.of(writes, self._places)
        parts = sweep.split(self._parts(math.prod(sweep.shape)), self._lanes)
        self._stages.append([self._call(kernels.sweep, part) for part in parts])

    def _parts(self, elements: int) -> int:
        """Choose among how many threads to share a loop."""
        count = max(1, min(self._threads, elements // _ELEMENTS_PER_THREAD))
        self._is_shared |= count > 1
        return count

    def _reserve(self, shape: Shape) -> Place:
        rows, columns = shape
        line = _CACHE_LINE // self._dtype.itemsize
        stride = 1 if columns == 1 else _round_up(columns, self._lanes)
        if stride % (8 * line) == 0:
            stride += line  # Or a column's entries would all compete for a few sets of the cache.
        place = Place.of(shape, 0, self._size, stride)
        self._size += _round_up(rows * stride, line)
        return place

    def _call(
        self, kernel: Callable[Concatenate[Code, _P], None], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Code:
        kernel(code := Code(self._dtype, self._lanes), *args, **kwargs)
        return code


def aligned_zeros(size: int, dtype: DType) -> Array:
    """Make an array that starts at a cache line."""
    memory = np.zeros(size + _CACHE_LINE, dtype)
    return memory[-memory.ctypes.data % _CACHE_LINE // dtype.itemsize :][:size]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
