"""Open a model on a loader's first batches, and make the streams that it trains on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median_high
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.loaders import BATCH_FORM, Batch, Loader, count_rows
from onnxtrain.data.sample_weights import check_mean, class_weights, read_sample_weight, row_weights
from onnxtrain.data.sequences.frames import report_too_long
from onnxtrain.data.sequences.next_tokens import require_labels
from onnxtrain.data.sparse import wide_matrices
from onnxtrain.data.split import Split
from onnxtrain.data.stream import Stream
from onnxtrain.data.tables import Dataset
from onnxtrain.errors import warn
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.objectives import check_domain, depends_on_rows, resolve_penalty
from onnxtrain.estimator.outputs.opening import refuse_weights
from onnxtrain.estimator.outputs.reading import dataset_of, read_all, weighted
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import refuse_unfitted_steps
from onnxtrain.estimator.stream.survey import Surveyed, Tally
from onnxtrain.estimator.tasks import is_onnx
from onnxtrain.graph import Array
from onnxtrain.model.sklearn.objectives import DataScale, balances_by_count
from onnxtrain.training.schedule import FEW_EPOCHS


def prepare_stream(
    settings: Settings, given: Surveyed, previous: FittedModel | None, seed: int | None = None
) -> tuple[FittedModel, Split[Stream]]:
    """Do what `prepare` does, with the labels and the scale of all that the survey has seen."""
    if previous is None:
        refuse_unfitted_steps(settings, "on batches")
    if settings.lazy:
        raise ValueError("lazy=True does not work with fit_batches. Use fit or partial_fit.")
    size = median_high(count_rows(batch.X) for batch in given.sample.values())
    if settings.batch_size not in (None, size):
        warn(f"batch_size={settings.batch_size} has no effect: the loader's batches have {size}.")
    streamed = replace(settings, batch_size=size, streamed=True)
    try:
        model, _ = prepare(streamed, given, previous, seed)
    except ValueError as error:
        if given.y is None and "requires y" in str(error):
            error.args = (f"The batches have no y. {BATCH_FORM} {error}",)
        raise
    drawn = settings.head or (not is_onnx(settings.model) and model.schedule.fresh)
    if drawn and not (previous or given.whole) and given.classes is None and model.coding.by_index:
        raise ValueError("An iterator cannot be searched for its labels beforehand. Pass classes.")

    factors, mean_weight = _weigh(settings, model, given.tally)
    if previous is None:
        check_mean(mean_weight)
        step_rows = settings.step_rows(size, n_rows := given.tally.n_rows)
        scale = DataScale(n_rows, step_rows, mean_weight, model.scale.residual)
        model = replace(model, scale=scale, penalty=resolve_penalty(settings, model.source, scale))
        if not given.whole and depends_on_rows(settings, model.source, scale):
            warn(
                f"An iterator cannot be counted, so the penalty is set as if its first "
                f"{scale.n_rows} rows were all the data, which makes it strong. Set "
                "learning_penalty, or pass something that can be read again."
            )
    if settings.rule and given.loader.length is None and model.schedule.falling(model.state):
        _count(given.loader, model.state.epoch)
    encode, audit = partial(_encode, model, factors), partial(_audit, model)
    train = replace(Stream.of(given.loader, encode, given.sample), typical=given.whole, audit=audit)
    train = train.mapped(lambda data: data.scaled(model.scale.mean_weight))
    _warn_if_unguarded(settings, model, train)
    if given.held is None:
        return model, Split(train)
    held = _with_unit_weights(Stream.of(given.held, encode, given.first_held))
    return model, Split(train, replace(held, audit=audit))


def _count(loader: Loader, epoch: int) -> None:
    """Let a loader learn its length, over which a short cosine falls."""
    if loader.one_shot:
        warn(
            "An iterator cannot be counted, so the cosine schedule stays at its first step size. "
            "Pass something that has a length, or that can be read again."
        )
    else:
        for _ in loader.read(epoch):
            pass


def _warn_if_unguarded(settings: Settings, model: FittedModel, train: Stream) -> None:
    if not (settings.rule or train.typical):
        warn(
            "An iterator cannot be sampled, so learning_rate='auto' goes by its first batches, "
            "which misleads it if the rows are in some order. Set learning_rate, or pass something "
            "that can be read again."
        )
    guarded = settings.early_stopping or train.extent <= len(train.sample.dataset)
    if not (settings.rule or guarded or model.schedule.fresh) and settings.max_iter > FEW_EPOCHS:
        warn(
            f"learning_rate='auto' cannot rehearse on so many batches, so max_iter="
            f"{settings.max_iter} may overfit the model. Pass validation and early_stopping=True, "
            f"or lower max_iter to {FEW_EPOCHS}."
        )


def _weigh(settings: Settings, model: FittedModel, tally: Tally) -> tuple[Array | None, float]:
    """Find the factor of each class, and the mean of the rows' weights."""
    counts, totals = np.transpose(list(tally.totals.values()))
    if settings.class_weight is None:
        return None, float(totals.sum() / tally.n_rows)
    if None in tally.totals:
        raise ValueError("With fit_batches, class_weight needs one hard label for each row.")
    targets = model.coding.encode(np.array(list(tally.totals)), model.source.dtype)
    counted = counts if balances_by_count(settings.predictor) else totals
    factors = class_weights(settings.class_weight, model.coding, targets, counted)
    by_label: Any = row_weights(targets, totals, factors)
    return factors, float(by_label.sum() / tally.n_rows)


def _encode(model: FittedModel, factors: Array | None, batch: Batch) -> Dataset:
    rows, readers = model.read(batch.X), model.readers(model.schema)
    if wide_matrices(rows):
        raise ValueError(
            "X is a wide sparse matrix, which fit_batches would have to make dense. Use fit, or "
            "call partial_fit on each batch."
        )
    model.network.check_rows(len(rows), "the number of rows in a batch")
    data = dataset_of(readers, rows, read_all(readers, rows, batch.y))
    for output in model.outputs:
        check_domain(output.term, data)
    if (sample_weight := read_sample_weight(batch.sample_weight, len(rows))) is not None:
        refuse_weights(model.source)
    return weighted(data, sample_weight, factors)


def _audit(model: FittedModel, parts: Iterator[Batches]) -> Iterator[Batches]:
    """At the end of an epoch, tell of the rows that CTC had to leave out, or that none counts."""
    counts, n_rows, n_counted = [0] * len(model.outputs), 0, 0
    for part in parts:
        for place, output in enumerate(model.outputs):
            counts[place] += output.count_too_long(part.dataset)
        n_rows, n_counted = n_rows + part.size, n_counted + part.dataset.n_counted
        yield part
    require_labels(n_counted, "the batches")
    for count in counts:
        report_too_long(count, n_rows)


def _with_unit_weights(held: Stream) -> Stream:
    """Scale any weights of the validation rows to a mean of 1, which takes a pass over them."""
    if all(part.dataset.sample_weight is None for part in held.sample.parts()):
        return held
    parts = (part.dataset for part in held.parts())
    means, sizes = zip(*((data.mean_weight, data.n_counted) for data in parts), strict=True)
    mean = float(np.average(means, weights=sizes))
    return held.mapped(lambda data: data.scaled(mean or 1))
