"""Resolve the settings and the data into a fit that is ready to run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.sample_weights import check_mean, class_weights, read_sample_weight
from onnxtrain.data.sequences.frames import report_too_long
from onnxtrain.data.sequences.next_tokens import require_labels
from onnxtrain.data.split import Split, hold_out
from onnxtrain.data.tables import Dataset
from onnxtrain.data.targets import TARGET, Coding, labels_in
from onnxtrain.errors import listed, warn
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.objectives import (
    check_domain,
    resolve_loss,
    resolve_penalty,
    warn_of_a_strong_penalty,
)
from onnxtrain.estimator.outputs.opening import (
    Parts,
    joined,
    open_model,
    readers_of,
    refuse_weights,
)
from onnxtrain.estimator.outputs.output import Output, is_paired, key, network_of
from onnxtrain.estimator.outputs.reading import about, classes_for, dataset_of, read_all, weighted
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData, Opened
from onnxtrain.estimator.warm_start import checked_identity, reopen_model, warm_start
from onnxtrain.graph import Array
from onnxtrain.learning import ContrastiveLearningLoss
from onnxtrain.learning.groups import Groups, Rules
from onnxtrain.model.network import Network
from onnxtrain.model.selection import group_weights
from onnxtrain.model.sklearn.objectives import DataScale, balances_by_count, residual_scale
from onnxtrain.model.sklearn.source import is_fitted
from onnxtrain.model.source import Source
from onnxtrain.training.auto.schedule import schedule_for
from onnxtrain.training.optimizer import Conditioning
from onnxtrain.training.state import TrainState


def prepare(
    settings: Settings, given: FitData, previous: FittedModel | None = None, seed: int | None = None
) -> tuple[FittedModel, Split[Batches]]:
    """Open the model, or go on from `previous`. A `seed` takes the place of ``random_state``."""
    if previous is None:
        seed = settings.draw_seed() if seed is None else seed
        parts = open_model(settings, given, np.random.default_rng(seed))
        identity = checked_identity(settings, None, next(iter(parts.values())).digest)
    else:
        identity = checked_identity(settings, previous)
        seed, parts = previous.state.seed, reopen_model(settings, given, previous)
    opened = next(iter(parts.values()))  # It stands for all in what is not about y.
    for name, part in parts.items():
        _check_classes(classes_for(name, given.classes), part.coding)
    source, network = _choose_network(settings, parts, previous)

    datasets = _datasets(settings, given, source, parts, seed)
    rows = datasets.train
    new_head = previous is None and settings.head is not None
    schedule = schedule_for(
        _rules_for(settings, source, network),
        n_epochs=1 if settings.partial else settings.max_iter,
        tol=None if settings.partial else settings.tol,
        patience=settings.n_iter_no_change,
        early_stopping=settings.early_stopping,
        fresh=opened.fresh,
        drawn=opened.fresh or new_head,
        added=() if opened.fresh else opened.added,
        minimizes=not settings.streamed and _minimizes(settings, opened, previous, len(rows)),
        wants_penalty=settings.penalty is not None,
        partial=settings.partial,
        accumulate_steps=settings.accumulate_steps,
    )
    check_mean(rows.mean_weight)
    for part in parts.values():
        if part.coding.labels is not None and part.coding.rank == 1 and not settings.streamed:
            seen = labels_in(part.coding.hardened(part.y))
            schedule.check_classes(len(seen), len(part.coding.labels))
    size = settings.batch_size_for(len(rows))
    if settings.batch_size is None and opened.coding.scheme:
        size = min(size, opened.coding.most_rows(opened.y))
    scale = previous.scale if previous else _measure(settings, opened, rows, size)
    if settings.partial and previous is None:
        warn_of_a_strong_penalty(settings, source, scale)
        schedule.check_first_rows(scale.n_rows)
    elif not settings.partial and settings.batch_size is None:
        size = schedule.batch_size(size, len(rows))
    size = _in_whole_groups(network, datasets, size, settings.batch_size is None)
    model = FittedModel(
        source,
        opened.schema,
        _outputs(settings, source, parts, rows, scale),
        network,
        identity=identity,
        row_shapes={name: spec.shape or () for name, spec in rows.features.types.items()},
        penalty=resolve_penalty(settings, source, scale),
        schedule=schedule,
        scale=scale,
        conditioning=Conditioning(),
        state=TrainState(network.initial, seed, int(settings.max_iter)),
    )
    for output in model.outputs:
        check_domain(output.term, rows, datasets.validation)
        for held in () if settings.streamed else filter(None, (rows, datasets.validation)):
            require_labels(held.n_counted, "X" if held is rows else "the validation rows")
            report_too_long(output.count_too_long(held), len(held))
        if type(output.loss) is ContrastiveLearningLoss:  # A subclass may need no negatives.
            _require_negatives(size, datasets.validation)
    if previous is None and settings.accumulate_steps > 1:
        _warn_if_rows_mix(model)
    data = batches_of(replace(datasets, train=rows.scaled(scale.mean_weight)), size, settings)
    return warm_start(model, previous) if previous else model, data


def _outputs(
    settings: Settings, source: Source, parts: Parts, rows: Dataset, scale: DataScale
) -> tuple[Output, ...]:
    outputs = []
    for name, part in parts.items():
        with about(name):
            loss = resolve_loss(settings.for_output(name), part, scale)
        target = rows.targets.types.get(key(TARGET, name))
        weight = float((settings.loss_weights or {}).get(name or "", 1))
        shape = None if target is None else target.shape or ()
        outputs.append(Output(name, source.parts[name], part.coding, loss, shape, weight))
    return tuple(outputs)


def _rules_for(settings: Settings, source: Source, network: Network) -> Rules | None:
    if not isinstance(given := settings.rule, Mapping):
        return given
    groups = group_weights(source.roles, list(network.params), given)
    places = {name: place for place, names in enumerate(groups.values()) for name in names}
    return Groups(tuple(given[pattern] for pattern in groups), tuple(groups), places)


def _require_negatives(batch_size: int, validation: Dataset | None) -> None:
    need = "The contrastive loss needs two pairs or more in a batch"
    if batch_size == 1:
        raise ValueError(f"{need}.")
    if validation is not None and len(validation) == 1:
        raise ValueError(f"{need}, for validation too. Give more, or raise validation_fraction.")


def _warn_if_rows_mix(model: FittedModel) -> None:
    statistics = "BatchNormalization takes its statistics from each batch"
    if cause := statistics if model.network.statistics else model.mixing:
        warn(f"With accumulate_steps, an update is not that of one large batch here: {cause}.")


def _minimizes(
    settings: Settings, opened: Opened, previous: FittedModel | None, n_rows: int
) -> bool:
    """Tell whether these rows alone define a linear model, or update one that knows more."""
    unpenalized = settings.predictor is None and settings.penalty is None
    if opened.coding.labels is not None and (unpenalized or settings.early_stopping):
        return False  # It may have no minimum, and on the way there it grows overconfident.
    if previous is None:
        return opened.fresh
    unfitted = settings.model is None or (settings.predictor and not is_fitted(settings.predictor))
    return bool(unfitted or settings.reinitialize) and n_rows >= previous.scale.n_rows


def _choose_network(
    settings: Settings, parts: Parts, previous: FittedModel | None
) -> tuple[Source, Network]:
    """Select the weights to train. A new selection starts from all earlier results."""
    source, codings = joined(parts), {name: part.coding for name, part in parts.items()}
    trained = source.select(settings.weights_to_train)
    if previous is None:
        for note in source.selection_notes(settings.weights_to_train):
            warn(note)
    elif all(codings[o.name] is o.coding for o in previous.outputs):  # Or else it was extended.
        before = previous.network
        if trained != list(before.params) or settings.train_mode != before.train_mode:
            source = source.with_params(previous.state.params)
        elif all(source.parts[o.name] is o.source for o in previous.outputs):
            return previous.source, before
    paired = [name for name, part in parts.items() if is_paired(part.loss)]
    return source, network_of(source, codings, paired, trained, settings.train_mode)


def _in_whole_groups(network: Network, data: Split[Dataset], size: int, automatic: bool) -> int:
    """Give the batch size. A model that mixes a fixed number of rows cannot be given fewer."""
    size += -size % network.group if automatic and network.mixing and network.mixing.known else 0
    network.check_rows(len(data.train), "the number of rows to train on")
    network.check_rows(len(data.validation or ()), "the number of rows to validate on")
    network.check_rows(size, "batch_size")
    return size


def batches_of(data: Split[Dataset], size: int, settings: Settings) -> Split[Batches]:
    train = Batches(data.train, size, settings.shuffle, settings.backend.device)
    return Split(train, replace(train, dataset=data.validation) if data.validation else None)


def _check_classes(classes: Any, coding: Coding) -> None:
    if classes is None or coding.labels is None or coding.indicators:
        return
    if not set(np.ravel(classes).tolist()) <= set(known := coding.labels.tolist()):
        raise ValueError(
            f"classes={listed(np.ravel(classes))} is not the same as the model's classes, "
            f"{listed(known)}. To add outputs for new labels, pass head='extend'."
        )


def _datasets(
    settings: Settings, given: FitData, source: Source, parts: Parts, seed: int
) -> Split[Dataset]:
    """Encode the targets, weigh the rows, and read or hold out any validation rows."""
    opened, readers = next(iter(parts.values())), readers_of(parts)
    train = dataset_of(readers, opened.features, {name: part.y for name, part in parts.items()})
    if (sample_weight := read_sample_weight(given.sample_weight, len(train))) is not None:
        refuse_weights(source)
    counted = None if balances_by_count(settings.predictor) else sample_weight
    factors = class_weights(settings.class_weight, opened.coding, train.targets, counted)
    data = Split(weighted(train, sample_weight, factors))
    if given.X_val is not None:
        rows = source.read_features(opened.schema, given.X_val)
        held = dataset_of(readers, rows, read_all(readers, rows, given.y_val, "y_val"))
        data = Split(data.train, weighted(held, None, factors))
    elif settings.early_stopping:
        group = source.group if source.mixing and source.mixing.known else 1
        coding = opened.coding if None in parts else None
        data = hold_out(data.train, coding, settings.validation_fraction, seed, group)
    if data.validation is None:
        return data
    return Split(data.train, data.validation.scaled(data.validation.mean_weight or 1))


def _measure(settings: Settings, opened: Opened, data: Dataset, batch_size: int) -> DataScale:
    def sample() -> tuple[Array, Array]:
        rows = data.spread(1000)
        return data.features.take(rows)["X"], opened.y[rows]

    residual = residual_scale(settings.predictor, sample)
    return DataScale(
        len(data), settings.step_rows(batch_size, len(data)), data.mean_weight, residual
    )
