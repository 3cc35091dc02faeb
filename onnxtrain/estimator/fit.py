"""Run a fit: find its checkpoint and its trainer, train, and review the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxtrain.backward import gradients
from onnxtrain.backward.ort_training import ort_training_gradients
from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.errors import warn
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.prepare import Prepared, prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.training.callbacks import ProgressBar
from onnxtrain.training.checkpoint import Checkpoint
from onnxtrain.training.fingerprint import Fit
from onnxtrain.training.loop import train
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer


@dataclass(frozen=True)
class Outcome:
    """A finished or interrupted fit. Keep its model first, and then call `close`."""

    model: FittedModel
    #: After Ctrl-C, the last whole epoch.
    interrupted: TrainState | None
    checkpoint: Checkpoint | None
    #: For the next fit, which may be able to use its compiled graphs.
    trainer: LocalTrainer | None = None

    def close(self) -> None:
        """Remove the checkpoint. After Ctrl-C, save it instead, and raise KeyboardInterrupt."""
        if self.interrupted is not None:
            if self.checkpoint:
                self.checkpoint.save(self.interrupted)
            raise KeyboardInterrupt
        if self.checkpoint:
            self.checkpoint.remove()


def fit_model(
    settings: Settings,
    given: FitData,
    previous: FittedModel | None = None,
    previous_trainer: LocalTrainer | None = None,
) -> Outcome:
    """Train in this process, from the start, from `previous` or from a checkpoint."""
    (model, data, schedule), checkpoint, saved = _prepare_with_checkpoint(settings, given, previous)
    same = previous and (model.network, model.row_shapes) == (previous.network, previous.row_shapes)
    trainer = trainer_for(model, settings, data.train, previous_trainer if same else None)
    data = trainer.load(data)
    trainer, start = model.rate.tune(
        trainer, model.state, data.train, schedule, saved.found_rate if saved else None
    )
    model = replace(model, state=start, conditioning=trainer.recipe.optimizer.conditioning)
    outcome = train_model(settings, model, trainer, saved or start, data, schedule, checkpoint)
    return replace(outcome, trainer=trainer)


def train_model(
    settings: Settings,
    model: FittedModel,
    trainer: Trainer[Any],
    state: TrainState,
    data: Split[Any],
    schedule: Schedule,
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    """Train from `state` with any trainer, and judge the result against the start in `model`."""
    callbacks = [ProgressBar(schedule.n_epochs) if settings.verbose else None, checkpoint]
    result = train(trainer, state, data, schedule, [each for each in callbacks if each])
    end = result.state
    if result.interrupted is None and not settings.partial:
        end = model.rate.review(
            model.state, end, schedule, lambda params: sum(trainer.evaluate(params, data.train))
        )
        penalized = [end.params[name] for name, p in model.network.params.items() if p.penalized]
        if model.penalty.l1 and penalized and not any(weight.any() for weight in penalized):
            warn(f"The L1 penalty, l1={model.penalty.l1:g}, set every weight to zero. Lower it.")
    return Outcome(replace(model, state=end), result.interrupted, checkpoint)


def _prepare_with_checkpoint(
    settings: Settings, given: FitData, previous: FittedModel | None
) -> tuple[Prepared, Checkpoint | None, TrainState | None]:
    """Prepare the fit. Also return its checkpoint and the state saved there, if it has them."""
    if settings.checkpoint is None:
        return prepare(settings, given, previous), None, None
    # An unseeded fit is fingerprinted with a fixed placeholder seed, and resumes with its own.
    unseeded = previous is None and settings.random_state is None
    model, data, schedule = prepared = prepare(settings, given, previous, 0 if unseeded else None)
    fit = Fit(
        model.source, model.recipe, model.state, data, schedule, (settings.autodiff, unseeded)
    )
    checkpoint = Checkpoint(settings.checkpoint, fit.find_name(Path(settings.checkpoint)))
    saved = checkpoint.load()
    if unseeded:
        prepared = prepare(settings, given, previous, saved.seed if saved else None)
    return prepared, checkpoint, saved


def trainer_for(
    model: FittedModel, settings: Settings, batches: Batches, previous: LocalTrainer | None = None
) -> LocalTrainer:
    """Make a trainer. Reuse a `previous` one of the same network if its step graph is unchanged."""
    backend = settings.backend
    if previous is not None and previous.backend == backend:
        frozen, network = previous.frozen, previous.recipe.network
    else:
        previous = None
        frozen, network = model.source.split_frozen(
            model.network, batches.dataset.features, backend
        )
    differentiate = gradients if settings.autodiff == "builtin" else ort_training_gradients
    recipe = replace(model.recipe, network=network, differentiate=differentiate)
    if previous is not None and previous.recipe.builds_the_same(recipe):
        return previous
    return LocalTrainer(recipe, backend, frozen)
