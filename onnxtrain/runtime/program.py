"""A compiled step, whichever back end made it, and the state that it advances."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxtrain.graph import Array, Arrays, DType
from onnxtrain.graph.varying import Assumptions, Sizes
from onnxtrain.runtime.devices import Device
from onnxtrain.runtime.feeds import Feeds
from onnxtrain.runtime.state import Stateful

#: The entry of the state that adds up each step's loss, times its number of rows.
TOTAL = "total"
# Tiny numbers are zeroed this often. In between, a decay of 0.9 cannot make them denormal.
_FLUSH_STEPS = 128


@dataclass(frozen=True)
class Program:
    """A compiled step. Besides the step's batch it takes ``rows``, the number of real rows."""

    #: Advances a state by the steps that it is fed.
    run: Callable[[Stateful, Feeds], None]
    device: Device
    #: The shape and dtype of each entry of the state, and the shape of each input of one step.
    state: Mapping[str, tuple[tuple[int, ...], DType]]
    batch: Mapping[str, tuple[Any, ...]]
    #: If above 0, up to this many steps' batches are stacked along a new first axis.
    steps_per_call: int
    #: About how long a step takes on one core. All back ends give the same estimate.
    seconds: float
    #: Whether it can make denormal numbers, which are very slow to compute with.
    makes_denormals: bool = True
    assumptions: Assumptions = field(default_factory=Assumptions)
    #: Frees the memory that runs have taken. The next one then takes longer to start.
    release: Callable[[], object] | None = None

    def sized(self, sizes: Sizes) -> Program:
        """Fit a program whose sizes vary to one shape of batch."""
        batch = {name: sizes.of(dims) for name, dims in self.batch.items()}
        return replace(
            self, run=lambda x, feeds: self.run(x, {**feeds, **sizes.feeds}), batch=batch
        )

    def allocate(self, arrays: Arrays) -> StepState:
        """Copy a state to the device. The entries that `arrays` lacks start at zero."""
        state = {key: np.zeros(shape, dtype) for key, (shape, dtype) in self.state.items()}
        for key in state.keys() & arrays.keys():
            state[key][...] = arrays[key]
        return StepState(state, self.device)


def flush_denormals(arrays: Iterable[Array], steps: range) -> None:
    """Zero tiny numbers in place, if that is due after the steps with these numbers."""
    if steps.start // _FLUSH_STEPS != steps.stop // _FLUSH_STEPS:
        for array in arrays:
            np.multiply(array, np.abs(array) > np.finfo(array.dtype).tiny * 1e12, out=array)


class StepState(Stateful):
    """The state that programs advance, with the sum of the losses of their rows."""

    @property
    def keys(self) -> list[str]:
        return [key for key in self.current.values if key != TOTAL]

    def advance(self, program: Program, feeds: Feeds, steps: range) -> bool:
        """Take the steps with these numbers. Return False if the loss is seen to diverge."""
        program.run(self, feeds)
        if not (views := self.current.views):
            return True  # To look would wait for the device.
        if program.makes_denormals:
            flush_denormals((views[key] for key in self.keys), steps)
        return math.isfinite(views[TOTAL])

    def take_total(self) -> float:
        """Read the sum of the losses, and start the next sum at zero."""
        total = self.current.read(TOTAL)
        found = float(total)
        self.current.write(TOTAL, np.zeros_like(total))
        return found
