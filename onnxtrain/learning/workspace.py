"""The compiled sessions and the memory that a component needs in a hand-written loop."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnxtrain.graph import Builder, Value
from onnxtrain.graph.schemas import BASE_OPSET
from onnxtrain.runtime import Device, DeviceValue, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.memory import Tensor, dtype_of, input_like, is_device_value, shape_of

#: Given the builder and a value for each tensor, writes the results.
Formula: TypeAlias = Callable[[Builder, Mapping[str, Value]], Sequence[Value]]

_CACHED_SESSIONS = 256

# Kept beside the components and not in them, because sessions can be neither copied nor pickled,
# and a component's attributes must stay its parameters. By id, as subclasses may be unhashable.
_workspaces: dict[int, Workspace] = {}


@dataclass
class History:
    """What an update rule remembers about one weight tensor."""

    memory: dict[str, DeviceValue]
    steps: int = 0


@dataclass
class Workspace:
    opset: int = BASE_OPSET
    n_tensors: int | None = None
    histories: dict[int, History] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    #: The component's attributes when `sessions` were compiled.
    parameters: dict[str, Any] | None = None
    sessions: dict[Hashable, Session] = field(default_factory=dict)

    @classmethod
    def of(cls, owner: object) -> Workspace:
        """The workspace that lives as long as `owner`."""
        if id(owner) not in _workspaces:
            _workspaces[id(owner)] = cls()
            weakref.finalize(owner, _workspaces.pop, id(owner))
        return _workspaces[id(owner)]

    def restart(self, opset: int | None, n_tensors: int | None) -> None:
        self.opset, self.n_tensors = opset or BASE_OPSET, n_tensors
        self.histories, self.numbers, self.sessions = {}, {}, {}

    def number(self, name: str) -> int:
        """The number of a named weight, which does not change with its place in a dict."""
        return self.numbers.setdefault(name, len(self.numbers))

    def is_for(self, parameters: Mapping[str, Any]) -> bool:
        known = self.parameters
        return (
            known is not None
            and known.keys() == parameters.keys()
            and all(known[name] is value for name, value in parameters.items())
        )

    def run(
        self, name: str, device: Device, formula: Formula, tensors: Mapping[str, Tensor]
    ) -> list[DeviceValue]:
        """The results of `formula`, which is compiled once for each `name` and tensor types."""
        key = (name, device, *((k, dtype_of(x), shape_of(x)) for k, x in tensors.items()))

        def build() -> Session:
            g = Builder(self.opset)
            inputs = {k: input_like(g, k, x) for k, x in tensors.items()}
            outputs = {f"result.{i}": value for i, value in enumerate(formula(g, inputs))}
            return Session.compile(g, inputs, outputs, device)

        return cached(self.sessions, key, build, _CACHED_SESSIONS).run_on_device(tensors)

    def check_target(self, index: int, weight: object) -> None:
        """Check a weight that is to be updated in place, and its number."""
        if index < 0 or (self.n_tensors is not None and index >= self.n_tensors):
            raise ValueError(
                f"There is no tensor {index}: they count from 0, and build_onnx_function was "
                f"given n_tensors={self.n_tensors}."
            )
        if not is_device_value(weight):
            raise TypeError(
                f"A weight is updated in place, so it must be an OrtValue, not {type(weight)}. "
                "See onnxtrain.utils.numpy_to_ort_value."
            )
