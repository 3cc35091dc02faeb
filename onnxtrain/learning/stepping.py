"""Apply an update rule to OrtValues, one call at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from onnxtrain.graph import Builder, Value
from onnxtrain.learning.step import Memory, Step
from onnxtrain.learning.workspace import History, Workspace
from onnxtrain.runtime import Device, DeviceValue
from onnxtrain.runtime.memory import Tensor, as_feed, dtype_of, input_like, overwrite, shape_of

if TYPE_CHECKING:
    from onnxtrain.learning.rates import BaseLearningRate


def take_step(
    rule: BaseLearningRate,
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

    def formula(g: Builder, x: Mapping[str, Value]) -> list[Value]:
        means = [x[f"gradient.{i}"] / x[f"rows.{i}"] for i in range(len(pairs))]
        results = []
        for i, (slope, history) in enumerate(zip(rule.clip(g, means), histories, strict=True)):
            weight = x[f"weight.{i}"]
            step = Step(x[f"rate.{i}"], x[f"count.{i}"], Memory(weight))
            step.memory.update({slot: x[f"memory.{slot}.{i}"] for slot in history.memory})
            new = [
                rule.update(g, weight, slope, step),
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
    rule: BaseLearningRate, workspace: Workspace, device: Device, index: int, weight: DeviceValue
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
