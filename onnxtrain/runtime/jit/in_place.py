"""Leave gradients to onnxruntime, and compile the update into one pass over the state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnxtrain.graph import Array, Value
from onnxtrain.graph.values import ABSENT, Op
from onnxtrain.runtime.cost import size_of
from onnxtrain.runtime.jit import kernels
from onnxtrain.runtime.jit.code import Code, Place
from onnxtrain.runtime.jit.fusion import Sweep, in_order
from onnxtrain.runtime.jit.lowering import ELEMENTWISE, lower, matrix
from onnxtrain.runtime.jit.machine import Routine, this_machine
from onnxtrain.runtime.jit.nodes import Node, NotCompilableError
from onnxtrain.runtime.step import StepGraph

# Starting a thread takes as long as updating a tenth of this many numbers.
_NUMBERS_PER_THREAD = 2**21


class InPlaceUpdate:
    """The elementwise end of a step. Raises NotCompilableError if it cannot be made."""

    def __init__(self, step: StepGraph, threads: int) -> None:
        machine, self._dtype = this_machine(), step.loss.dtype
        self._step, self._keys = step, list(step.state)
        #: The values that it must be given, each with its buffer. Those before hold the
        #: constants, and then the state.
        self.needs: dict[Value, int] = {}
        self._constants: list[Array] = [np.zeros(0, self._dtype)]
        sweeps = [self._sweep(keys) for keys in step.groups()]
        self._constants = [np.concatenate(self._constants)]

        size = sum(map(size_of, step.state.values()))
        threads, lanes = (
            max(1, min(threads, size // _NUMBERS_PER_THREAD)),
            machine.lanes(self._dtype),
        )
        shares: list[list[Code]] = [[] for _ in range(threads)]
        for sweep in sweeps:
            for share, part, width in _parts(sweep, lanes, threads):
                shares[share].append(code := Code(self._dtype, width))
                kernels.sweep(code, part)
        self._routines = [Routine(machine, calls) for calls in shares if calls]

    def __call__(self, state: Mapping[str, Array], given: Sequence[Array]) -> None:
        arrays = [*(state[key] for key in self._keys), *given]
        for array, value in zip(arrays, [*self._step.state.values(), *self.needs], strict=True):
            is_right = array.shape == value.shape and array.dtype == self._dtype
            if not is_right or not array.flags.c_contiguous:  # The kernels rely on this.
                raise ValueError(f"The model gives {array.dtype}{list(array.shape)} for {value}.")
        buffers, (first, *others) = [*self._constants, *arrays], self._routines
        if not others:
            return first(buffers)
        with ThreadPoolExecutor(len(others)) as pool:
            running = [pool.submit(routine, buffers) for routine in others]
            first(buffers)
        for future in running:
            future.result()

    def _sweep(self, keys: Sequence[str]) -> Sweep:
        step, dtype = self._step, self._dtype
        own = {step.state[key]: 1 + self._keys.index(key) for key in keys}
        results = [step.updated[key] for key in keys]
        inputs, places = {}, {}
        for value in _operands(
            results, lambda op: op.output is not step.loss and _fits(op, results[0])
        ):
            buffer = own.get(value) or self.needs.setdefault(
                value, 1 + len(self._keys) + len(self.needs)
            )
            inputs[value] = node = Node("input", matrix(value.static_shape), dtype)
            places[node] = Place.of(node.shape, buffer)
        nodes = lower(results, inputs, dtype)
        for node in in_order(nodes):
            if node.kind == "constant":
                places[node] = Place.of(node.shape, 0, sum(map(len, self._constants)))
                self._constants.append(node.detail.ravel())
            elif node.kind == "view":
                places[node] = Place.of(node.shape, *places[node.operands[0]][:2])
        writes = {
            Place.of(x.shape, buffer): x for x, buffer in zip(nodes, own.values(), strict=True)
        }
        return Sweep.of(writes, places)


def _operands(results: Sequence[Value], takes: Callable[[Op], bool]) -> list[Value]:
    """Go back from `results` through the operators that are taken, to the values that they read."""
    found, pending = dict.fromkeys(results), list(results)
    operands = []
    for value in pending:
        if value.constant is not None or value is ABSENT:
            continue
        if value.op is None or not takes(value.op):
            operands.append(value)
            continue
        pending += [x for x in dict.fromkeys(value.op.inputs) if x not in found]
        found |= dict.fromkeys(value.op.inputs)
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


def _parts(sweep: Sweep, lanes: int, threads: int) -> Iterator[tuple[int, Sweep, int]]:
    """Cut a sweep into a part for each thread and the columns left over, each with its lanes."""
    rows, columns = sweep.shape
    vectors = columns // lanes
    for thread in range(threads):
        down, across = range(rows), range(vectors)
        if rows > 1:
            down = down[rows * thread // threads : rows * (thread + 1) // threads]
        else:
            across = across[vectors * thread // threads : vectors * (thread + 1) // threads]
        if down and across:
            yield thread, sweep.part(down, range(across.start * lanes, across.stop * lanes)), lanes
    if columns % lanes:
        yield 0, sweep.part(range(rows), range(vectors * lanes, columns)), 1
