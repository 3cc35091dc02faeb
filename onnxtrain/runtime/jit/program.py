"""Choose how much of a step to compile. Only shapes decide, so that a fit repeats its bits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxtrain.graph import Tensors, ops_behind
from onnxtrain.runtime.cost import count_products, size_of
from onnxtrain.runtime.devices import CPU
from onnxtrain.runtime.feeds import Feeds
from onnxtrain.runtime.jit.in_place import InPlaceUpdate
from onnxtrain.runtime.jit.nodes import NotCompilableError
from onnxtrain.runtime.jit.whole import WholeStep
from onnxtrain.runtime.ort.program import Tuned, compile_part
from onnxtrain.runtime.program import TOTAL, Program
from onnxtrain.runtime.state import Stateful
from onnxtrain.runtime.step import StepGraph
from onnxtrain.runtime.threads import choose_threads

# With more multiplications than this, onnxruntime's products win: they work in blocks.
_MOST_PRODUCTS = 2**27
# With a smaller state than this, a call for each step costs more than the fused update saves.
_LEAST_IN_PLACE = 2**18


def compile_whole(tuned: Tuned, n_threads: int | None) -> Program:
    """Compile all of a step, or raise NotCompilableError."""
    _check(step := _with_total(tuned.plain))
    program = _program(
        tuned, step, WholeStep(step, choose_threads(n_threads, tuned.seconds)), step.batch_read()
    )
    return replace(program, makes_denormals=False)


def compile_what_pays(tuned: Tuned, n_threads: int | None) -> Program | None:
    """Compile a small step whole, and the update of a large one, as far as they can be."""
    plain = tuned.plain
    if tuned.steps_per_call and count_products(plain.updated.values()) <= _MOST_PRODUCTS:
        with suppress(NotCompilableError):
            return compile_whole(tuned, n_threads)
    if sum(map(size_of, plain.state.values())) >= _LEAST_IN_PLACE:
        with suppress(NotCompilableError):
            return compile_update(tuned, choose_threads(n_threads, tuned.seconds))
    return None


def compile_update(tuned: Tuned, threads: int) -> Program:
    """Compile the elementwise end of a step, and leave the rest to onnxruntime."""
    _check(step := _with_total(tuned.plain))
    update, batch = InPlaceUpdate(step, threads), step.batch_read()
    needs = [step.g.cast(value, step.loss.dtype) for value in update.needs]
    session = compile_part(step, needs, threads)

    def run(state: Stateful, feeds: Feeds) -> None:
        arrays = state.in_place()
        fixed = {key: arrays[key] for key in session.input_names if key in arrays}
        fed = {name: np.asarray(feeds[name]) for name in session.input_names if name not in arrays}
        for n in range(np.size(feeds["rows"])):
            own = {name: x[n, ...] for name, x in fed.items()} if tuned.steps_per_call else fed
            update(arrays, session.run(fixed | own))

    return replace(_program(tuned, step, run, batch), release=session.disown)


def _check(step: StepGraph) -> None:
    """Refuse a step of which no part can be compiled."""
    if (dtype := step.loss.dtype) not in (np.float32, np.float64):
        raise NotCompilableError(f"it computes in {dtype}")
    for key, value in step.state.items():
        if value.dtype != dtype or step.updated[key].shape != value.shape:
            raise NotCompilableError(f"{key!r} does not keep one shape in {dtype}")
    numbers = (x.scalar for op in ops_behind(step.updated.values()) for x in op.inputs)
    if any(x and abs(x) < np.finfo(dtype).tiny for x in numbers):
        raise NotCompilableError("it has a denormal constant, which compiled code would read as 0")


def _with_total(step: StepGraph) -> StepGraph:
    total, rows = (step.g.input(name, step.loss.dtype, []) for name in (TOTAL, "rows"))
    return replace(
        step,
        state={**step.state, TOTAL: total},
        updated={**step.updated, TOTAL: total + step.loss * rows},
        batch={**step.batch, "rows": rows},
    )


def _program(
    tuned: Tuned, step: StepGraph, run: Callable[[Stateful, Feeds], None], batch: Tensors
) -> Program:
    return Program(
        run,
        CPU,
        {key: (value.static_shape or (), value.dtype) for key, value in step.state.items()},
        {name: value.dims for name, value in batch.items()},
        tuned.steps_per_call,
        tuned.seconds,
    )
