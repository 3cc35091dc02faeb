"""Decide whether a fit trains tables by their rows, and make its trainer if so."""

from collections.abc import Set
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
    if batches.dataset.counts is not None:
        return None  # Its steps weigh batches by their rows.
    if trainer.frozen and data.validation and data.validation.shape.inputs != batches.shape.inputs:
        return None  # Those rows go through another network.
    lookups, skipping = _tables_and_skipping(trainer, schedule, batches)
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
    if not skipping.rules or _asked(network, schedule) or not schedule.wants_penalty:
        return False
    penalized = _penalized(network, lookups, skipping)
    cleared = () if schedule.partial else _best_at_zero(lookups, schedule, penalized)
    return any(name not in cleared for name in penalized)


def _asked(network: Network, schedule: Schedule) -> frozenset[str]:
    """Name the weights whose rule has ``lazy=True``."""
    rule_for = schedule.groups.rule_for
    return frozenset(name for name in network.params if getattr(rule_for(name), "lazy", False))


def _tables_and_skipping(
    trainer: LocalTrainer, schedule: Schedule, batches: Batches
) -> tuple[Lookups, Skipping]:
    """Find the tables, and skip their rows if their rules allow it."""
    network, optimizer = trainer.recipe.network, trainer.recipe.optimizer
    if any(_can_skip(optimizer, schedule, name) for name in network.params):
        lookups = _lookups(trainer, schedule, batches, whole=False)
        skipping = _skipping(optimizer, schedule, list(lookups.tables))
        if skipping and not _must_shrink_unread_rows(network, lookups, schedule, skipping):
            return lookups, skipping
    return _lookups(trainer, schedule, batches, whole=True), Skipping(whole=True)


def _can_skip(optimizer: Optimizer, schedule: Schedule, name: str) -> bool:
    """Tell whether skipping a weight's rows gives the same result, or the rule allows another."""
    rule, penalty = optimizer.groups.rule_for(name), optimizer.penalty
    plain = type(rule).update is LearningRateSGD.update and type(rule).clip is LearningRateSGD.clip
    # The norm would take in every row's penalty.
    exact = plain and not (getattr(penalty, "l2", 0.0) and rule.clip_norm)
    return is_elementwise(penalty) and (exact or schedule.lazy_rule(name) is not None)


def _skipping(optimizer: Optimizer, schedule: Schedule, tables: list[str]) -> Skipping | None:
    """Find the one way in which all the tables' rows can be skipped, if there is one."""
    strengths = optimizer.penalty.l1, getattr(optimizer.penalty, "l2", 0.0)
    if lazy := {name: rule for name in tables if (rule := schedule.lazy_rule(name))}:
        if others := [name for name in tables if name not in lazy]:
            raise ValueError(
                f"learning_rate has lazy=True for {listed(lazy)} but not for {listed(others)}. "
                "Set it for all the weights that are read by index, or for none."
            )
        return Skipping(rules=lazy, strengths=strengths)
    # Skipped rows catch up on their penalty at one group's step sizes.
    apart = any(strengths) and len(set(map(optimizer.groups.place, tables))) > 1
    exact = not apart and all(_can_skip(optimizer, schedule, name) for name in tables)
    return Skipping(strengths=strengths) if exact else None


def _lookups(trainer: LocalTrainer, schedule: Schedule, batches: Batches, whole: bool) -> Lookups:
    network, wide = trainer.recipe.network, tuple(wide_matrices(batches.dataset.features))
    asked, step_rows = _asked(network, schedule), trainer.rows_per_step(batches)
    find = partial(_find_tables, network, replace(batches, size=step_rows), whole, asked)
    key = batches.shape, step_rows, wide, whole, asked
    lookups: Lookups = cached(trainer.shared, key, find, 16)
    return lookups


def _find_tables(network: Network, batches: Batches, whole: bool, asked: Set[str]) -> Lookups:
    features = batches.dataset.features
    matrices = {name: p for name, p in network.params.items() if p.initial.ndim == 2}
    shapes = {name: p.initial.shape for name, p in matrices.items()}
    products = Lookups.of_products(network, features.types, shapes, wide_matrices(features))
    if whole or network.mixing:
        return products
    embeddings = [name for name, p in matrices.items() if p.role.op and p.role.op.kind == "Gather"]
    lazy = [name for name in embeddings if name in asked]
    sizes = {name: matrices[name].initial.size for name in lazy or embeddings}
    gathered = {name: size for name, size in sizes.items() if lazy or size >= _SMALL}
    others = sum(
        p.initial.size
        for name, p in network.params.items()
        if name not in gathered and name not in products.tables
    )
    if not lazy and sum(gathered.values()) < _TIMES_THE_OTHERS * others:
        return products
    most_read = None if lazy else 1 / (_TIMES_THE_BATCH * batches.size)
    return products.with_embeddings(features.types, {n: shapes[n] for n in gathered}, most_read)
