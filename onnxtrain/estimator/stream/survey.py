"""Look at a loader before training: at its first batches, or if need be at all of an epoch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.sparse import issparse

from onnxtrain.data.conversion import is_dict, is_pandas
from onnxtrain.data.dask import stack_rows
from onnxtrain.data.loaders import Batch, Loader, count_rows
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.sequences.frames import read_sequences
from onnxtrain.data.soft_labels import is_one_hot, is_soft
from onnxtrain.data.targets import labels_in
from onnxtrain.estimator.outputs.output import is_paired
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.estimator.tasks import is_onnx

# The most batches in a sample, for the trial runs of "auto" and else, and the most bytes.
_SAMPLED_IF_AUTO, _SAMPLED, _SAMPLED_BYTES = 52, 16, 2**26


@dataclass
class Tally:
    """The rows and the labels of some batches."""

    #: Whether to fill `totals` by label, and whether to fill `labels`.
    by_label: bool
    labelled: bool
    n_rows: int = 0
    #: The number of rows and the sum of their sample weights, by label if rows have one each.
    totals: dict[Any, Any] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))
    #: The labels of each output, or None if its targets are no labels.
    labels: dict[str | None, Any] = field(default_factory=dict)

    def add(self, batch: Batch) -> None:
        self.n_rows += (n_rows := count_rows(batch.X))
        weights = read_sample_weight(batch.sample_weight, n_rows)
        keys, codes = [None], np.zeros(n_rows, int)
        if self.by_label and not _is_ragged(batch.y) and np.size(batch.y) == n_rows:
            found, codes = np.unique(np.ravel(batch.y), return_inverse=True)
            keys = found.tolist()
        for key, *sums in zip(keys, np.bincount(codes), np.bincount(codes, weights), strict=True):
            self.totals[key] += sums
        for name, y in _by_output(batch.y).items() if self.labelled else ():
            known, found = self.labels.get(name, ()), _labels(y)
            if found is not None and not len(found):
                continue
            unknown = known is None or found is None
            self.labels[name] = (
                None if unknown else np.union1d(known, found) if len(known) else found
            )


@dataclass(frozen=True, kw_only=True)
class Surveyed(FitData):
    """The arguments of `fit_batches`. Those of `fit` hold some rows to open the model on."""

    loader: Loader
    #: Some of its batches by their numbers, and the tally of those that were read.
    sample: Mapping[int, Batch]
    tally: Tally
    #: Whether a whole epoch was read. If not, the sample is its beginning.
    whole: bool
    #: The validation batches, and the first of those.
    held: Loader | None
    first_held: Mapping[int, Batch]


def survey(
    settings: Settings, batches: Any, validation: Any, classes: Any, epoch: int, is_new: bool
) -> Surveyed:
    """Read ahead in the `epoch` that training begins with. `is_new` if no fit is continued."""
    loader = Loader(batches, "batches")
    held = None if validation is None else Loader(validation, "validation")
    _check(settings, loader, held)
    first_held = _first(held.read(0), _SAMPLED) if held else {}
    most = _SAMPLED if settings.rule else _SAMPLED_IF_AUTO
    first = _first(loader.peek(epoch), most)

    ys = _by_output(first[0].y).values()
    own_labels = not is_onnx(settings.model) or settings.head or any(map(_is_text, ys))
    labelled = bool(settings.extends or (is_new and own_labels)) and not is_paired(settings.loss)
    labelled = labelled and classes is None and settings.classifies is not False
    by_label = settings.class_weight is not None
    weighted = any(batch.sample_weight is not None for batch in first.values())
    counted = by_label or (is_new and (weighted or not is_onnx(settings.model)))
    whole = loader.length == len(first)
    # The beginning of sorted rows would mislead "auto".
    reads_all = bool(labelled or counted or not settings.rule) and not (whole or loader.one_shot)
    tally = Tally(by_label, labelled)
    sample = _sample(loader.read(epoch) if reads_all else first.values(), tally, most)
    if (whole := whole or reads_all) and labelled:
        classes = tally.labels.get(None, tally.labels or None)
    if validation is batches:  # Reading the one may rewind the other.
        loader.rewind()

    X, y = _joined([*sample.values()])
    largest = max(first_held.values(), key=lambda batch: count_rows(batch.X), default=Batch(None))
    return Surveyed(
        X,
        y,
        X_val=largest.X,
        y_val=largest.y,
        classes=classes,
        loader=loader,
        sample=sample,
        tally=tally,
        whole=whole,
        held=held,
        first_held=first_held,
    )


def _check(settings: Settings, loader: Loader, held: Loader | None) -> None:
    again = "Pass something that starts afresh each time it is iterated, as a list or a DataLoader"
    if held and held.one_shot:
        raise ValueError(f"validation is an iterator, which can be read only once. {again} does.")
    needs = {
        f"max_iter={settings.max_iter}": settings.max_iter > 1,
        "checkpoint": settings.checkpoint is not None,
        "class_weight='balanced'": settings.class_weight == "balanced",
    }
    if loader.one_shot and (need := next((name for name in needs if needs[name]), None)):
        otherwise = ", or set max_iter=1" * need.startswith("max_iter")
        raise ValueError(
            f"batches is an iterator, which can be read only once, but {need} reads it again. "
            f"{again} does{otherwise}. In your own class, make __iter__ a generator."
        )
    if settings.early_stopping and held is None:
        raise ValueError("early_stopping needs validation batches: fit_batches holds no rows out.")


def _first(batches: Iterable[Batch], most: int) -> dict[int, Batch]:
    first: dict[int, Batch] = {}
    for number, batch in enumerate(batches):
        first[number] = batch
        if len(first) == most or _count_bytes(first.values()) > _SAMPLED_BYTES:
            break
    return first


def _sample(batches: Iterable[Batch], tally: Tally, most: int) -> dict[int, Batch]:
    """Tally the batches, and keep a random few, with the first and the first that has labels."""
    rng, kept = np.random.default_rng(0), dict[int, Batch]()
    lots: dict[int, float] = {}
    for number, batch in enumerate(batches):
        had_labels = bool(tally.labels)
        tally.add(batch)
        stays = not number or (tally.labels and not had_labels)
        kept[number], lots[number] = batch, 0 if stays else rng.random()
        # As in `_first`, one batch may go beyond the bytes.
        while len(kept) > 2 and (
            len(kept) > most or _count_bytes([*kept.values()][:-1]) > _SAMPLED_BYTES
        ):
            del kept[loser := max(lots, key=lots.__getitem__)], lots[loser]
    return kept


def _count_bytes(batches: Iterable[Batch]) -> int:
    return sum(getattr(x, "nbytes", 0) for batch in batches for x in _leaves(batch))


def _leaves(parts: Iterable[Any]) -> list[Any]:
    nested = (_leaves(x.values()) if type(x) is dict else [x] for x in parts)
    return [leaf for leaves in nested for leaf in leaves]


def _joined(batches: Sequence[Batch]) -> tuple[Any, Any]:
    """Join the X and the y of those batches whose rows are like the first one's."""

    def outline(part: Any) -> Any:
        if type(part) is dict:
            return {name: outline(member) for name, member in part.items()}
        if isinstance(part, np.ndarray) or issparse(part):
            return type(part), part.shape[1:] if part.ndim else id(part), part.dtype.kind
        if is_pandas(part):
            return type(part), list(getattr(part, "columns", ()))
        return part if part is None else id(part)

    def join(parts: Sequence[Any]) -> Any:
        if type(parts[0]) is dict:
            return {name: join([part[name] for part in parts]) for name in parts[0]}
        return parts[0] if parts[0] is None else stack_rows(parts)

    outlines = [[outline(batch.X), outline(batch.y)] for batch in batches]
    alike = [batch for batch, own in zip(batches, outlines, strict=True) if own == outlines[0]]
    return join([batch.X for batch in alike]), join([batch.y for batch in alike])


def _by_output(y: Any) -> dict[str | None, Any]:
    return dict(y) if is_dict(y) else {None: y}


def _is_text(y: Any) -> bool:
    try:
        return not isinstance(y, Mapping | None) and np.asarray(y[:1]).dtype.kind in "OUS"
    except (TypeError, LookupError):
        return False  # Reading it will name the cause.


def _is_ragged(y: Any) -> bool:
    return isinstance(y, list) and len({np.shape(row) for row in y}) > 1


def _labels(y: Any) -> Any:
    """List the labels in `y`, of which probabilities have none. Give None for anything else."""
    if isinstance(y, Mapping | None):
        return None
    try:
        if _is_ragged(y):
            return labels_in(read_sequences(y))
        return () if is_soft(y := np.asarray(y)) or is_one_hot(y) else labels_in(y)
    except (ValueError, TypeError):
        return None
