"""The graph of one whole step: forward, loss, penalty, backward and update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxtrain.backward import gradients
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, Value
from onnxtrain.learning import BaseLearningRate, Step
from onnxtrain.learning.step import Memory
from onnxtrain.model.network import Tensors, TrainMode
from onnxtrain.runtime.ort.fusion import fuse_products
from onnxtrain.training.conditioning import Conditioning
from onnxtrain.training.objective import Objective
from onnxtrain.training.packing import Pack, separately, together

#: A function like `onnxtrain.backward.gradients`.
Differentiate: TypeAlias = Callable[
    [Builder, Sequence[Value], Sequence[Value], Sequence[Value]], list[Value | None]
]


#: The slots of the memory in which a corrected step sums its gradients, and finds what to add.
GRADIENTS, CORRECTION = "shard_gradients", "shard_correction"


def weight_key(name: str) -> str:
    return f"weight.{name}"


def memory_key(slot: str, name: str) -> str:
    return f"memory.{slot}.{name}"


def input_key(name: str) -> str:
    return f"input.{name}"


@dataclass(frozen=True)
class Recipe:
    """All that decides what a step computes."""

    objective: Objective
    rule: BaseLearningRate
    conditioning: Conditioning = field(default_factory=Conditioning)
    #: Gives the gradient of the loss.
    differentiate: Differentiate = gradients
    #: Whether the rows are one shard of many, whose gradients get a `CORRECTION`.
    corrected: bool = False

    @property
    def fixed_rate(self) -> float | None:
        """The step size, if it never changes. As a constant it folds into the matrix products."""
        constant = self.rule.learning_rate == "constant" and not self.rule.warmup_steps
        own_schedule = type(self.rule).step_size is not BaseLearningRate.step_size
        return self.rule.eta0 if constant and not own_schedule else None


@dataclass
class StepGraph:
    g: Builder
    #: ``weight.<name>`` and ``memory.<slot>.<name>`` before the step, and after it.
    state: dict[str, Value]
    updated: dict[str, Value]
    #: ``input.<name>``, ``target``, ``share`` (each row's factor in the mean), ``rate``,
    #: ``count``, and ``noise.<n>`` for each Dropout.
    batch: dict[str, Value]
    #: The model's scores and the penalty, before the update.
    scores: Value
    penalty: Value
    #: How the trained weights are stored. In the keys of the state, a pack goes by its `name`.
    packs: Sequence[Pack]

    def loss(self, objective: Objective) -> Value:
        """The batch's objective before the update."""
        losses = objective.losses(self.g, self.scores, self.batch["target"])
        shares = objective.row_shares(self.g, self.batch["share"], losses)
        return self.g.sum(losses * shares) + self.penalty


def build_step(
    recipe: Recipe, rows: int | str, *, fuse: bool = True, pack: bool = False
) -> StepGraph:
    """The step for batches of `rows` rows. With `pack`, small weights share state tensors."""
    g = Builder()
    objective, network = recipe.objective, recipe.objective.network
    inputs, tensors = network.input_values(g, rows), network.weight_values(g)
    packs = _packs(recipe) if pack else separately(network.weights)
    stored = {name: tensors[name] for name in network.statistics}
    stored |= {p.name: g.input(p.name, network.dtype, p.shape) for p in packs}
    for p in packs:
        # Distinct, or a Reshape of the weight would merge with the pack's and pass it by.
        tensors |= {
            name: g.distinct(x) if x.op else x for name, x in p.split(g, stored[p.name]).items()
        }
    weights = {name: tensors[name] for name in network.weights}
    batch = {input_key(name): value for name, value in inputs.items()}
    batch["target"] = objective.target.value(g, "target", rows)
    batch["share"] = g.input("share", network.dtype, [rows, 1])
    batch |= {name: g.input(name, network.dtype, []) for name in ("rate", "count")}

    mode = TrainMode() if network.train_mode else None
    scores = network.forward(g, inputs, tensors, mode)
    losses = objective.losses(g, scores, batch["target"])
    seed = g.Expand(objective.row_shares(g, batch["share"], losses), g.Shape(losses))
    slopes = _gradients(g, recipe, losses, seed, weights)

    fixed = recipe.fixed_rate
    rate = batch["rate"] if fixed is None else g.constant(fixed, network.dtype)
    new_weights, memories = _update(g, recipe, packs, stored, slopes, rate, batch["count"])
    state = {weight_key(name): value for name, value in stored.items()}
    changed = {**stored, **new_weights, **(mode.statistics if mode else {})}
    updated = {weight_key(name): changed[name] for name in stored}
    for name, memory in memories.items():
        for slot, value in memory.inputs.items():
            key = memory_key(slot, name)
            state[key], updated[key] = value, _like_weight(g, recipe, memory[slot], value)
    batch |= {f"noise.{n}": value for n, value in enumerate(mode.noise if mode else ())}

    results = [scores, objective.penalty_value(g, weights), *updated.values()]
    scores, penalty, *values = fuse_products(g, results) if fuse else results
    return StepGraph(
        g, state, dict(zip(updated, values, strict=True)), batch, scores, penalty, packs
    )


