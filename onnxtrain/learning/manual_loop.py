"""Run losses, penalties and rules on OrtValues, one call at a time, for hand-written loops."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from onnxtrain.graph import Builder, Tensors, Value
from onnxtrain.graph.schemas import BASE_OPSET
from onnxtrain.learning.step import Memory, Step
from onnxtrain.runtime import Device, DeviceValue, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.memory import (
    Tensor,
    as_feed,
    dtype_of,
    input_like,
    is_device_value,
    overwrite,
    shape_of,
)

#: Given the builder and a value for each tensor, writes the results.
Formula: TypeAlias = Callable[[Builder, Tensors], Sequence[Value]]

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
        """Find the workspace that lives as long as `owner`."""
        if id(owner) not in _workspaces:
            _workspaces[id(owner)] = cls()
            weakref.finalize(owner, _workspaces.pop, id(owner))
        return _workspaces[id(owner)]

    def restart(self, opset: int | None, n_tensors: int | None) -> None:
        self.opset, self.n_tensors = opset or BASE_OPSET, n_tensors
        self.histories, self.numbers, self.sessions = {}, {}, {}

    def number(self, name: str) -> int:
        """Find the number of a named weight, which does not change with its place in a dict."""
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
        """Run `formula`, which is compiled once for each `name` and tensor types."""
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


class UpdateRule(Protocol):
    """The part of `BaseLearningRate` that `take_step` uses."""

    warmup_steps: int

    def clip(self, g: Builder, gradients: Sequence[Value]) -> Sequence[Value]: ...

    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value: ...


def take_step(
    rule: UpdateRule,
    workspace: Workspace,
    device: Device,
    pairs: Mapping[int, tuple[DeviceValue, Tensor]],
    batch_size: float,
    step_size: float,
) -> None:
    """Update in place each numbered weight of `pairs`, from its gradient summed over a batch."""
    if not batch_size > 0:
        raise ValueError(f"batch_size must be positive, not {batch_size!r}.")
    tensors: dict[str, Tensor] = {}
    histories = []
    for place, (index, (weight, gradient)) in enumerate(pairs.items()):
        workspace.check_target(index, weight)
        if shape_of(gradient) != shape_of(weight):
            raise ValueError(
                f"Weight {index} has shape {shape_of(weight)}, but its gradient has shape "
                f"{shape_of(gradient)}."
            )
        histories.append(history := _history(rule, workspace, device, index, weight))
        count = history.steps + 1
        warmed = min(count / rule.warmup_steps, 1) if rule.warmup_steps else 1
        given = {"gradient": gradient, "rows": batch_size, "rate": warmed * step_size}
        given |= {"weight": weight, "count": count}
        tensors |= {
            f"{k}.{place}": as_feed(x, f"The {k}", dtype_of(weight)) for k, x in given.items()
        }
        tensors |= {f"memory.{slot}.{place}": x for slot, x in history.memory.items()}

    def formula(g: Builder, x: Tensors) -> list[Value]:
        means = [x[f"gradient.{i}"] / x[f"rows.{i}"] for i in range(len(pairs))]
        results = []
        for i, (grad, history) in enumerate(zip(rule.clip(g, means), histories, strict=True)):
            weight = x[f"weight.{i}"]
            step = Step(x[f"rate.{i}"], x[f"count.{i}"], Memory(weight))
            step.memory.update({slot: x[f"memory.{slot}.{i}"] for slot in history.memory})
            new = [
                rule.update(g, weight, grad, step),
                *map(step.memory.__getitem__, history.memory),
            ]
            results += [g.Expand(value, g.Shape(weight)) for value in new]
        return results

    found = iter(workspace.run("update", device, formula, tensors))
    for (weight, _), history in zip(pairs.values(), histories, strict=True):
        overwrite(weight, next(found), device)
        history.memory = {slot: next(found) for slot in history.memory}
        history.steps += 1


def _history(
    rule: UpdateRule, workspace: Workspace, device: Device, index: int, weight: DeviceValue
) -> History:
    if index not in workspace.histories:
        # A rule tells what it remembers only by reading it.
        g = Builder(workspace.opset)
        value = input_like(g, "weight", weight)
        step = Step(g.input("rate", value.dtype, []), g.input("n", value.dtype, []), Memory(value))
        rule.update(g, value, g.like(value), step)
        zeros = {slot: device.empty(shape_of(weight), value.dtype) for slot in step.memory.inputs}
        workspace.histories[index] = History(zeros)
    history = workspace.histories[index]
    if any(shape_of(kept) != shape_of(weight) for kept in history.memory.values()):
        raise ValueError(
            f"Tensor {index} had another shape than {shape_of(weight)} in earlier steps. Give each "
            "weight its own number, and call build_onnx_function to start on another model."
        )
    return history
