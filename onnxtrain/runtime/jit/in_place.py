"""Leave gradients to onnxruntime, and compile the update into one pass over the state."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxtrain.graph import Array, Arrays, Value
from onnxtrain.graph.values import ABSENT, Op
from onnxtrain.runtime.cost import size_of
from onnxtrain.runtime.jit import kernels
from onnxtrain.runtime.jit.code import Code, Place
from onnxtrain.runtime.jit.fusion import Sweep, in_order
from onnxtrain.runtime.jit.lowering import ELEMENTWISE, lower, matrix
from onnxtrain.runtime.jit.machine import this_machine
from onnxtrain.runtime.jit.nodes import Node, NotCompilableError
from onnxtrain.runtime.jit.routine import Routine
from onnxtrain.runtime.step import StepGraph

# Starting a thread takes as long as updating a tenth of this many numbers.
_NUMBERS_PER_THREAD = 2**21


class InPlaceUpdate:
    """The elementwise end of a step. Raises NotCompilableError if it cannot be made.

    Its buffers are the constants, side by side, then the state's entries, and then `needs`.
    """

    def __init__(self, step: StepGraph, threads: int) -> None:
        machine, self._dtype, self._state = this_machine(), step.loss.dtype, step.state
        self._own = {value: buffer for buffer, value in enumerate(step.state.values(), 1)}
        #: The values that it must be given, each with its buffer. They are mostly gradients.
        self.needs: dict[Value, int] = {}
        self._constants = np.zeros(0, self._dtype)
        sweeps = [self._sweep(step, keys) for keys in step.groups()]

        threads = max(1, min(threads, sum(map(size_of, self._own)) // _NUMBERS_PER_THREAD))
        calls = []
        for sweep in sweeps:
            for part, lanes in _parts(sweep, machine.lanes(self._dtype), threads):
                calls.append(code := Code(self._dtype, lanes))
                kernels.sweep(code, part)
        self._routine = Routine(machine, [calls], threads)

    def __call__(self, state: Arrays, given: Sequence[Array]) -> None:
        arrays = [*map(state.__getitem__, self._state), *given]
        for array, value in zip(arrays, [*self._own, *self.needs], strict=True):
            is_right = array.shape == value.shape and array.dtype == self._dtype
            if not is_right or not array.flags.c_contiguous:  # The kernels rely on this.
                raise ValueError(f"The model gives {array.dtype}{list(array.shape)} for {value}.")
        self._routine([self._constants, *arrays])

    def _sweep(self, step: StepGraph, keys: Sequence[str]) -> Sweep:
        results = [step.updated[key] for key in keys]
        # Other entries of the state may be overwritten by then, so those are needed as copies.
        own = {step.state[key]: self._own[step.state[key]] for key in keys}
        inputs, places = {}, {}
        for value in _operands(results, step.loss):
            inputs[value] = node = Node("input", matrix(value.static_shape), self._dtype)
            places[node] = Place.of(node.shape, own.get(value) or self._need(value))
        nodes = lower(results, inputs, self._dtype)
        for node in in_order(nodes):
            if node.kind == "constant":
                places[node] = Place.of(node.shape, 0, len(self._constants))
                self._constants = np.append(self._constants, node.detail)
            elif node.kind == "view":
                source = places[node.operands[0]]
                places[node] = Place.of(node.shape, source.buffer, source.offset)
        targets = (Place.of(nodes[0].shape, buffer) for buffer in own.values())
        return Sweep.of(dict(zip(targets, nodes, strict=True)), places)

    def _need(self, value: Value) -> int:
        return self.needs.setdefault(value, 1 + len(self._own) + len(self.needs))


def _operands(results: Sequence[Value], loss: Value) -> list[Value]:
    """Go back from `results` through what one sweep can compute, to the values that it reads."""
    operands, pending = [], list(dict.fromkeys(results))
    for value in pending:
        if value.op and value is not loss and _fits(value.op, results[0]):
            pending += [x for x in dict.fromkeys(value.op.inputs) if x not in pending]
        elif value.constant is None and value is not ABSENT:
            operands.append(value)
    return operands


def _fits(op: Op, like: Value) -> bool:
    """Tell whether an operator can be computed in a sweep over a tensor such as `like`."""
    if op.kind not in ELEMENTWISE or op.output.shape != like.shape:
        return False
    try:
        given = (x for x in op.inputs if x is not ABSENT)
        inputs = {x: Node("input", matrix(x.static_shape), like.dtype) for x in given}
        lower([op.output], inputs, like.dtype)
    except NotCompilableError:
        return False
    return True


def _parts(sweep: Sweep, lanes: int, threads: int) -> Iterator[tuple[Sweep, int]]:
    """Cut a sweep into parts of whole vectors and the columns left over, each with its lanes."""
    rows, columns = sweep.shape
    if whole := columns - columns % lanes:
        for part in sweep.part(range(rows), range(whole)).split(threads, lanes):
            yield part, lanes
    if whole < columns:
        yield sweep.part(range(rows), range(whole, columns)), 1
