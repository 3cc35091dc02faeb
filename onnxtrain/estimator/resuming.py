"""Find a fit's checkpoint, by a digest of all that decides its result."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxtrain.data.tables import Dataset, Rows, row_bytes, slices, types_of
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.setup import Setup, set_up
from onnxtrain.estimator.sources import FitData
from onnxtrain.training.checkpoint import Checkpoint
from onnxtrain.training.progress import Progress

_LIBRARIES = ("onnxtrain", "sklearn", "abc", "builtins")


def set_up_resumable(
    settings: Settings, request: FitData, previous: Fitted | None
) -> tuple[Setup, Checkpoint | None, Progress | None]:
    """The fit, its checkpoint if it is to have one, and the progress that was saved there."""
    if settings.checkpoint is None or settings.partial:
        return set_up(settings, request, previous), None, None
    # A fit without a seed is known by a stand-in, and goes on with the seed that it drew before.
    unseeded = previous is None and settings.random_state is None
    setup = set_up(settings, request, previous, seed=0 if unseeded else None)
    checkpoint = Checkpoint(settings.checkpoint, fingerprint(setup, settings.autodiff, unseeded))
    saved = checkpoint.load()
    if unseeded:
        setup = set_up(settings, request, previous, seed=saved.seed if saved else None)
    return setup, checkpoint, saved


def fingerprint(setup: Setup, *settings: object) -> str:
    """Stored checkpoints are found by this, so what it reads must not change between releases."""
    start, plan, source = setup.start, setup.plan, setup.start.source
    model = source.content()
    progress = start.progress
    parts = [
        [model, source.dtype.name, start.trained, start.train_mode, *settings],
        [start.loss, start.penalty, start.rule],
        [plan.n_epochs, plan.batch_size, plan.shuffle, plan.tol, plan.patience],
        [plan.early_stopping, plan.automatic],
        [progress.seed, progress.horizon, progress.epoch, progress.steps, progress.slowdowns],
        [progress.found_rate, progress.weights, progress.memory],
        _content(setup.data),
        setup.validation and _content(setup.validation),
    ]
    if callable(start.rule.learning_rate):  # A function is best known by its values.
        epochs = range(progress.epoch, progress.epoch + min(plan.n_epochs, 100_000))
        parts.append(np.array([start.rule.step_size(epoch) for epoch in epochs]))
    digest = hashlib.sha256()
    for chunk in _chunks(parts):
        digest.update(chunk)
    return digest.hexdigest()[:32]


def _content(data: Dataset) -> list[Any]:
    return [_blocks(data.features), _blocks(data.target), data.sample_weight, data.subset]


def _blocks(rows: Rows) -> Iterator[Any]:
    size = max(1, 2**22 // max(1, row_bytes(types_of(rows.take(slice(0, 1))))))
    return (rows.take(part) for part in slices(len(rows), size))


def _chunks(item: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """Bytes that differ whenever the item does, and are the same from process to process."""
    if id(item) in within:
        return
    within = (*within, id(item))
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bytes):
        yield from (b"%d:" % len(item), item)
    elif isinstance(item, str | int | float | None):
        yield f"{item!r};".encode()
    elif isinstance(item, np.ndarray) and item.dtype != object:
        yield from (
            f"{item.dtype}{item.shape}".encode(),
            np.ascontiguousarray(item).reshape(-1).data,
        )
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
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return [item.__code__, item.__defaults__, [c for c in cells if not isinstance(c, type)]]
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    if isinstance(item, type | types.ModuleType) or (
        callable(item) and not hasattr(item, "__dict__")
    ):
        return [getattr(item, "__name__", repr(item))]
    # The user's own classes count with their code, which may be edited between two runs.
    own = [c for c in type(item).__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES]
    code = [f for c in own for f in vars(c).values() if isinstance(f, types.FunctionType)]
    return [type(item).__name__, code, vars(item) if hasattr(item, "__dict__") else repr(item)]
