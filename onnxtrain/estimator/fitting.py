"""Run a fit that has been set up."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from onnxtrain.backward import gradients
from onnxtrain.backward.ort_training import ort_training_gradients
from onnxtrain.data.tables import Computed, Dataset
from onnxtrain.errors import warn
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.resuming import set_up_resumable
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.setup import Setup
from onnxtrain.estimator.sources import FitData
from onnxtrain.learning.base import LearningComponent
from onnxtrain.model.network import Network
from onnxtrain.model.onnx.frozen import FrozenPart, split_frozen
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.runtime import Device
from onnxtrain.training.checkpoint import Checkpoint
from onnxtrain.training.conditioning import condition
from onnxtrain.training.loading import Loader
from onnxtrain.training.loop import (
    Interrupted,
    Measure,
    Observer,
    Plan,
    finish,
    measure_on,
    run_epochs,
)
from onnxtrain.training.objective import Objective
from onnxtrain.training.progress import Progress
from onnxtrain.training.step import Recipe
from onnxtrain.training.trainer import Trainer
from onnxtrain.training.trials import find_rate

_LARGE_BYTES = 2**25


def run_fit(
    settings: Settings, request: FitData, previous: Fitted | None, keep: Callable[[Fitted], None]
) -> None:
    """Train, and pass the result to `keep`. After Ctrl-C that is the last whole epoch."""
    setup, checkpoint, saved = set_up_resumable(settings, request, previous)
    setup, trainer = prepare(settings, setup)
    start, plan = setup.start, setup.plan
    trainer.program(plan.batch_size)  # Whatever is wrong with the model shows before any training.
    if previous is None and sum(w.nbytes for w in start.progress.weights.values()) > _LARGE_BYTES:
        gc.collect()  # Cyclic graphs from opening the model still hold copies of the weights.
    loader = Loader(setup.data, trainer.device)
    progress = saved or start.progress
    if plan.automatic and progress.found_rate is None:
        progress = replace(progress, found_rate=find_rate(trainer, plan, progress, loader))
    if plan.start_competes and setup.validation and not saved:
        best = measure_on(trainer, setup.validation)(progress.weights)[0]
        progress = replace(progress, best_loss=best, best_weights=progress.weights)
    run = functools.partial(run_epochs, trainer, plan, progress, loader, setup.validation)
    measure = measure_on(trainer, setup.data)
    train(settings, request, start, plan, progress, run, measure, keep, checkpoint)


def prepare(settings: Settings, setup: Setup) -> tuple[Setup, Trainer]:
    """The fit as the trained part of the network sees it, conditioned if need be."""
    start, device = setup.start, settings.backend.device
    frozen, network = _split(settings, start, setup.data, device)
    objective = start.objective(network)
    data, validation = _through(frozen, network, setup.data, setup.validation)
    if setup.plan.automatic and start.progress.found_rate is None:
        start = _conditioned(start, objective, data, setup.plan.fresh)
    differentiate = gradients if settings.autodiff == "builtin" else ort_training_gradients
    recipe = Recipe(objective, start.rule, start.conditioning, differentiate)
    trainer = _trainer(settings, start, recipe, device)
    return replace(setup, start=start, data=data, validation=validation), trainer


def train(
    settings: Settings,
    request: FitData,
    start: Fitted,
    plan: Plan,
    progress: Progress,
    run: Callable[[list[Observer]], Progress],
    measure: Measure,
    keep: Callable[[Fitted], None],
    checkpoint: Checkpoint | None = None,
) -> None:
    """Watch `run` go on from `progress`, here or on a cluster, and check and keep its result."""
    try:
        with _progress_bar(settings.verbose, plan, progress) as observers:
            progress = run([*observers, checkpoint] if checkpoint else observers)
    except Interrupted as interrupt:
        keep(replace(start, progress=finish(start.rule, plan, interrupt.progress, measure)))
        if checkpoint:
            checkpoint.save(interrupt.progress)
        raise KeyboardInterrupt from None
    progress = finish(start.rule, plan, progress, measure)
    if not settings.partial:
        if plan.automatic:
            progress = _no_worse(measure, start, progress)
        _warn(start, plan, progress)
    keep(replace(start, progress=progress))
    if checkpoint:
        checkpoint.remove()


def _conditioned(start: Fitted, objective: Objective, data: Dataset, fresh: bool) -> Fitted:
    present = start.progress.weights
    network = replace(objective.network, weights={name: present[name] for name in start.trained})
    objective = replace(objective, network=network)
    conditioning, weights = condition(objective, data, fresh, log=start.link == "exp")
    progress = replace(start.progress, weights={**present, **weights})
    return replace(start, conditioning=conditioning, progress=progress)


def _split(
    settings: Settings, start: Fitted, data: Dataset, device: Device
) -> tuple[FrozenPart | None, Network]:
    """The frozen part of an ONNX model and the rest, as in the last fit if nothing has changed."""
    key = (start.trained, start.train_mode, start.row_shapes, device, settings.backend.n_threads)
    source, made_for, parts = start.compiled.get("split", (None, None, None))
    if source is not start.source or made_for != key:
        parts = None, start.network
        if isinstance(start.source, OnnxSource):
            sample = data.features.take(data.spread(2))
            parts = split_frozen(
                start.source, start.network, sample, device, settings.backend.n_threads
            )
        start.compiled["split"] = start.source, key, parts
    return parts[0], parts[1]


def _through(
    frozen: FrozenPart | None, network: Network, data: Dataset, validation: Dataset | None
) -> tuple[Dataset, Dataset | None]:
    """The datasets as the trained part of the network sees them."""
    if frozen is None:
        return data, validation

    def computed(dataset: Dataset) -> Dataset:
        rows = Computed(dataset.features, frozen, network.inputs, frozen.rows_per_run)
        return replace(dataset, features=rows.cached())

    result = computed(data)
    if validation is not None and validation.features is data.features:
        return result, replace(validation, features=result.features)
    return result, None if validation is None else computed(validation)


def _trainer(settings: Settings, start: Fitted, recipe: Recipe, device: Device) -> Trainer:
    """That of the last fit, if it computes the same."""
    trainer: Trainer | None = start.compiled.get("trainer")
    if (
        trainer is None
        or (trainer.device, trainer.n_threads) != (device, settings.backend.n_threads)
        or not _same_recipe(trainer.recipe, recipe)
    ):
        trainer = start.compiled["trainer"] = Trainer(recipe, device, settings.backend.n_threads)
    return trainer


def _same_recipe(old: Recipe, new: Recipe) -> bool:
    a, b = old.objective, new.objective
    components = ((a.loss, b.loss), (a.penalty, b.penalty), (old.rule, new.rule))
    return (
        a.network is b.network
        and a.target == b.target
        and old.conditioning is new.conditioning
        and old.differentiate is new.differentiate
        and all(_same_component(*pair) for pair in components)
    )


def _same_component(a: LearningComponent, b: LearningComponent) -> bool:
    def same(x: Any, y: Any) -> bool:
        return x is y or (isinstance(x, int | float | str | np.ndarray) and np.array_equal(x, y))

    mine, theirs = vars(a), vars(b)
    return (
        type(a) is type(b)
        and mine.keys() == theirs.keys()
        and all(same(mine[k], theirs[k]) for k in mine)
    )


@contextmanager
def _progress_bar(verbose: int, plan: Plan, start: Progress) -> Iterator[list[Observer]]:
    if not verbose:
        yield []
        return
    with tqdm(total=plan.n_epochs, initial=start.epochs_in_fit, unit="epoch") as bar:

        def show(progress: Progress, whole: Callable[[], Progress]) -> None:
            losses = {"loss": progress.train_losses, "validation": progress.validation_losses}
            bar.set_postfix({k: f"{v[-1]:.4g}" for k, v in losses.items() if v}, refresh=False)
            bar.update()

        yield [show]


def _no_worse(measure: Measure, start: Fitted, end: Progress) -> Progress:
    before, after = sum(measure(start.progress.weights)), sum(measure(end.weights))
    rounding = 10 * np.finfo(start.source.dtype).eps * abs(before)
    if after < before - rounding or not np.isfinite(before):
        return end
    warn(
        f"Training did not improve the objective ({before:.6g} before, {after:.6g} after), so the "
        "starting weights were kept.",
        ConvergenceWarning,
    )
    return replace(end, weights=start.progress.weights, memory={}, steps=0)


def _warn(start: Fitted, plan: Plan, end: Progress) -> None:
    penalized = [
        end.weights[name] for name in start.trained if start.source.roles[name].kind == "kernel"
    ]
    if start.penalty.l1 and penalized and not any(weight.any() for weight in penalized):
        message = f"The L1 penalty, l1={start.penalty.l1:g}, set every weight to zero. Lower it."
        warn(message, UserWarning)
    # The automatic schedule is made to end at max_iter.
    if plan.tol is not None and not plan.automatic and not end.epochs_without_gain:
        message = f"The loss was still falling after max_iter={plan.n_epochs} epochs."
        warn(message, ConvergenceWarning)
