"""The step graph, compiled to run many steps in a call or one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnxtrain.graph import Builder, Value, ops_behind
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.runtime import Device, Session, choose_threads
from onnxtrain.runtime.cost import estimate_seconds, size_of
from onnxtrain.runtime.ort.fusion import cheapen_steps
from onnxtrain.runtime.ort.scan import repeat
from onnxtrain.runtime.ort.state import next_name
from onnxtrain.training.objective import Objective
from onnxtrain.training.packing import Pack
from onnxtrain.training.step import Recipe, StepGraph, build_step, weight_key

#: The state that adds up each step's objective, times its number of rows.
TOTAL = "total"

# Longer steps gain nothing from a Scan.
_LONGEST_IN_SCAN = 1e-2
_MOST_WEIGHTS_IN_SCAN = 2**19
# A call holds up Ctrl-C, and its batches should stay in the processor's cache.
_CALL_SECONDS = 0.05
_CALL_BYTES = 2**23
_CALL_STEPS = 128


@dataclass(frozen=True)
class Program:
    """A session that takes the state and batches, and returns the next state.

    Besides a `StepGraph`'s batch it takes ``rows``, the number of real rows in it.
    """

    session: Session
    #: The types of one step's inputs.
    state: dict[str, tuple[tuple[int, ...], str]]
    batch: dict[str, tuple[int, ...]]
    batch_size: int
    #: If above 0, up to this many steps' batches are stacked along a new first axis.
    steps_per_call: int


def compile_program(recipe: Recipe, rows: int, device: Device, n_threads: int | None) -> Program:
    network = recipe.objective.network
    n_weights = sum(array.size for array in network.weights.values())
    small = device.is_cpu and n_weights < _MOST_WEIGHTS_IN_SCAN
    step = build_step(recipe, rows, pack=small)
    g = step.g
    step.batch["rows"] = g.input("rows", network.dtype, [])
    state, packed = _unpacked_state(step)
    seconds, steps = estimate_seconds(step.updated.values()), 0
    if small and seconds < _LONGEST_IN_SCAN and step.scores.static_shape is not None:
        moved = sum(size_of(x) * x.dtype.itemsize for x in (*step.batch.values(), step.scores))
        steps = max(1, min(_CALL_STEPS, int(_CALL_SECONDS / seconds), _CALL_BYTES // moved))
        batch, finals, total = _in_scan(g, step, recipe.objective, packed)
    else:
        batch, total = step.batch, step.loss(recipe.objective) * step.batch["rows"]
        given = {step.state[key]: x for key, x in packed.items() if x is not step.state[key]}
        total, *finals = rewrite(g, [total, *step.updated.values()], given)
    state[TOTAL] = g.input(TOTAL, network.dtype, [])
    updated = _unpack(step, dict(zip(step.updated, finals, strict=True)))
    results = [*updated.values(), state[TOTAL] + total]
    results = cheapen_steps(g, results) if device.is_cpu else results
    outputs = dict(zip(map(next_name, [*updated, TOTAL]), results, strict=True))
    read = {value for op in ops_behind(results) for value in op.operands}
    batch = {name: value for name, value in batch.items() if value in read}
    return Program(
        Session.compile(g, state | batch, outputs, device, choose_threads(n_threads, seconds)),
        {name: (value.static_shape or (), value.dtype.name) for name, value in state.items()},
        {name: step.batch[name].static_shape or () for name in batch},
        rows,
        steps,
    )


def _packs_in(step: StepGraph) -> Iterator[tuple[str, Pack | None, str]]:
    """Each key of the state, with its pack if it is one, and what comes before a weight's name."""
    packs = {pack.name: pack for pack in step.packs if pack.as_row}
    for key in step.state:
        name = key.split(".", 1 if key.startswith(weight_key("")) else 2)[-1]
        yield key, packs.get(name), key.removesuffix(name)


def _unpacked_state(step: StepGraph) -> tuple[dict[str, Value], dict[str, Value]]:
    """Inputs for each weight by itself, and the step's own state computed from them."""
    state, packed = {}, dict(step.state)
    for key, pack, prefix in _packs_in(step):
        if pack is None:
            state[key] = step.state[key]
            continue
        parts = {n: step.g.input(n, packed[key].dtype, shape) for n, shape in pack.shapes.items()}
        state |= {prefix + name: value for name, value in parts.items()}
        packed[key] = pack.join(step.g, parts)
    return state, packed


def _unpack(step: StepGraph, packed: Mapping[str, Value]) -> dict[str, Value]:
    state = {}
    for key, pack, prefix in _packs_in(step):
        if pack is None:
            state[key] = packed[key]
        else:
            state |= {prefix + name: x for name, x in pack.split(step.g, packed[key]).items()}
    return state


def _in_scan(
    g: Builder, step: StepGraph, objective: Objective, initial: Mapping[str, Value]
) -> tuple[dict[str, Value], list[Value], Value]:
    batch = {name: g.input(name, x.dtype, ["steps", *x.dims]) for name, x in step.batch.items()}
    finals, (scores, penalties) = repeat(
        g,
        {step.state[name]: value for name, value in step.updated.items()},
        {step.batch[name]: value for name, value in batch.items()},
        [step.scores, step.penalty],
        [initial[name] for name in step.updated],
    )

    def all_rows(x: Value) -> Value:
        return g.reshape(x, [-1, *(int(size) for size in x.dims[2:])])

    # The gradient does not need the loss, so it is computed afterwards for all steps at once.
    losses = objective.losses(g, all_rows(scores), all_rows(batch["target"]))
    shares = all_rows(batch["share"] * g.reshape(batch["rows"], [-1, 1, 1]))
    total = g.sum(losses * objective.row_shares(g, shares, losses))
    return batch, finals, total + g.sum(penalties * batch["rows"])
