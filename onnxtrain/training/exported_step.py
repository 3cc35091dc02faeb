"""One training step as a model of its own, which any ONNX runtime can run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxtrain.data.batches import input_key
from onnxtrain.data.tables import BatchShape
from onnxtrain.data.targets import UNLABELLED, Coding
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Builder, Tensors, Value, control, to_model
from onnxtrain.graph.limits import MAX_MODEL_BYTES, gigabytes
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.model.network import Network, TrainMode
from onnxtrain.runtime.ort.fusion import fuse_products
from onnxtrain.runtime.state import next_name
from onnxtrain.runtime.step import StepGraph
from onnxtrain.training.optimizer import COUNT
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe, build_step, weight_key

#: The part of the state besides the weights, the update rule's memory and the step sizes.
STEPS = "steps"

_STANDARD_DOMAINS = {"", "ai.onnx.ml"}


def step_model(
    recipe: Recipe,
    start: TrainState,
    sizes: Sequence[float],
    shape: BatchShape,
    codings: Mapping[str, Coding],
    mean_weight: float | None,
) -> onnx.ModelProto:
    """Build the model that takes a batch and a state, and gives the next state and the loss.

    Few runtimes can read a model's initializers, so it puts `start` in the place of any state
    whose step count is 0. With a `mean_weight` it takes sample weights, and divides them by that.
    """
    recipe = replace(_at_once(recipe), network=_with_row_shapes(recipe.network, shape))
    step = build_step(recipe, shape, any_rate=True).rewritten(fuse_products)
    g = step.g
    rules = recipe.optimizer.rules
    starting = _starting_state(step, start, dict(zip(rules, sizes, strict=True)))
    given = {key: g.input(key, array.dtype, array.shape) for key, array in starting.items()}
    chosen = control.branch(
        g,
        g.Equal(given[STEPS], 0),
        lambda: [g.constant(array) for array in starting.values()],
        lambda: list(given.values()),
    )
    state = dict(zip(given, chosen, strict=True))
    steps = state[STEPS] + 1
    batch, made = _plain_batch(step, shape, codings, mean_weight)
    made[COUNT] = count = g.cast(steps, step.rate.dtype)
    for key, rule in rules.items():
        warmup = rule.warmup_steps
        made[key] = state[key] * g.Min(count / warmup, 1) if warmup else state[key]
    substitutes = {step.state[key]: state[key] for key in step.state}
    substitutes |= {step.batch[key]: value for key, value in made.items()}

    updated = {**step.updated, STEPS: steps, **{key: state[key] for key in rules}}
    outputs = {"loss": step.loss, **step.outputs}
    outputs |= {next_name(key): value for key, value in updated.items()}
    results = rewrite(g, list(outputs.values()), substitutes)
    model = to_model(g, batch | given, dict(zip(outputs, results, strict=True)), name="step")
    if others := {entry.domain for entry in model.opset_import} - _STANDARD_DOMAINS:
        raise UnsupportedModelError(
            f"The step needs operators of {sorted(others)}, which other runtimes may not have. "
            "Export the model with standard operators."
        )
    return model


def _at_once(recipe: Recipe) -> Recipe:
    """Make each batch a step of its own, however the last fit took them."""
    return replace(recipe, optimizer=replace(recipe.optimizer, accumulate_steps=1))


def _with_row_shapes(network: Network, shape: BatchShape) -> Network:
    """State the sizes of a row's outputs, which inference may lose if the rows are not counted."""

    def forward(g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
        outputs = network.forward(g, inputs, params, mode)
        if all(isinstance(size, int) for y in outputs.values() for size in y.dims[1:]):
            return outputs
        counted = network.forward(g, replace(shape, rows=2).declare(g)[0], params, None)
        return {
            name: g.reshape(y, [g.dim(y, 0), *map(int, counted[name].dims[1:])])
            for name, y in outputs.items()
        }

    return replace(network, forward=forward)


def _starting_state(
    step: StepGraph, start: TrainState, rates: Mapping[str, float]
) -> dict[str, Array]:
    known = {**{weight_key(name): w for name, w in start.params.items()}, **start.memory}
    zeros = {key: np.zeros(x.static_shape or (), x.dtype) for key, x in step.state.items()}
    state = {key: np.asarray(known.get(key, zero), zero.dtype) for key, zero in zeros.items()}
    if (size := sum(array.nbytes for array in state.values())) > MAX_MODEL_BYTES:
        raise UnsupportedModelError(
            f"The weights and the optimizer's memory take {gigabytes(size)}, and a file holds "
            "2 GB. Train fewer weights, or use LearningRateSGD, which has no memory."
        )
    state[STEPS] = np.array(start.steps, np.int32)
    return state | {key: np.array(rate, step.rate.dtype) for key, rate in rates.items()}


def _plain_batch(
    step: StepGraph, shape: BatchShape, codings: Mapping[str, Coding], mean_weight: float | None
) -> tuple[dict[str, Value], dict[str, Value]]:
    """Declare the inputs that the caller feeds, and build the rest of the batch from them."""
    g, dtype, rows = step.g, step.rate.dtype, shape.rows
    batch = {key: step.batch[key] for key in map(input_key, shape.inputs)}
    n_rows, made = g.dim(next(iter(batch.values())), 0), {}
    for key, coding in codings.items():
        wanted = step.batch[key]
        soft = coding.by_index and wanted.dtype.kind == "f"
        target = batch[key] = g.input(key, wanted.dtype, wanted.dims[: coding.rank + soft])
        if soft:
            target = g.Gather(target, np.argsort(coding.order), axis=-1)
        elif coding.by_index:
            target = _columns_of(g, target, coding.order)
        made[key] = _for_rows(g, target, n_rows, [int(n) for n in wanted.dims[1:]])
    share = 1 / g.cast(g.sizes([n_rows]), dtype)
    if mean_weight is not None:
        batch["sample_weight"] = g.input("sample_weight", dtype, [rows])
        share = _for_rows(g, batch["sample_weight"], n_rows, [1]) * share / mean_weight
    made["share"] = g.Expand(share, g.sizes([n_rows, 1]))
    for key, value in step.batch.items():
        if key.startswith("noise."):
            made[key] = g.RandomUniform(shape=value.static_shape)
    return batch, made


def _for_rows(g: Builder, x: Value, n_rows: int | Value, row_shape: list[int]) -> Value:
    """Reshape `x`, so that the step fails if it has too few rows, which would else broadcast."""
    like = g.input("", x.dtype, [x.dims[0], *row_shape])
    return g.typed("Reshape", [x, g.sizes([n_rows, *row_shape])], {}, [like])[0]


def _columns_of(g: Builder, indices: Value, columns: Array) -> Value:
    """Look up each class index's column. An index that is no class makes the step fail."""
    # Gather would count a negative index from the end. It marks a position without a label.
    table = [*columns, UNLABELLED] if indices.rank > 1 else list(columns)
    beyond = g.Where(indices >= len(columns), len(table), indices)
    return g.Gather(g.constant(table, np.int32), g.Where(indices < 0, len(columns), beyond))


def read_step_state(
    recipe: Recipe, shape: BatchShape, start: TrainState, state: Mapping[str, ArrayLike]
) -> TrainState:
    """Give `start` the weights of an exported step's `state`, and its memory and count if given."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from names to arrays, not {type(state).__name__}.")
    given = {key.removeprefix(next_name("")): array for key, array in state.items()}
    # The fit itself has no memory until it takes a step, so it cannot tell what to expect.
    rates = dict.fromkeys(recipe.optimizer.rules, 0)
    expected = _starting_state(step := build_step(_at_once(recipe), shape), start, rates)
    if unknown := sorted(given.keys() - {*expected, "loss", *step.outputs}):
        raise ValueError(f"The state has {unknown[:5]}, which this estimator's step does not have.")
    weights = {name: _take(given, weight_key(name), w) for name, w in start.params.items()}
    others = {*map(weight_key, weights), STEPS, *rates}
    slots = [key for key in expected if key not in others]
    if given.keys().isdisjoint([*slots, STEPS]):
        return replace(start, params=weights, memory={}, steps=0)
    if (steps := int(_take(given, STEPS, expected[STEPS]))) < 1:
        raise ValueError(f"The state has {STEPS}={steps}, so it is not one that a step has given.")
    memory = {key: _take(given, key, expected[key]) for key in slots}
    return replace(start, params=weights, memory=memory, steps=steps)


def _take(state: Mapping[str, ArrayLike], key: str, like: Array) -> Array:
    """Copy an entry, which may be flat, with the type and shape of `like`."""
    if key not in state:
        raise ValueError(f"The state lacks {key!r}. Does it come from this estimator's step?")
    with np.errstate(over="ignore"):
        array = np.array(state[key], like.dtype)
    if array.shape not in (like.shape, (like.size,)):
        raise ValueError(
            f"The state's {key!r} has shape {list(array.shape)}, but must have shape "
            f"{list(like.shape)} or be a flat list of {like.size} numbers."
        )
    if not np.isfinite(array).all():
        raise ValueError(f"The state's {key!r} holds NaN or infinity: training has diverged.")
    return array.reshape(like.shape)
