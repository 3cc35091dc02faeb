"""Decide which nodes are stored, so that all others are computed where they are read."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from onnxtrain.runtime.jit.code import Place
from onnxtrain.runtime.jit.nodes import Node, Shape

#: Inputs of one shape, each with its next value.
Group: TypeAlias = Mapping[Node, Node]

_IN_MEMORY = frozenset({"input", "constant", "view"})
_FROM_MEMORY = frozenset({"view", "transpose", "product"})
REDUCTIONS = frozenset({"down", "across"})


@dataclass(frozen=True)
class Sweep:
    """One pass over a matrix, which reads an element of each operand before it writes any."""

    shape: Shape
    reads: Mapping[Node, Place]
    #: The nodes that are computed on the way, in order.
    body: Sequence[Node]
    writes: Mapping[Place, Node]

    @classmethod
    def of(cls, writes: Mapping[Place, Node], places: Mapping[Node, Place]) -> Self:
        """Compute `writes` from the nearest nodes that have `places`."""
        nodes = in_order(writes.values(), places)
        reads = {node: places[node] for node in nodes if node in places}
        body = [node for node in nodes if node not in places]
        if body and body[-1].kind in REDUCTIONS:
            return cls(body[-1].operands[0].shape, reads, body, writes)
        rows, columns = shape = next(iter(writes.values())).shape
        whole, stride = cls(shape, reads, body, writes), next(iter(writes)).stride
        # If all matrices are laid out alike and only scalars broadcast, each is one long row.
        layouts = {(place.stride, place.step) for place in (*reads.values(), *writes)}
        if rows == 1 or layouts - {(0, 0), (stride, int(columns > 1))}:
            return whole
        length = (rows - 1) * stride + columns
        return whole._with((1, length), lambda p: p._replace(stride=0, step=int(p.stride > 0)))

    def split(self, count: int, lanes: int) -> list[Self]:
        """Cut it into parts that can run side by side, between rows or else between vectors."""
        rows, columns = map(range, self.shape)
        kind = self.body[-1].kind if self.body else None
        if kind == "across" or (kind != "down" and len(rows) > 1):
            return [self.part(each, columns) for each in shares(len(rows), count)]
        return [self.part(rows, each) for each in shares(len(columns), count, lanes)]

    def part(self, rows: range, columns: range) -> Self:
        return self._with((len(rows), len(columns)), lambda p: p.moved(rows.start, columns.start))

    def _with(self, shape: Shape, change: Callable[[Place], Place]) -> Self:
        reads = {node: change(place) for node, place in self.reads.items()}
        writes = {change(place): node for place, node in self.writes.items()}
        return replace(self, shape=shape, reads=reads, writes=writes)


def shares(size: int, count: int, unit: int = 1) -> list[range]:
    """Cut ``range(size)`` into at most `count` even parts, at multiples of `unit`."""
    length = -(-size // (count * unit)) * unit
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def fuse(groups: Sequence[Group]) -> tuple[list[Node], Sequence[Group]]:
    """Choose the nodes to store, in order, before each of `groups` is written by one sweep."""
    merged = _merge_equal(value for group in groups for value in group.values())
    groups = [{old: merged[new] for old, new in group.items()} for group in groups]
    nodes = in_order(value for group in groups for value in group.values())
    stored = _choose_stored(nodes, groups)
    return [node for node in nodes if node in stored], groups


def _choose_stored(nodes: Sequence[Node], groups: Sequence[Group]) -> set[Node]:
    """A node is computed on the way if only one sweep reads it, and reads each element once."""
    stored: set[Node] = set()
    readers: dict[Node, set[Hashable]] = defaultdict(set)
    for index, group in enumerate(groups):
        for value in group.values():
            readers[value].add(index)
    for node in reversed(nodes):
        if node.kind == "literal":
            continue
        if node.kind in _IN_MEMORY | _FROM_MEMORY | REDUCTIONS or len(readers[node]) > 1:
            stored.add(node)
        for operand in node.operands:
            readers[operand] |= {node} if node in stored else readers[node]
            is_broadcast = operand.shape != node.shape and node.kind not in REDUCTIONS
            if operand.kind != "literal" and (is_broadcast or node.kind in _FROM_MEMORY):
                stored.add(operand)
    return stored


def _merge_equal(results: Iterable[Node]) -> dict[Node, Node]:
    """Have the readers of equal expressions share one. Returns each node's representative."""
    merged: dict[Node, Node] = {}
    seen: dict[Hashable, Node] = {}
    for node in in_order(results):
        node.operands = tuple(map(merged.__getitem__, node.operands))
        is_data = node.kind in ("input", "constant")
        key = node if is_data else (node.kind, node.shape, node.operands, node.detail)
        merged[node] = seen.setdefault(key, node)
    return merged


def in_order(results: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes behind `results`, each after its operands. Those in `stop` count as leaves."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(results))]
    while stack:
        if node := next((x for x in stack[-1][1] if x not in seen), None):
            seen.add(node)
            stack.append((node, iter(() if node in stop else node.operands)))
        elif done := stack.pop()[0]:
            order.append(done)
    return order
