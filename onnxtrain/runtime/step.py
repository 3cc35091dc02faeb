"""The plain graph of a training step, which a back end compiles."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxtrain.graph import Array, Builder, Tensors, Value, ops_behind


@dataclass(frozen=True)
class Update:
    """Marks the part of a step that moves one weight."""

    #: The weight's key in the state, and then those of its memory.
    keys: Sequence[str]
    gradient: Value
    #: The weight's step size: that of the step, times `gain` if there is one.
    rate: Value
    gain: Array | None = None


@dataclass(frozen=True)
class StepGraph:
    """Computes the next state and the loss from a state and a batch, in standard operators."""

    g: Builder
    #: The inputs that hold the state, and under the same keys their next values.
    state: Tensors
    updated: Tensors
    #: All other inputs.
    batch: Tensors
    #: The batch's objective and the network's outputs, before the update.
    loss: Value
    outputs: Tensors
    rate: Value
    updates: Sequence[Update]

    def batch_read(self) -> dict[str, Value]:
        """The part of the batch that the next state depends on."""
        return read_by(self.updated.values(), self.batch)

    def groups(self) -> list[list[str]]:
        """The keys of the state. Those of a weight and its memory of that shape are together."""
        weight = {key: update.keys[0] for update in self.updates for key in update.keys}
        groups: dict[Hashable, list[str]] = {}
        for key, value in self.state.items():
            groups.setdefault((weight.get(key, key), value.shape), []).append(key)
        return list(groups.values())

    def rewritten(self, apply: Callable[[Builder, list[Value]], list[Value]]) -> Self:
        """Apply a pass to all results together. That outdates `updates`, so they are dropped."""
        loss, *rest = apply(self.g, [self.loss, *self.outputs.values(), *self.updated.values()])
        outputs = dict(zip(self.outputs, rest, strict=False))
        updated = dict(zip(self.updated, rest[len(outputs) :], strict=True))
        return replace(self, updated=updated, loss=loss, outputs=outputs, updates=())


def read_by(results: Collection[Value], inputs: Tensors) -> dict[str, Value]:
    """Those of `inputs` that `results` are computed from."""
    read = {*results, *(value for op in ops_behind(results) for value in op.operands)}
    return {name: value for name, value in inputs.items() if value in read}