def _packs(recipe: Recipe) -> list[Pack]:
    network, centred = recipe.objective.network, recipe.conditioning
    shrunk = network.penalized if recipe.objective.penalty.l1 else ()
    names = (name for name in network.weights if name not in (centred.kernel, centred.bias))
    return together(network.weights, recipe.rule, {name: name in shrunk for name in names})


def _gradients(
    g: Builder, recipe: Recipe, losses: Value, seed: Value, weights: Tensors
) -> dict[str, Value]:
    objective = recipe.objective
    found = recipe.differentiate(g, [losses], [seed], list(weights.values()))
    slopes = {name: slope for name, slope in zip(weights, found, strict=True) if slope is not None}
    if flat := [name for name in weights if name not in slopes]:
        raise UnsupportedModelError(
            f"The loss does not vary smoothly with {flat}: they are unused, or reach it only "
            "through piecewise constant operators. Leave them out of weights_to_train."
        )
    for name in (name for name in weights if name in objective.network.penalized):
        term = objective.penalty.penalty(g, weights[name])
        (slope,) = gradients(g, [term], [g.full_like(term, 1)], [weights[name]])
        if slope is not None:
            slopes[name] += slope
    return dict(zip(slopes, recipe.rule.clip(g, list(slopes.values())), strict=True))


def _update(
    g: Builder,
    recipe: Recipe,
    packs: Sequence[Pack],
    weights: Tensors,
    slopes: Tensors,
    rate: Value,
    count: Value,
) -> tuple[dict[str, Value], Mapping[str, Memory]]:
    objective, conditioning = recipe.objective, recipe.conditioning
    slopes = conditioning.centre_gradients(g, slopes)
    updated, memories = {}, {}
    for pack in packs:
        name, weight, slope = pack.name, weights[pack.name], pack.join(g, slopes)
        step = Step(rate * pack.spread(conditioning.gains), count, Memory(weight))
        if recipe.corrected:
            step.memory[GRADIENTS] += slope
            slope += step.memory[CORRECTION]
        new = _like_weight(g, recipe, recipe.rule.update(g, weight, slope, step), weight)
        if name in objective.network.penalized:
            effective = step.rate if step.effective_rate is None else step.effective_rate
            new = objective.penalty.shrink(g, new, effective)
        updated[name], memories[name] = new, step.memory
    return conditioning.uncentre(g, weights, updated), memories


def _like_weight(g: Builder, recipe: Recipe, value: Value, weight: Value) -> Value:
    if isinstance(value, Value) and value.dtype == weight.dtype:
        value = value if value.shape == weight.shape else g.Expand(value, g.Shape(weight))
        if value.static_shape in (None, weight.shape):
            return value
    raise ValueError(
        f"{type(recipe.rule).__name__}.update must return, and keep in step.memory, values like "
        f"the weight {weight!r}, not {value!r}."
    )
