"""Name a fit's checkpoint by a digest of all that decides its result."""

import contextlib
import copy
import hashlib
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.sparse import wide_matrices, without
from onnxtrain.data.split import Split
from onnxtrain.data.tables import BatchShape, Dataset, Rows, row_bytes, slices
from onnxtrain.errors import warn
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.graph import Body, Builder, Value
from onnxtrain.graph.io.serialization import Serialized
from onnxtrain.learning import BaseLearningRate, LearningRateAdam, NegLogLearningLoss
from onnxtrain.learning.groups import Groups
from onnxtrain.training.auto.schedule import AutoRate
from onnxtrain.training.step import Recipe

_LIBRARIES = ("onnxtrain", "sklearn", "abc", "builtins")


def entry_name(folder: Path, model: FittedModel, data: Split[Batches], others: list[Any]) -> str:
    """Give the fit's fingerprint, or that of release 0.1.0 if `folder` has an entry under it.

    Stored entries are found by these, so what they read must not change between releases.
    """
    schedule, state = model.schedule, model.state
    rules = schedule.groups.rules
    steps = [part for rule in rules for part in _step_sizes(model, rule)]
    formulas = [_formulas(model.recipe, data.train.shape), steps]
    lazy = [getattr(rule, "lazy", False) for rule in rules]
    others = [*others, *("lazy" if flag else None for flag in lazy)] if any(lazy) else others
    if schedule.accumulate_steps > 1:
        others = [*others, {"accumulate_steps": schedule.accumulate_steps}]
    if not wide_matrices(data.train.dataset.features):
        return _name_by_rows(folder, model, data, others, formulas)
    name = _digest(model, data, others, formulas, sparse=True)[:48]
    # A name from a time when such data was made dense takes long to compute. Its entry is whole.
    size = sum(array.nbytes for array in state.params.values())
    whole = [
        path.stem for path in folder.glob("*.npz") if len(path.stem) < 48 and _size(path) > size
    ]
    if not whole or (folder / f"{name}.npz").exists():
        return name
    return old if (old := _name_by_rows(folder, model, data, others, formulas)) in whole else name


def _step_sizes(model: FittedModel, rule: BaseLearningRate) -> list[Any]:
    sizes, spare = [], copy.deepcopy(rule)  # A user's rule may count its calls.
    with contextlib.suppress(Exception):  # The fit may stop sooner, and else will meet this itself.
        for epoch in _epochs(model):
            sizes.append(spare.step_size(epoch, model.state.horizon))
    # In float32, since the last bit of a power or a cosine depends on the machine.
    return [np.array(sizes, np.float32), rule.learning_rate == "adaptive", rule.warmup_steps]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Another fit has just removed it.
        return 0


def _name_by_rows(
    folder: Path, model: FittedModel, data: Split[Batches], others: list[Any], formulas: list[Any]
) -> str:
    name, older = _digest(model, data, others, formulas)[:40], older_entries(folder)
    rule, epochs = model.schedule.rule, _epochs(model)
    if not older or isinstance(rule, Groups) or (folder / f"{name}.npz").exists():
        return name
    # That release knew the loss, the penalty and the rule by their attributes and bytecode.
    last = [np.array([*map(rule.step_size, epochs)])] if callable(rule.learning_rate) else []
    components = [*(output.loss for output in model.outputs), model.penalty, rule]
    old = _digest(model, data, others, components, *last)[:32]
    if old not in older:
        return name
    if own := [cls.__name__ for component in components for cls in _own_classes(component)]:
        warn(
            f"The fit goes on from {folder / old}.npz, which release 0.1.0 wrote. It does not "
            f"record the class attributes or globals that {own[0]} reads. If you have changed any "
            "since, stop and delete it."
        )
    return old


def _epochs(model: FittedModel) -> range:
    return range(model.state.epoch, model.state.epoch + min(model.schedule.n_epochs, 100_000))


def older_entries(folder: Path) -> set[str]:
    """Name the entries that release 0.1.0 wrote."""
    return {path.stem for path in folder.glob("?" * 32 + ".npz")}


def _digest(
    model: FittedModel,
    data: Split[Batches],
    others: list[Any],
    formulas: list[Any],
    *last: Any,
    sparse: bool = False,
) -> str:
    source, network, state, schedule = model.source, model.network, model.state, model.schedule
    parts = [
        [source.content(), source.dtype.name, list(network.params), network.train_mode, *others],
        formulas,
        [schedule.n_epochs, data.train.size, data.train.shuffle, schedule.tol, schedule.patience],
        [schedule.early_stopping, isinstance(schedule, AutoRate)],
        [state.seed, state.horizon, state.epoch, state.steps, state.slowdowns],
        [state.found_rate, state.params, state.memory],
        _content(data.train.dataset, sparse),
        data.validation and _content(data.validation.dataset, sparse),
        *last,
    ]
    digest = hashlib.sha256()
    for chunk in _chunks(parts):
        digest.update(chunk)
    return digest.hexdigest()


