"""Compile a whole step, so that many steps take one call and no time goes between operators."""

import threading

import numpy as np

from onnxtrain.graph import Array
from onnxtrain.runtime.jit.arena import Arena
from onnxtrain.runtime.jit.lowering import lower, matrix
from onnxtrain.runtime.jit.machine import Routine, this_machine
from onnxtrain.runtime.jit.nodes import Node
from onnxtrain.runtime.state import Feeds, Stateful
from onnxtrain.runtime.step import StepGraph


class WholeStep:
    """Advances a state by a stack of batches. Raises NotCompilableError if it cannot be made."""

    def __init__(self, step: StepGraph) -> None:
        machine, self._dtype = this_machine(), step.loss.dtype
        results, batch = list(step.updated.values()), step.batch_read()
        values = [*step.state.values(), *batch.values()]
        inputs = {x: Node("input", matrix(x.static_shape), self._dtype) for x in values}
        updated = dict(zip(step.updated, lower(results, inputs, self._dtype), strict=True))

        self._arena = arena = Arena(machine, self._dtype)
        self._state = {key: inputs[value] for key, value in step.state.items()}
        self._fed = {name: inputs[value].shape for name, value in batch.items()}
        for node in self._state.values():
            arena.hold(node)
        for buffer, value in enumerate(batch.values(), 1):
            arena.fetch(inputs[value], buffer)
        arena.replace([{self._state[key]: updated[key] for key in keys} for keys in step.groups()])
        self._routine = Routine(machine, arena.calls)
        self._threads = threading.local()

    def __call__(self, state: Stateful, feeds: Feeds) -> None:
        steps = np.size(feeds["rows"])
        # The kernels rely on these sizes, which reshaping checks.
        stacks = [
            np.ascontiguousarray(feeds[name], self._dtype).reshape(steps, *shape)
            for name, shape in self._fed.items()
        ]
        memory, views = self._workspace()
        for key, view in views.items():
            view[...] = state.current.views[key].reshape(view.shape)
        self._routine([memory, *stacks], steps)
        target = state.spare()
        for key, view in views.items():
            target.views[key].reshape(view.shape)[...] = view
        state.current = target

    def _workspace(self) -> tuple[Array, dict[str, Array]]:
        """This thread's arena, and the state's entries in it."""
        if not hasattr(own := self._threads, "views"):
            own.memory = self._arena.allocate()
            own.views = {key: self._arena.view(own.memory, x) for key, x in self._state.items()}
        return own.memory, own.views
