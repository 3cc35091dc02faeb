"""Name a fit's checkpoint by a digest of all that decides its result."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.data.tables import Dataset, Rows, row_bytes, slices
from onnxtrain.graph import Body, Builder, Op, Value, ops_behind
from onnxtrain.model.source import Source
from onnxtrain.training.auto_rate import AutoRate
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe

_LIBRARIES = ("onnxtrain", "sklearn", "abc", "builtins")


@dataclass(frozen=True)
class Fit:
    """A fit as it is about to start. What it hashes must not change between releases."""

    source: Source
    recipe: Recipe
    state: TrainState
    data: Split[Batches]
    schedule: Schedule
    #: Any further parameters that change the result.
    others: tuple[object, ...]

    def find_name(self, folder: Path) -> str:
        """Give the fingerprint, or that of release 0.1.0 if `folder` has an entry under it."""
        name = self.fingerprint()
        older = {path.stem for path in folder.glob("?" * 32 + ".npz")}
        if (
            older
            and not (folder / f"{name}.npz").exists()
            and (old := self.first_fingerprint()) in older
        ):
            return old
        return name

    def fingerprint(self) -> str:
        """Know the loss, the penalty and the rule by their graphs, and a schedule by its values."""
        rule = self.recipe.optimizer.rule
        sizes = [rule.step_size(epoch, self.state.horizon) for epoch in self._epochs]
        # In float32, since the last bit of a power or a cosine depends on the machine.
        steps = [np.array(sizes, np.float32), rule.learning_rate == "adaptive", rule.warmup_steps]
        return self._digest([self._trace_formulas(), steps])[:40]

    def first_fingerprint(self) -> str:
        """Know them by their attributes and their bytecode, as release 0.1.0 did."""
        rule, objective = self.recipe.optimizer.rule, self.recipe.objective
        by_function = callable(rule.learning_rate)
        sizes = [np.array([rule.step_size(epoch) for epoch in self._epochs])] if by_function else []
        return self._digest([objective.terms[0].loss, objective.penalty, rule], *sizes)[:32]

    @property
    def _epochs(self) -> range:
        return range(self.state.epoch, self.state.epoch + min(self.schedule.n_epochs, 100_000))

    def _digest(self, formulas: list[Any], *last: Any) -> str:
        network, state, schedule, train = (
            self.recipe.network,
            self.state,
            self.schedule,
            self.data.train,
        )
        model = [self.source.content(), self.source.dtype.name, list(network.params)]
        parts = [
            [*model, network.train_mode, *self.others],
            formulas,
            [schedule.n_epochs, train.size, train.shuffle, schedule.tol, schedule.patience],
            [schedule.early_stopping, isinstance(schedule.rate, AutoRate)],
            [state.seed, state.horizon, state.epoch, state.steps, state.slowdowns],
            [state.found_rate, state.params, state.memory],
            _content(train.dataset),
            self.data.validation and _content(self.data.validation.dataset),
            *last,
        ]
        digest = hashlib.sha256()
        for chunk in _chunks(parts):
            digest.update(chunk)
        return digest.hexdigest()

    def _trace_formulas(self) -> list[Any]:
        """Trace all but the network and its gradient, whose rules may improve between releases."""
        g, network, objective = Builder(), self.recipe.network, self.recipe.objective
        (inputs, targets), params = self.data.train.shape.declare(g), network.declare(g)
        outputs = {name: g.like(y) for name, y in network.forward(g, inputs, params, None).items()}
        grads = {name: g.like(params[name]) for name in network.params}
        rate, count = (g.input(name, network.dtype, []) for name in ("rate", "count"))
        results = [
            *objective.losses(g, outputs, targets),
            objective.penalty_value(g, network, params),
        ]
        leaves = [
            rate,
            count,
            *outputs.values(),
            *targets.values(),
            *params.values(),
            *grads.values(),
        ]
        slots = []
        for move in self.recipe.optimizer.update(g, network, params, grads, rate, count).values():
            memory = move.step.memory
            slots.append(list(memory.inputs))
            leaves += memory.inputs.values()
            results += [move.after, *(memory[slot] for slot in memory.inputs)]
        return [slots, _listing(leaves, ops_behind(results), results, {})]


def _listing(
    inputs: Sequence[Value], ops: Sequence[Op], outputs: Sequence[Value], outer: Mapping[Value, int]
) -> list[Any]:
    """List a graph in plain data, with numbers in place of the names of its values."""
    values = (*outer, *inputs, *(y for op in ops for y in op.outputs))
    numbers = {value: number for number, value in enumerate(values)}

    def plain(item: Any) -> Any:
        if isinstance(item, Body):
            return _listing(item.inputs, item.ops, item.outputs, numbers)
        return numbers.get(item, item.constant) if isinstance(item, Value) else item

    nodes = [
        [op.kind, [*map(plain, op.inputs)], {k: plain(a) for k, a in op.attributes.items()}]
        for op in ops
    ]
    return [nodes, [*map(plain, outputs)]]


def _content(data: Dataset) -> list[Any]:
    return [_blocks(data.features), _blocks(data.targets), data.sample_weight, data.subset]


def _blocks(rows: Rows) -> Iterator[Any]:
    size = max(1, 2**22 // max(1, row_bytes(rows.types)))
    return (rows.take(part) for part in slices(len(rows), size))


def _chunks(item: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield bytes that differ whenever the item does, and are the same from process to process."""
    if id(item) in within:
        return
    within = (*within, id(item))
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bytes):
        yield from (b"%d:" % len(item), item)
    elif isinstance(item, str | int | float | None):
        yield f"{item!r};".encode()
    elif isinstance(item, np.ndarray) and item.dtype != object:
        yield from (
            f"{item.dtype}{item.shape}".encode(),
            np.ascontiguousarray(item).reshape(-1).data,
        )
    else:
        yield b"("
        for part in _parts(item):
            yield from _chunks(part, within)
        yield b")"


def _parts(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return [item.shape, *item.flat]
    if isinstance(item, Mapping):
        return sorted(item.items(), key=lambda pair: str(pair[0]))
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)
    if isinstance(item, list | tuple | Iterator):
        return item
    # Only `first_fingerprint` meets the kinds from here on.
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return [item.__code__, item.__defaults__, [c for c in cells if not isinstance(c, type)]]
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    if isinstance(item, type | types.ModuleType) or (
        callable(item) and not hasattr(item, "__dict__")
    ):
        return [getattr(item, "__name__", repr(item))]
    # The user's own classes count with their code, which may be edited between two runs.
    own = [c for c in type(item).__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES]
    code = [f for c in own for f in vars(c).values() if isinstance(f, types.FunctionType)]
    return [type(item).__name__, code, vars(item) if hasattr(item, "__dict__") else repr(item)]
