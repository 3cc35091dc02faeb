"""Decide whether a fit trains tables by their rows, and make its trainer if so."""

from dataclasses import replace
from functools import partial

from onnxtrain.data.batches import Batches
from onnxtrain.data.sparse import wide_matrices
from onnxtrain.data.split import Split
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.learning import LearningRateSGD
from onnxtrain.learning.penalties import is_elementwise
from onnxtrain.model.lookups import Lookups
from onnxtrain.model.network import Network
from onnxtrain.runtime.cache import cached
from onnxtrain.training.optimizer import Optimizer
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.sparse.compaction import IDLE, Compaction, UsedRows
from onnxtrain.training.sparse.graphs import Skipping
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

# Unless the user asks, an embedding stays in the ordinary step if it has fewer weights than this,
# or less than so many times the other weights, or so many times the rows that a batch reads.
_SMALL, _TIMES_THE_OTHERS, _TIMES_THE_BATCH = 2**18, 3, 4


def sparse_trainer(
    trainer: LocalTrainer,
    schedule: Schedule,
    start: TrainState,
    data: Split[Batches],
    saved: TrainState | None = None,
) -> SparseTrainer | None:
    """Make the trainer that takes the place of this one, if any. A `saved` state keeps its kind."""
    recipe, batches = trainer.recipe, data.train
    if not (IDLE in saved.params if saved else trainer.backend.device.is_cpu):
        return None
    if trainer.frozen and data.validation and data.validation.shape.inputs != batches.shape.inputs:
        return None  # Those rows go through another network.
    skipping = _skipping(recipe.optimizer, schedule)
    lookups = _lookups(trainer, schedule, batches, skipping)
    if _must_shrink_unread_rows(recipe.network, lookups, schedule, skipping):
        lookups = _lookups(trainer, schedule, batches, skipping := Skipping(whole=True))
    if not lookups.tables:
        return None
    if trainer.backend.jit:
        raise UnsupportedModelError(
            f"jit=True, but the step cannot be compiled: it reads {listed(lookups.tables)} by "
            "index. With jit='auto', onnxruntime runs it."
        )
    try:
        tables = UsedRows.of_fit(lookups, data, skipping.whole)
    except IndexError:
        return None  # The ordinary step names the index and the node.

    penalized = _penalized(recipe.network, lookups, skipping)
    planning = schedule.needs_tuning(start)
    cleared = _best_at_zero(lookups, schedule, penalized) if planning else ()
    pulled = tuple(name for name in penalized if name not in cleared)
    compaction = Compaction(tables, start, pulled, cleared)
    conditioning = compaction.narrow_conditioning(recipe.optimizer.conditioning)
    recipe = replace(recipe, optimizer=replace(recipe.optimizer, conditioning=conditioning))
    return SparseTrainer(
        recipe,
        trainer.backend,
        shared=trainer.shared,
        lookups=lookups,
        compaction=compaction,
        skipping=skipping,
    )


def is_linear(lookups: Lookups) -> bool:
    """Tell whether all that trains is one kernel with a sparse input, and biases."""
    biases = all(p.role.kind == "bias" for p in lookups.rest.params.values())
    return biases and len(lookups.tables) == len(lookups.matrices) == 1


def _penalized(network: Network, lookups: Lookups, skipping: Skipping) -> list[str]:
    """List the tables whose skipped rows have a penalty."""
    return [n for n in lookups.tables if network.params[n].penalized and any(skipping.strengths)]


def _best_at_zero(lookups: Lookups, schedule: Schedule, penalized: list[str]) -> tuple[str, ...]:
    """List the kernels in which "auto" sets the weights of a column without entries to zero."""
    to_minimum = schedule.minimizes and penalized and is_linear(lookups)
    kernels = tuple(name for name, table in lookups.tables.items() if table.matrix)
    return kernels if schedule.fresh or to_minimum else ()


def _must_shrink_unread_rows(
    network: Network, lookups: Lookups, schedule: Schedule, skipping: Skipping
) -> bool:
    """Tell whether "auto" would spare some rows the user's penalty, by skipping them."""
    if not skipping.rule or _is_asked(schedule) or not schedule.wants_penalty:
        return False
    penalized = _penalized(network, lookups, skipping)
    cleared = () if schedule.partial else _best_at_zero(lookups, schedule, penalized)
    return any(name not in cleared for name in penalized)


def _is_asked(schedule: Schedule) -> bool:
    return getattr(schedule.rule, "lazy", False)


def _skipping(optimizer: Optimizer, schedule: Schedule) -> Skipping:
    """Skip rows where that gives the same result, or where the schedule allows another."""
    rule, penalty = optimizer.rule, optimizer.penalty
    if not is_elementwise(penalty):
        return Skipping(whole=True)
    l1, l2 = penalty.l1, getattr(penalty, "l2", 0.0)
    if lazy := schedule.lazy_rule():
        return Skipping(rule=lazy, strengths=(l1, l2))
    plain = type(rule).update is LearningRateSGD.update and type(rule).clip is LearningRateSGD.clip
    if plain and not (l2 and rule.clip_norm):  # The norm would take in every row's penalty.
        return Skipping(strengths=(l1, l2))
    return Skipping(whole=True)


def _lookups(
    trainer: LocalTrainer, schedule: Schedule, batches: Batches, skipping: Skipping
) -> Lookups:
    asked, wide = _is_asked(schedule), tuple(wide_matrices(batches.dataset.features))
    find = partial(_find_tables, trainer.recipe.network, batches, skipping, asked)
    lookups: Lookups = cached(
        trainer.shared, (batches.shape, wide, skipping.whole, asked), find, 16
    )
    return lookups


def _find_tables(network: Network, batches: Batches, skipping: Skipping, asked: bool) -> Lookups:
    features = batches.dataset.features
    matrices = {name: p for name, p in network.params.items() if p.initial.ndim == 2}
    shapes = {name: p.initial.shape for name, p in matrices.items()}
    products = Lookups.of_products(network, features.types, shapes, wide_matrices(features))
    if skipping.whole or network.mixing:
        return products
    gathered = {
        name: p.initial.size
        for name, p in matrices.items()
        if p.role.op and p.role.op.kind == "Gather" and (asked or p.initial.size >= _SMALL)
    }
    others = sum(
        p.initial.size
        for name, p in network.params.items()
        if name not in gathered and name not in products.tables
    )
    if not asked and sum(gathered.values()) < _TIMES_THE_OTHERS * others:
        return products
    most_read = None if asked else 1 / (_TIMES_THE_BATCH * batches.size)
    return products.with_embeddings(features.types, {n: shapes[n] for n in gathered}, most_read)
