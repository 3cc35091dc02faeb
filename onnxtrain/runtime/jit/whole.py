"""Compile a whole step, so that many steps take one call and no time goes between operators."""

import numpy as np

from onnxtrain.graph import Array
from onnxtrain.runtime.feeds import Feeds, Gathered
from onnxtrain.runtime.jit.arena import Arena
from onnxtrain.runtime.jit.lowering import lower, matrix
from onnxtrain.runtime.jit.machine import this_machine
from onnxtrain.runtime.jit.nodes import Node, Shape
from onnxtrain.runtime.state import Stateful
from onnxtrain.runtime.step import StepGraph


class WholeStep:
    """Advances a state by a stack of batches. Raises NotCompilableError if it cannot be made."""

    def __init__(self, step: StepGraph, threads: int) -> None:
        machine, self._dtype = this_machine(), step.loss.dtype
        results, batch = list(step.updated.values()), step.batch_read()
        values = [*step.state.values(), *batch.values()]
        inputs = {x: Node("input", matrix(x.static_shape), self._dtype) for x in values}
        updated = dict(zip(step.updated, lower(results, inputs, self._dtype), strict=True))

        self._arena = arena = Arena(machine, self._dtype, threads)
        self._state = {key: inputs[value] for key, value in step.state.items()}
        self._fed = {name: inputs[value].shape for name, value in batch.items()}
        for node in self._state.values():
            arena.hold(node)
        buffer = 1
        for node in map(inputs.__getitem__, batch.values()):
            arena.fetch(node, buffer)
            buffer += 1 if 1 in node.shape else 2
        arena.replace([{self._state[key]: updated[key] for key in keys} for keys in step.groups()])
        self._routine = arena.routine()
        #: Arenas that are not in use, each with the state's entries in it. One whose run was cut
        #: short is not put back, since a thread may still be at work in it.
        self._idle: list[tuple[Array, dict[str, Array]]] = []

    def __call__(self, state: Stateful, feeds: Feeds) -> None:
        steps = np.size(feeds["rows"])
        fed = [
            x for name, shape in self._fed.items() for x in self._buffers(feeds[name], steps, shape)
        ]
        memory, views = self._workspace()
        for key, view in views.items():
            view[...] = state.current.views[key].reshape(view.shape)
        self._routine([memory, *fed], steps)
        target = state.spare()
        for key, view in views.items():
            target.views[key].reshape(view.shape)[...] = view
        state.current = target
        self._idle.append((memory, views))

    def _buffers(self, feed: object, steps: int, shape: Shape) -> list[Array]:
        """Give a feed as `Arena.fetch` reads it. The kernels rely on the sizes checked here."""
        rows, columns = shape
        if 1 not in shape and isinstance(feed, Gathered) and feed.table.dtype == self._dtype:
            table = np.ascontiguousarray(feed.table).reshape(len(feed.table), columns)
            index = feed.index.astype(np.int64).reshape(steps * rows)
            if index.view(np.uint64).max() < len(table):
                return [table, index]
        stack = np.ascontiguousarray(feed, self._dtype).reshape(steps, rows, columns)
        return [stack] if 1 in shape else [stack, np.arange(steps * rows, dtype=np.int64)]

    def _workspace(self) -> tuple[Array, dict[str, Array]]:
        try:
            return self._idle.pop()
        except IndexError:
            memory = self._arena.allocate()
            return memory, {key: self._arena.view(memory, x) for key, x in self._state.items()}
