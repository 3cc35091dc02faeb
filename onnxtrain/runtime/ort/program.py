"""Compile a step for onnxruntime: pack, fuse, and run many short steps to a call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxtrain.graph import Value
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.runtime.cost import bytes_of, estimate_seconds, size_of
from onnxtrain.runtime.devices import CPU, Device
from onnxtrain.runtime.ort.fusion import cheapen_steps, fuse_products
from onnxtrain.runtime.ort.packing import Pack, pack_state
from onnxtrain.runtime.ort.scan import repeat
from onnxtrain.runtime.ort.session import Session
from onnxtrain.runtime.program import TOTAL, Program
from onnxtrain.runtime.state import next_name
from onnxtrain.runtime.step import StepGraph, read_by
from onnxtrain.runtime.threads import choose_threads

# Longer steps gain nothing from a Scan.
_LONGEST_IN_SCAN = 1e-2
_MOST_WEIGHTS_IN_SCAN = 2**19
# A call holds up Ctrl-C, and its batches should stay in the processor's cache.
_CALL_SECONDS = 0.05
_CALL_BYTES = 2**23
_CALL_STEPS = 128


@dataclass(frozen=True)
class Tuned:
    """A step as onnxruntime would run it. Every back end goes by its cost and its calls' length,
    which decide what "auto" plans and the order in which random numbers are drawn.
    """

    plain: StepGraph
    step: StepGraph
    packs: Sequence[Pack]
    seconds: float
    steps_per_call: int


def tune(plain: StepGraph, device: Device) -> Tuned:
    rows = plain.g.input("rows", plain.loss.dtype, [])
    n_weights = sum(size_of(plain.state[update.keys[0]]) for update in plain.updates)
    # Batches of several shapes cannot be stacked, and packing pays only over many steps.
    small = device.is_cpu and n_weights < _MOST_WEIGHTS_IN_SCAN and not plain.g.varying
    step, packs = pack_state(plain) if small else (plain, [])
    step = replace(step, batch={**step.batch, "rows": rows}).rewritten(fuse_products)
    seconds = estimate_seconds(step.updated.values()) or estimate_seconds([step.loss])
    return Tuned(plain, step, packs, seconds, _steps_per_call(step, seconds) if small else 0)


def compile_step(tuned: Tuned, device: Device, n_threads: int | None) -> Program:
    plain, step, packs, steps = tuned.plain, tuned.step, tuned.packs, tuned.steps_per_call
    g, threads = plain.g, choose_threads(n_threads, tuned.seconds)
    # Packs last for one call, so the state outside has each weight by itself.
    initial = dict(plain.state)
    initial |= {pack.key: pack.join(g, map(plain.state.__getitem__, pack.shapes)) for pack in packs}
    batch, finals, total = (_in_scan if steps else _once)(step, [initial[k] for k in step.updated])
    updated = dict(zip(step.updated, finals, strict=True))
    for pack in packs:
        updated |= pack.split(g, updated[pack.key])
    state = {**plain.state, TOTAL: g.like(total)}
    updated[TOTAL] = state[TOTAL] + total

    results = [updated[key] for key in state]
    results = cheapen_steps(g, results) if device.is_cpu else results
    outputs = dict(zip(map(next_name, state), results, strict=True))
    batch = read_by(results, batch)
    session = Session.compile(g, state | batch, outputs, device, threads)
    return Program(
        lambda buffers, feeds: buffers.run(session, feeds),
        device,
        {key: (value.static_shape or (), value.dtype) for key, value in state.items()},
        {name: step.batch[name].dims for name in batch},
        steps,
        tuned.seconds,
        release=session.disown,
    )


def compile_part(step: StepGraph, values: Sequence[Value], threads: int) -> Session:
    """Compile some values of a step for the CPU, on just the inputs that they need."""
    results = cheapen_steps(step.g, fuse_products(step.g, values))
    inputs = read_by(results, {**step.state, **step.batch})
    outputs = {f"part.{n}": value for n, value in enumerate(results)}
    return Session.compile(step.g, inputs, outputs, CPU, threads)


def _steps_per_call(step: StepGraph, seconds: float) -> int:
    outputs = step.outputs.values()
    if seconds >= _LONGEST_IN_SCAN or any(y.static_shape is None for y in outputs):
        return 0
    moved = bytes_of([*step.batch.values(), *outputs])
    return max(1, min(_CALL_STEPS, int(_CALL_SECONDS / seconds), _CALL_BYTES // moved))


#: A call's inputs besides the state, its final state, and the sum of its rows' losses.
_Call: TypeAlias = tuple[dict[str, Value], list[Value], Value]


def _once(step: StepGraph, initial: Sequence[Value]) -> _Call:
    pairs = zip(map(step.state.__getitem__, step.updated), initial, strict=True)
    results = [step.loss * step.batch["rows"], *step.updated.values()]
    total, *finals = rewrite(step.g, results, {old: new for old, new in pairs if old is not new})
    return dict(step.batch), finals, total


def _in_scan(step: StepGraph, initial: Sequence[Value]) -> _Call:
    g = step.g
    batch = {name: g.input(name, x.dtype, ["steps", *x.dims]) for name, x in step.batch.items()}
    states = {step.state[key]: value for key, value in step.updated.items()}
    sequences = {step.batch[name]: value for name, value in batch.items()}
    finals, (losses,) = repeat(g, states, sequences, [step.loss], initial)
    return batch, finals, g.sum(losses * batch["rows"])
