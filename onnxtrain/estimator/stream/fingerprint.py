"""Name the checkpoint of a fit on a loader."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.batches import take_batch
from onnxtrain.data.split import Split
from onnxtrain.data.stream import Stream
from onnxtrain.data.tables import Dataset, Rows, Table
from onnxtrain.errors import warn
from onnxtrain.estimator.fingerprint import entry_name
from onnxtrain.estimator.fitted_model import FittedModel

_PREFIX = "batches-"


def stream_entry_name(
    folder: Path, model: FittedModel, data: Split[Stream], others: list[Any]
) -> str:
    """Give the fingerprint, for which each loader is read once. The order of rows is no part."""
    rows = [_digest(data.train, model.state.epoch), data.validation and _digest(data.validation, 0)]
    first = next(data.train.sample.parts())
    blank = Dataset(_without_rows(first.dataset.features), _without_rows(first.dataset.targets))
    name = _PREFIX + entry_name(
        folder, model, Split(replace(first, dataset=blank)), [*others, rows]
    )
    if (found := {path.stem for path in folder.glob(f"{_PREFIX}*.npz")}) and name not in found:
        warn(
            f"The fit starts afresh: the entries of fit_batches in {folder} are of another model, "
            "other settings or other rows. To be resumed, a loader must give the same rows in its "
            "first epoch as it did before, so seed whatever it draws."
        )
    return name


def _without_rows(rows: Rows) -> Table:
    return Table.of({name: x[:0] for name, x in rows.take(slice(1)).items()})


def _digest(stream: Stream, epoch: int) -> list[int]:
    """Count the batches, and add up the hashes of their rows."""
    total, n_batches = 0, 0
    for part in stream.parts(epoch):
        n_batches += 1
        columns = [*take_batch(part.dataset, slice(None)).values()]
        columns += (
            [] if (weights := part.dataset.sample_weight) is None else [weights.astype(np.float32)]
        )
        for row in zip(*columns, strict=True):
            total += int.from_bytes(hashlib.sha256(b"".join(map(_bytes, row))).digest())
    return [n_batches, total]


def _bytes(item: Any) -> bytes:
    array = np.asarray(item)
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
