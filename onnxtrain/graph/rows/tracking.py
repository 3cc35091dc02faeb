"""Follow the rows of a batch through a graph.

Rows mix if one row's result can depend on another row, on its own place in the batch, or on the
number of rows. That is decided from the operators, since a weight of zero would hide it from any
sample. An operator without a rule counts as mixing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from onnxtrain.graph.control import feedback
from onnxtrain.graph.rows.axes import AXIS_RULES, broadcast_axis
from onnxtrain.graph.rows.indexing import numbering, own_rows, step_after
from onnxtrain.graph.rows.merging import in_blocks, reshaped
from onnxtrain.graph.rows.states import PLAIN, Mixing, RowAxis, State
from onnxtrain.graph.values import Array, Op, Value, ops_behind

#: Two numbers of rows to trace with. What differs between the traces follows from that number.
#: They are too large for the builder to fold any tensor that has rows.
COUNTS = (263, 269)

# The input that only gives a result its size, and so may hold the number of rows.
_SIZES = {"ConstantOfShape": 0, "Resize": 3, "Slice": 2}
_SIZES |= dict.fromkeys(["Expand", "Range", "Reshape", "Tile"], 1)
_FILLS = ("ConstantOfShape", "Expand", "Tile")
_RESHAPES = ("Flatten", "Reshape")
# These pair an operand that has no rows with the rows of another, as broadcasting does.
# Along the rows these surely mix them. What others do may be undone, as by a second Gather.
_POOLING = ("Cum", "GRU", "LSTM", "LayerNorm", "LogSoftmax", "Reduce", "RNN", "Softmax")
_BY_POSITION = ("GatherElements", "ScatterElements")
_PAIRING = ("Concat", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN", *_BY_POSITION)

#: The inputs that have rows, each with its axis, and the values of interest.
Traced: TypeAlias = tuple[Mapping[Value, int], Sequence[Value]]


def track_rows(trace: Callable[[int], Traced], counts: Sequence[int] = COUNTS) -> "RowMap":
    """Trace for each number of rows, and follow them through the first of those graphs.

    One count suffices for a graph that takes no other, or that never reads a shape.
    """
    (inputs, outputs), *others = map(trace, counts)
    found = RowMap(counts[0], outputs)
    found.states.update({x: State(RowAxis(axis)) for x, axis in inputs.items()})
    found.follow(ops_behind(outputs), ops_behind(others[0][1]) if others else None)
    return found


@dataclass
class RowMap:
    """What is known of the rows in each value of a graph."""

    n_rows: int
    outputs: Sequence[Value]
    states: dict[Value, State] = field(default_factory=dict)
    #: The operators that work along the rows.
    crossings: set[Op] = field(default_factory=set)
    #: The unknown sizes that belong to an axis with rows.
    _symbols: set[str] = field(default_factory=set)

    def axis(self, value: Value) -> RowAxis | None:
        """Find where a value has its rows. After mixing that may not be known."""
        return self._state(value).rows

    def mixing(self, value: Value) -> Mixing | None:
        state = self._state(value)
        return state.mixing or (Mixing(repr(value.op)) if state.counts or state.step else None)

    def _state(self, value: Value) -> State:
        return self.states.get(value, PLAIN)

    def follow(self, ops: Sequence[Op], twins: Sequence[Op] | None) -> None:
        """Visit `ops`, beside the same operators as traced for another number of rows."""
        for op, twin in zip(ops, [*(twins or ()), *ops], strict=False):
            if (op.kind, len(op.inputs)) != (twin.kind, len(twin.inputs)):
                results = [State(mixing=Mixing(repr(op)))] * len(op.outputs)
            else:
                given = [self._read(x, y) for x, y in zip(op.inputs, twin.inputs, strict=True)]
                results = (self._nested if op.bodies else self._apply)(op, twin, given)
            self.states.update(zip(op.outputs, results, strict=False))

    def _read(self, x: Value, twin: Value) -> State:
        if x.constant is not None and x is not twin:
            return State(counts=_differ(x.constant, twin.constant))
        if x.symbolic is not None and twin.symbolic is not None:
            pairs = zip(x.symbolic.flat, twin.symbolic.flat, strict=False)
            counts = any(a in self._symbols if isinstance(a, str) else a != b for a, b in pairs)
            return State(counts=counts)
        return self._state(x)

    def _apply(self, op: Op, twin: Op, given: list[State]) -> list[State]:
        if op.kind in ("Shape", "Size", "SequenceLength", "OptionalHasElement"):
            rows = given[0].rows if op.kind in ("Shape", "Size") else None
            if rows and op.input.shape and isinstance(size := op.input.shape[rows.axis], str):
                self._symbols.add(size)
            return [State(counts=rows is not None)]
        if not any(state.step for state in given) and (blocks := in_blocks(op, given, self.n_rows)):
            mixing = next((state.mixing for state in given if state.mixing), None)
            return [State(rows, mixing) for rows in blocks]
        if (sized := _SIZES.get(op.kind, len(given))) < len(given) and given[sized].counts:
            given[sized] = PLAIN
            if not given[0].rows and not given[0].mixing and not given[0].counts:
                return [self._made_for_rows(op, twin)]
        mixing = next((state.mixing for state in given if state.mixing), None)
        if not any(state.rows for state in given):
            return [State(None, mixing, any(state.counts for state in given))] * len(op.outputs)
        if own := own_rows(op, given, self.n_rows):
            return [State(own, mixing)]

        given = [numbering(op, x, self.n_rows) or s for x, s in zip(op.inputs, given, strict=True)]
        step = step_after(op, given)
        found = [self._moved(op, i, state.rows) for i, state in enumerate(given) if state.rows]
        axes = next((each for each in found if each), None)
        apart = all(each == axes for each in found) and not any(state.counts for state in given)
        if not (axes and apart and step is not None and self._is_even(op, given, axes)):
            self.crossings.add(op)
            mixing = mixing or Mixing(repr(op), known=op.kind.startswith(_POOLING))
            axes = axes or _still_there(op, given)
        padded = [*(axes or ()), *[None] * len(op.outputs)]
        return [State(rows, mixing, step=step or 0) for rows in padded]

    def _made_for_rows(self, op: Op, twin: Op) -> State:
        """Describe a tensor that takes only its size from the batch."""
        sizes = zip(op.output.shape or (), twin.output.shape or (), strict=False)
        grown = {axis: a for axis, (a, b) in enumerate(sizes) if isinstance(a, int) and a != b}
        rows = next((RowAxis(axis) for axis, n in grown.items() if n % self.n_rows == 0), None)
        if op.kind == "Range" and grown == {0: self.n_rows} and op.input.scalar == 0:
            return State(rows, step=1)
        if op.kind in (*_FILLS, "Reshape") and len(grown) == bool(rows):
            return State(rows)
        return State(rows, Mixing(repr(op)))  # Such as a table of positions, cut to the batch.

    def _moved(self, op: Op, index: int, rows: RowAxis) -> list[RowAxis] | None:
        """Find where an input's rows are in each output, unless the operator works along them."""
        if op.kind in _RESHAPES:
            found = None if index else reshaped(op, rows, self.n_rows)
            return [found] if found else None
        axes = AXIS_RULES[op.kind](op, index, rows.axis) if op.kind in AXIS_RULES else None
        if axes is None:
            return None
        each = axes if isinstance(axes, tuple) else [axes] * len(op.outputs)
        return [replace(rows, axis=axis) for axis in each]

    def _is_even(self, op: Op, given: Sequence[State], axes: Sequence[RowAxis]) -> bool:
        """Tell whether the operands without rows, in a fixed batch, are the same for each row."""
        if op.kind in _BY_POSITION and not _all_have(op, axes[0].axis):
            return False
        if AXIS_RULES.get(op.kind) is not broadcast_axis and op.kind not in _PAIRING:
            return True
        outer = axes[0].outer
        for index, (x, state) in enumerate(zip(op.inputs, given, strict=True)):
            for axis, size in enumerate(() if state.rows else x.shape or ()):
                if isinstance(size, int) and size and size % (outer * self.n_rows) == 0:
                    rows = RowAxis(axis, outer)
                    if self._moved(op, index, rows) == axes and self._varies(x, rows):
                        return False
        return True

    def _varies(self, x: Value, rows: RowAxis) -> bool:
        if x.constant is None:
            # It is even if it gets its rows from a fill, or from a constant such as a zero state.
            ops = ops_behind([x])
            leaves = [leaf for op in ops for leaf in op.inputs if self.n_rows in (leaf.shape or ())]
            stored = [leaf.constant for leaf in leaves if leaf.constant is not None]
            filled = any(op.kind in _FILLS for op in ops) or any(map(_is_uniform, stored))
            return not filled or any(a.shape == x.shape and not _is_uniform(a) for a in stored)
        ahead = rows.outer * math.prod(x.constant.shape[: rows.axis])
        by_row = x.constant.reshape(ahead, self.n_rows, -1)
        return not _equal(by_row, np.broadcast_to(by_row[:, :1], by_row.shape))

    def _nested(self, op: Op, twin: Op, given: list[State]) -> list[State]:
        """Follow the rows through If, Loop or Scan."""
        states = feedback(op)
        if op.kind == "If":
            yes, no = (self._enter(op, twin, branch, []) for branch in range(2))
            return _steered(op, [a.merged(b, op) for a, b in zip(yes, no, strict=True)], given)
        if op.kind == "Scan":
            given[len(states) :] = [state.shifted(-1, op) for state in given[len(states) :]]
        before = None
        while given != before:  # States only ever gain, so this ends.
            before, ends = list(given), self._enter(op, twin, 0, given)
            for output, index in states.items():
                given[index] = given[index].merged(ends[output], op)
        results = [
            given[states[i]] if i in states else x.shifted(1, op) for i, x in enumerate(ends)
        ]
        if op.kind == "Loop":
            return _steered(op, results[1:], [*given[:2], results[0]])
        return _steered(op, results, [State(mixing=x.mixing) for x in given[len(states) :]])

    def _enter(self, op: Op, twin: Op, which: int, given: Sequence[State]) -> list[State]:
        body, other = op.bodies[which], twin.bodies[which]
        self.states.update(zip(body.inputs, given, strict=False))
        self.follow(body.ops, None if op is twin else other.ops)
        return [self._read(x, y) for x, y in zip(body.outputs, other.outputs, strict=True)]


def _steered(op: Op, results: list[State], controls: Sequence[State]) -> list[State]:
    """All rows take one path, so they mix if anything about them chooses it."""
    if all(state == PLAIN for state in controls):
        return results
    mixing = next((state.mixing for state in controls if state.mixing), Mixing(repr(op)))
    return [state.mixed(mixing) for state in results]


def _still_there(op: Op, given: Sequence[State]) -> list[RowAxis] | None:
    """An operator that works along the rows, and keeps the shape, leaves them where they were."""
    rows = given[0].rows
    return [rows] if rows and op.output.shape and op.output.shape == op.input.shape else None


def _all_have(op: Op, axis: int) -> bool:
    """Tell whether all inputs have one size on this axis. These operators do not broadcast."""
    sizes = {x.shape[axis] for x in op.inputs if x.shape}
    return sum(isinstance(size, int) for size in sizes) <= 1


def _is_uniform(array: Array) -> bool:
    return bool((array == array.flat[:1]).all())


def _differ(a: Array, b: Array | None) -> bool:
    if b is None or a.shape != b.shape:
        return b is None or not (a.size and b.size and _is_uniform(np.append(a, b)))
    return a.size <= 256 and not _equal(a, b)  # Anything larger is a weight.


def _equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
