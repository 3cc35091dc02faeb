"""Build the graph of one whole step: forward, loss, penalty, backward and update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.backward import gradients
from onnxtrain.data.batches import input_key
from onnxtrain.data.tables import BatchShape
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Builder, Tensors, Value, ops_behind
from onnxtrain.graph.finite import fragile_ops
from onnxtrain.graph.importer.domains import quantized
from onnxtrain.graph.values import values_after
from onnxtrain.learning.base import LearningComponent
from onnxtrain.learning.groups import Groups
from onnxtrain.model.network import Network
from onnxtrain.runtime.step import StepGraph, Update
from onnxtrain.training.objective import Objective, Term
from onnxtrain.training.optimizer import Optimizer

#: A function like `onnxtrain.backward.gradients`.
Differentiate: TypeAlias = Callable[
    [Builder, Sequence[Value], Sequence[Value], Sequence[Value]], list[Value | None]
]


def weight_key(name: str) -> str:
    return f"weight.{name}"


def memory_key(slot: str, name: str) -> str:
    return f"memory.{slot}.{name}"


@dataclass(frozen=True)
class Recipe:
    """All that decides what a step computes."""

    network: Network
    objective: Objective
    optimizer: Optimizer
    #: Builds the gradient of the loss.
    differentiate: Differentiate = gradients

    def builds_the_same(self, other: Recipe) -> bool:
        """Tell, without tracing, whether `other` is sure to give the same step."""
        return _same(self, other)


def _same(a: Any, b: Any) -> bool:
    """Compare the parts of a recipe field by field, data by value, and all else by identity."""
    if isinstance(a, Recipe | Objective | Term | Optimizer | Groups | LearningComponent):
        return type(a) is type(b) and _same(tuple(vars(a).items()), tuple(vars(b).items()))
    if isinstance(a, dict) and isinstance(b, dict):
        return _same(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, int | float | str | np.ndarray) and np.array_equal(a, b))


def build_step(recipe: Recipe, shape: BatchShape, *, any_rate: bool = False) -> StepGraph:
    """Build the plain step for batches of one shape.

    Its state is ``weight.<name>`` and ``memory.<slot>.<name>``. Its batch is ``input.<name>``, the
    targets, ``share`` (each row's factor in the mean), the optimizer's controls, and ``noise.<n>``
    for each Dropout. A step size that never changes is a constant instead, unless `any_rate`.
    """
    g, network, objective = Builder(), recipe.network, recipe.objective
    (inputs, targets), params, mode = shape.declare(g), network.declare(g), network.mode()
    batch = {input_key(name): value for name, value in inputs.items()} | targets
    g.targets.update(targets.values())
    batch["share"] = share = g.input("share", network.dtype, [shape.rows, 1])
    batch |= (controls := recipe.optimizer.declare(g, network.dtype))

    outputs = network.forward(g, inputs, params, mode)
    losses = objective.losses(g, outputs, targets)
    shares = [g.reshape(share, [g.dim(share, 0), *[1] * (x.rank - 1)]) for x in losses]
    means = (g.sum(x * factor) for x, factor in zip(losses, shares, strict=True))
    loss = sum(means, objective.penalty_value(g, network, params))

    fixed = {} if any_rate else recipe.optimizer.fixed_rates
    controls |= {key: g.constant(size, network.dtype) for key, size in fixed.items()}
    rate = controls[next(iter(recipe.optimizer.rules))]
    grads = _gradients(g, recipe, losses, shares, params)
    moves = recipe.optimizer.update(network, params, grads, controls)

    changed = params | {name: move.after for name, move in moves.items()}
    changed |= mode.statistics if mode else {}
    names = [*network.statistics, *network.params]
    state = {weight_key(name): params[name] for name in names}
    updated = {weight_key(name): changed[name] for name in names}
    updates = []
    for name, move in moves.items():
        slots = {memory_key(slot, name): slot for slot in move.step.memory.inputs}
        state |= {key: move.step.memory.inputs[slot] for key, slot in slots.items()}
        updated |= {key: move.step.memory[slot] for key, slot in slots.items()}
        # To a back end, another group's step size is one more scalar in the formula.
        scaled = rate if move.gain is None else move.step.rate
        updates.append(Update([weight_key(name), *slots], move.gradient, scaled, move.gain))
    batch |= {f"noise.{n}": value for n, value in enumerate(mode.noise if mode else ())}
    return StepGraph(g, state, updated, batch, loss, outputs, rate, updates)


def fragile_nodes(step: StepGraph) -> list[str]:
    """Name the nodes ahead of the loss that some weights can make infinite or NaN."""
    ops = ops_behind([step.loss])
    varying = values_after(step.state.values(), ops)
    # What divides by the data alone, as a masked mean does, is as finite as it was before.
    moved = (op for op in ops if op.kind != "Div" or op.inputs[1] in varying)
    return [repr(op) for op in fragile_ops(moved) if op.kind not in quantized.FORMULAS]


def _gradients(
    g: Builder, recipe: Recipe, losses: Sequence[Value], shares: Sequence[Value], params: Tensors
) -> dict[str, Value]:
    """Build the gradient of the losses and of the smooth part of the penalty."""
    trained = recipe.network.params
    seeds = [g.Expand(share, g.Shape(x)) for x, share in zip(losses, shares, strict=True)]
    found = recipe.differentiate(g, losses, seeds, [params[name] for name in trained])
    grads = {name: grad for name, grad in zip(trained, found, strict=True) if grad is not None}
    if flat := [name for name in trained if name not in grads]:
        raise UnsupportedModelError(
            f"The loss does not vary smoothly with {listed(flat)}: they are unused, or reach it "
            "only through piecewise constant operators. Leave them out of weights_to_train."
        )
    for name in (name for name, parameter in trained.items() if parameter.penalized):
        term = recipe.objective.penalty.penalty(g, params[name])
        (grad,) = gradients(g, [term], [g.full_like(term, 1)], [params[name]])
        if grad is not None:
            grads[name] += grad
    return grads