def _formulas(recipe: Recipe, shape: BatchShape) -> list[Any]:
    """Trace the objective and the optimizer, but no gradient, whose rules may yet improve."""
    g, network, objective = Builder(), recipe.network, recipe.objective
    (inputs, targets), params = shape.declare(g), network.declare(g)
    outputs = {name: g.like(y) for name, y in network.forward(g, inputs, params, None).items()}
    grads = {name: g.like(params[name]) for name in network.params}
    controls = recipe.optimizer.declare(g, network.dtype)
    leaves = [x for part in (outputs, targets, params, grads, controls) for x in part.values()]
    results, slots = objective.losses(g, outputs, targets), []
    results.append(objective.penalty_value(g, network, params))
    for move in recipe.optimizer.update(network, params, grads, controls).values():
        memory = move.step.memory
        slots.append(list(memory.inputs))
        leaves += memory.inputs.values()
        results += [move.after, *(memory[slot] for slot in memory.inputs)]
    return [slots, _listing(Body(tuple(leaves), tuple(results), depth=0), {})]


def _listing(graph: Body, outer: Mapping[Value, int]) -> list[Any]:
    """List a graph in plain data, with numbers in place of the names of its values."""
    values = (*outer, *graph.inputs, *(y for op in graph.ops for y in op.outputs))
    numbers = {value: number for number, value in enumerate(values)}

    def plain(item: Any) -> Any:
        if isinstance(item, Body):
            return _listing(item, numbers)
        return numbers.get(item, item.constant) if isinstance(item, Value) else item

    settings = [{key: plain(a) for key, a in op.attributes.items()} for op in graph.ops]
    nodes = [[op.kind, *map(plain, op.inputs)] for op in graph.ops]
    return [nodes, settings, *map(plain, graph.outputs)]


def _content(data: Dataset, sparse: bool) -> list[Any]:
    features = _entries(data.features) if sparse else _blocks(data.features)
    return [features, _blocks(data.targets), data.sample_weight, data.subset]


def _entries(rows: Rows) -> list[Any]:
    """List the entries of the wide, sparse inputs, and the rows of the others."""
    wide = wide_matrices(rows)
    entries = {name: [x.shape, x.indptr, x.indices, x.data] for name, x in wide.items()}
    return [entries, _blocks(without(rows, wide))]


def _blocks(rows: Rows) -> Iterator[Any]:
    size = max(1, 2**22 // max(1, row_bytes(rows.types)))
    return (rows.take(part) for part in slices(len(rows), size))


def _chunks(item: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield bytes that differ whenever the item does, and are the same from process to process."""
    if id(item) in within:
        return
    within = (*within, id(item))
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bytes):
        yield from (b"%d:" % len(item), item)
    elif isinstance(item, Serialized):
        yield b"%d:" % item.n_bytes
        yield from item
    elif isinstance(item, str | int | float | None):
        yield f"{item!r};".encode()
    elif isinstance(item, np.ndarray) and item.dtype != object:
        yield f"{item.dtype}{item.shape}".encode()
        yield np.ascontiguousarray(item).reshape(-1).data
    else:
        yield b"("
        for part in _parts(item):
            yield from _chunks(part, within)
        yield b")"


def _parts(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return [item.shape, *item.flat]
    if isinstance(item, Mapping):
        return sorted(item.items(), key=lambda pair: str(pair[0]))
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)
    if isinstance(item, list | tuple | Iterator):
        return item
    # Only the fingerprint of release 0.1.0 meets the kinds from here on.
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return [item.__code__, item.__defaults__, [c for c in cells if not isinstance(c, type)]]
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    builtin = callable(item) and not hasattr(item, "__dict__")
    if builtin or isinstance(item, type | types.ModuleType):
        return [getattr(item, "__name__", repr(item))]
    # The user's own classes count with their code, which may be edited between two runs.
    own = _own_classes(item)
    code = [f for c in own for f in vars(c).values() if isinstance(f, types.FunctionType)]
    if not hasattr(item, "__dict__"):
        return [type(item).__name__, code, repr(item)]
    newer = ["lazy"] if isinstance(item, LearningRateAdam) and item.lazy is False else []
    if isinstance(item, NegLogLearningLoss) and not item.label_smoothing:
        newer = ["label_smoothing"]
    return [type(item).__name__, code, {k: v for k, v in vars(item).items() if k not in newer}]


def _own_classes(item: Any) -> list[type]:
    return [c for c in type(item).__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES]
