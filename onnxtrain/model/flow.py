"""Follow stored tensors through a graph and its subgraphs, to where they meet the data."""

import math
from collections import defaultdict
from collections.abc import Iterator

from onnxtrain.graph import Op, Value, ops_behind
from onnxtrain.graph.control import feedback
from onnxtrain.graph.importer.domains.quantized.layers import DEQUANTIZE, LAYERS, QUANTIZE
from onnxtrain.graph.values import look_past

_REARRANGE = frozenset({
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze", *DEQUANTIZE, *QUANTIZE,
})  # fmt: skip
# Their sizes or indices may follow the data, and the result still holds only their first input.
_COPIES = ("Expand", "Reshape", "SequenceAt", "Slice", "Tile")


class Flow:
    """The operators whose values reach `scores`, with those of subgraphs ahead of their owner."""

    def __init__(self, scores: Value, stored: set[Value]) -> None:
        self.ops = _contributing(scores)
        #: Values that hold stored tensors only, whatever the data.
        self.stored = set(stored)
        self.readers: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        #: For the result of a subgraph, the outputs and the next state that it becomes.
        self._exits: dict[Value, list[Value]] = defaultdict(list)
        sources = _scanned_from(self.ops)
        for op in self.ops:
            self.stored.update(x for x in op.inputs if sources.get(x) in self.stored)
            for index, value in enumerate(op.inputs):
                self.readers[value].append((op, index))
            if op.bodies:
                self._leave_subgraphs(op)
            elif op.input in self.stored if op.kind in _COPIES else self._are_known(*op.inputs):
                self.stored.update(op.outputs)

    def _are_known(self, *values: Value) -> bool:
        return bool(values) and all(x in self.stored or x.constant is not None for x in values)

    def _leave_subgraphs(self, op: Op) -> None:
        states = feedback(op)
        skipped = len(op.bodies[0].outputs) - len(op.outputs)  # Loop's condition.
        for index, output in enumerate(op.outputs, skipped):
            results = [body.outputs[index] for body in op.bodies]
            for result in results:
                self._exits[result].append(output)
            if index in states:
                self._exits[results[0]].append(op["body"].inputs[states[index]])
                results.append(op.inputs[states[index]])
            if self._are_known(*results):
                self.stored.add(output)

    def uses(self, tensor: Value) -> Iterator[tuple[Op, int]]:
        """Yield where `tensor` meets the data, through any operators that only prepare it."""
        stack, seen = [tensor], set()
        while stack:
            if (value := stack.pop()) in seen:
                continue
            seen.add(value)
            stack.extend(self._exits[value])
            for op, index in self.readers[value]:
                # A number in a formula for a weight, such as an epsilon, is no weight itself.
                number = op.kind not in _REARRANGE and value.shape in ((), (1,))
                prepares = op.output in self.stored and not op.bodies and not number
                if (item := _scanned_item(op, index)) is not None:
                    stack.append(item)
                elif prepares and not self.is_scaling(op, index):
                    stack.extend(op.outputs)
                else:
                    yield op, index

    def is_scaling(self, op: Op, index: int) -> bool:
        """Tell whether an input is a scale or a zero point, also where that is spelled out."""
        if op.kind in (*QUANTIZE, *DEQUANTIZE):
            return index > 0
        if (op.kind, index) not in (("Mul", 0), ("Mul", 1), ("Sub", 1)):
            return False
        other = look_past(op.inputs[1 - index], "Sub")
        if dynamic := other.made_by("DynamicQuantizeLinear"):
            return other is dynamic.outputs[1]
        if (cast := other.made_by("Cast")) is None or cast.input.dtype.kind not in "iu":
            return False
        if cast.input in self.stored and cast.input.dtype.itemsize == 1:
            return _size(op.inputs[index]) < _size(other)  # Or it is a mask on a weight.
        return bool(look_past(other, "Cast", "Add").made_by(*LAYERS))


def is_vector(value: Value) -> bool:
    return _size(value) > 1


def _size(value: Value) -> int:
    return math.prod(value.static_shape or ())


def with_bodies(ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        for body in op.bodies:
            yield from with_bodies(body.ops)
        yield op


def _contributing(scores: Value) -> list[Op]:
    """Keras runs a step of a recurrent layer only to take its shape, which does not count."""
    read, found = {scores}, []
    for op in reversed(list(with_bodies(ops_behind([scores])))):
        if op.kind not in ("Shape", "Size") and not read.isdisjoint(op.outputs):
            read.update(op.inputs, *(body.outputs for body in op.bodies))
            found.append(op)
    return found[::-1]


def _scanned_item(op: Op, index: int) -> Value | None:
    """Find what a Scan's body gets of this input in an iteration, unless that is a number."""
    if op.kind != "Scan" or index < len(op.inputs) - op["num_scan_inputs"]:
        return None
    item: Value = op["body"].inputs[index]
    return item if is_vector(item) else None


def _scanned_from(ops: list[Op]) -> dict[Value, Value]:
    """Find the outermost tensor that each scanned item is cut from, such as a stack of layers."""
    sources: dict[Value, Value] = {}
    for op in reversed(ops):
        for index, whole in enumerate(op.inputs):
            if (item := _scanned_item(op, index)) is not None:
                sources[item] = sources.get(whole, whole)
    return sources
