"""Run a fit: find its checkpoint and its trainer, train, and review the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from onnxtrain.backward import gradients
from onnxtrain.backward.ort_training import ort_training_gradients
from onnxtrain.data.batches import Batches
from onnxtrain.data.conversion import refuse_changing_rows
from onnxtrain.data.split import Split
from onnxtrain.data.stream import Assorted, Stream, sample_of
from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.errors import warn
from onnxtrain.estimator.fingerprint import entry_name, older_entries
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.monitor import Monitor, Watched
from onnxtrain.estimator.monitoring.scoring import check_scorer, describe
from onnxtrain.estimator.outputs.output import is_paired
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.estimator.stream.fingerprint import stream_entry_name
from onnxtrain.estimator.stream.prepare import prepare_stream
from onnxtrain.estimator.stream.survey import Surveyed
from onnxtrain.model.lookups import FrozenProducts
from onnxtrain.training.callbacks import ProgressBar
from onnxtrain.training.checkpoint import Checkpoint
from onnxtrain.training.loop import check_result, train
from onnxtrain.training.sparse.choice import is_linear, sparse_trainer
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer

#: Makes a whole model of one whose tables hold only the rows that the data reads.
_Widen: TypeAlias = Callable[[FittedModel], FittedModel]

# A step for one shape runs many batches to a call, and may be compiled whole.
_BATCHES_FOR_OWN_STEP = 32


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
    previous: FittedModel | None,
    trainer: LocalTrainer | None,
    monitor: Monitor | None = None,
) -> Outcome:
    """Train in this process. To continue a fit, give its model as `previous`, and its `trainer`."""
    if not settings.partial and settings.max_iter > 1:
        refuse_changing_rows("X", given.X)
        refuse_changing_rows("y", given.y)
    model, data, checkpoint = _prepare_with_checkpoint(settings, given, previous)
    if settings.scoring:
        check_scorer(settings.scoring, model.outputs)
    sample, reuses = sample_of(data.train), _may_reuse(settings, model, previous, trainer)
    trainer = trainer_for(model, settings, sample, trainer if reuses else None)
    features = next(sample.parts()).dataset.features
    data, saved = trainer.load(data), checkpoint.saved if checkpoint else None
    streamed = isinstance(data.train, Stream)
    trainer.programs.expect(_varying_shapes(settings, data.train))
    run = partial(_tune_and_train, settings, given, checkpoint, monitor)
    sparse = None if streamed else sparse_trainer(trainer, model.schedule, model.state, data, saved)
    if sparse:
        compact = replace(model, state=sparse.compaction.narrow_state())
        data, widen = _for_tables(settings, model, sparse, data), partial(_widened, model, sparse)
        outcome = replace(run(compact, sparse, data, widen), trainer=trainer)
    else:
        outcome = run(model, trainer, data)
    if not settings.partial:  # Its small steps may yet add up.
        for note in model.source.review(outcome.model.state.params, features):
            warn(note)
    return outcome


def _varying_shapes(settings: Settings, batches: Batches | Stream) -> list[BatchShape]:
    """Give the first shapes of a fit that should share its step with other shapes, or else none."""
    if isinstance(batches, Stream):
        return batches.shapes
    is_short = len(batches.dataset) < _BATCHES_FOR_OWN_STEP * batches.size
    return [batches.shape] if settings.partial and is_short else []


def _may_reuse(
    settings: Settings,
    model: FittedModel,
    previous: FittedModel | None,
    trainer: LocalTrainer | None,
) -> bool:
    if previous is None or trainer is None or model.network is not previous.network:
        return False
    # A frozen part is compiled for one shape. For a single epoch, another would not pay.
    return settings.partial or trainer.frozen is None or model.row_shapes == previous.row_shapes


def _tune_and_train(
    settings: Settings,
    given: FitData,
    checkpoint: Checkpoint | None,
    monitor: Monitor | None,
    model: FittedModel,
    trainer: LocalTrainer,
    data: Split[Any],
    widen: _Widen | None = None,
) -> Outcome:
    # Rows that we held out are too few to plan by, and the user's may be meant only to be watched.
    judged = data if settings.early_stopping and given.X_val is not None else Split(data.train)
    saved = checkpoint.saved if checkpoint else None
    extent = None
    if isinstance(data.train, Stream):
        judged, extent = Split(data.train.sample), data.train.extent
    trainer, start = model.schedule.tune(trainer, model.state, judged, saved, extent)
    model = replace(model, state=start, conditioning=trainer.recipe.optimizer.conditioning)
    outcome = train_model(settings, model, trainer, data, checkpoint, monitor, widen)
    return replace(outcome, trainer=trainer)


def _for_tables(
    settings: Settings, model: FittedModel, trainer: SparseTrainer, data: Split[Batches]
) -> Split[Batches]:
    """Adjust a batch size of "auto" to a linear model on a sparse matrix."""
    if settings.batch_size is not None or not is_linear(trainer.lookups):
        return data
    size = model.schedule.sparse_batch_size(data.train.size, len(data.train.dataset))
    return replace(data, train=replace(data.train, size=size))


def _widened(start: FittedModel, trainer: SparseTrainer, compact: FittedModel) -> FittedModel:
    """Put back the rows of the tables that a fit from `start` has trained."""
    compaction, conditioning = trainer.compaction, start.conditioning
    if compact.conditioning is not trainer.recipe.optimizer.conditioning:
        conditioning = compaction.widen_conditioning(compact.conditioning)
    return replace(compact, state=compaction.widen_state(compact.state), conditioning=conditioning)


def train_model(
    settings: Settings,
    model: FittedModel,
    trainer: Trainer[Any],
    data: Split[Any],
    checkpoint: Checkpoint | None,
    monitor: Monitor | None = None,
    widen: _Widen | None = None,
) -> Outcome:
    """Train with any trainer, and judge the result against the start that `model` holds."""
    start, schedule = model.state, model.schedule

    def ending(state: TrainState) -> FittedModel:
        conditioning = model.conditioning.unwhitened()
        ended = replace(model, state=schedule.settle(state), conditioning=conditioning)
        return widen(ended) if widen else ended

    data, hooks, score = monitor.watch(model, trainer, data, ending) if monitor else Watched(data)
    bar = ProgressBar(schedule.length(start)) if settings.verbose else None
    callbacks = [each for each in (bar, *hooks, checkpoint) if each]
    state = (checkpoint and checkpoint.saved) or start
    end, interrupted = train(trainer, state, data, schedule, callbacks, score)
    if isinstance(trainer, LocalTrainer) and not settings.partial:
        trainer.programs.release()  # What follows would take its memory on top.
    # "auto" may go back to the start, for which a loader's first batches are no reason.
    blind = isinstance(data.train, Stream) and not (data.train.typical or settings.rule)
    if interrupted is None and not (settings.partial or end.stopped or blind):
        try:
            end = schedule.review(trainer, sample_of(data.train), start, end)
        except KeyboardInterrupt:  # It may search for long.
            interrupted = end
        penalized = [end.params[name] for name, p in model.network.params.items() if p.penalized]
        if model.penalty.l1 and penalized and not any(weight.any() for weight in penalized):
            warn(f"The L1 penalty, l1={model.penalty.l1:g}, set every weight to zero. Lower it.")
    check_result(trainer, start, end, sample_of(data.train), schedule.step_size(end))
    return Outcome(ending(end), interrupted, checkpoint)


def _prepare_with_checkpoint(
    settings: Settings, given: FitData, previous: FittedModel | None
) -> tuple[FittedModel, Split[Any], Checkpoint | None]:
    streamed = isinstance(given, Surveyed)
    prepared: Any = prepare_stream if streamed else prepare
    named: Any = stream_entry_name if streamed else entry_name
    if settings.checkpoint is None:
        model, data = prepared(settings, given, previous)
        return model, data, None
    if previous is None and settings.inherits_seed and older_entries(Path(settings.checkpoint)):
        # Release 0.1.0 took no seed from the model, and so stored this fit as an unseeded one.
        older = replace(settings, random_state=None, inherits_seed=False)
        found = _prepare_with_checkpoint(older, given, None)
        if found[2] and found[2].path.stem in older_entries(Path(settings.checkpoint)):
            return found
    # An unseeded fit is fingerprinted with a fixed placeholder seed, and resumes with its own.
    unseeded = previous is None and settings.random_state is None
    model, data = prepared(settings, given, previous, 0 if unseeded else None)
    scorer = [describe(settings.scoring)] if settings.scoring else []
    name = named(Path(settings.checkpoint), model, data, [settings.autodiff, unseeded, *scorer])
    checkpoint = Checkpoint(settings.checkpoint, name)
    if unseeded:
        seed = checkpoint.saved.seed if checkpoint.saved else None
        model, data = prepared(settings, given, previous, seed)
    return model, data, checkpoint


def trainer_for(
    model: FittedModel, settings: Settings, batches: Batches, previous: LocalTrainer | None = None
) -> LocalTrainer:
    """Make a trainer. Reuse a `previous` one of the same network if its step graph is unchanged."""
    backend, rows = settings.backend, next(batches.parts()).dataset.features
    reads: Mapping[str, RowType] | None = rows.types
    if previous is not None and previous.backend == backend:
        frozen, network, reads = previous.frozen, previous.recipe.network, previous.reads
    elif products := FrozenProducts.find(model.source, model.network, rows):
        previous, frozen, network = None, products, products.lookups.rest
    elif isinstance(batches, Assorted) or any(is_paired(each.loss) for each in model.outputs):
        previous, frozen, network = None, None, model.network
    else:
        previous = None
        frozen, network = model.source.split_frozen(model.network, rows, backend)
    differentiate = gradients if settings.autodiff == "builtin" else ort_training_gradients
    recipe = replace(model.recipe, network=network, differentiate=differentiate)
    if previous is not None and previous.recipe.builds_the_same(recipe):
        return previous
    return LocalTrainer(recipe, backend, frozen, model.network, reads)
