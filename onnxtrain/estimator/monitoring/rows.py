"""Pick and join rows in the form that the user gave them."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse, vstack
from sklearn.utils import _safe_indexing

from onnxtrain.data.conversion import column_names, is_dict
from onnxtrain.data.loaders import Batch, count_rows
from onnxtrain.data.sample_weights import joined_weights
from onnxtrain.data.targets import IGNORED, Coding
from onnxtrain.estimator.outputs.output import Output
from onnxtrain.graph import Array


class Ragged(list[Any]):
    """The rows of batches whose shapes differ. An estimator reads them batch by batch."""

    def __init__(self, batches: Sequence[Any]) -> None:
        super().__init__(row for x in batches for row in (x if issparse(x) else np.asarray(x)))
        self.batches = batches


def batches_in(X: Any) -> Sequence[Any] | None:
    """Undo `joined`, if that could not make one array."""
    if isinstance(X, Ragged):
        return X.batches
    if not (type(X) is dict and X and all(isinstance(x, Ragged) for x in X.values())):
        return None
    columns = (member.batches for member in X.values())
    return [dict(zip(X, parts, strict=True)) for parts in zip(*columns, strict=True)]


def rows_at(data: Any, rows: Array) -> Any:
    if data is None:
        return None
    if issparse(data):
        return data.tocsr()[rows]
    if isinstance(data, Mapping):
        return {name: rows_at(member, rows) for name, member in data.items()}
    native = isinstance(data, list | tuple) or nw.dependencies.is_into_series(data)
    return _safe_indexing(data, rows) if native or column_names(data) else np.asarray(data)[rows]


def as_one_batch(batches: Sequence[Batch], outputs: Sequence[Output]) -> Batch:
    """Join a loader's batches, as the arguments of one `fit`."""
    if len(batches) == 1:
        return batches[0]
    xs, ys, weights = zip(*batches, strict=True)
    codings = {output.name: output.coding for output in outputs}
    if None in codings:
        y = _joined_targets(ys, codings[None])
    elif isinstance(ys[0], Mapping):
        y = {name: _joined_targets([each[name] for each in ys], codings[name]) for name in ys[0]}
    else:
        y = joined(ys)
    return Batch(joined(xs), y, joined_weights(weights, [*map(count_rows, xs)]))


def _joined_targets(ys: Sequence[Any], coding: Coding) -> Any:
    if not coding.by_index or ys[0] is None:
        return joined(ys)
    arrays = [coding.read(y) for y in ys]
    return joined(arrays, labels=arrays[0].ndim == coding.rank)


def joined(parts: Sequence[Any], labels: bool = False) -> Any:
    """Put parts one after another. If their shapes differ, `labels` are padded with -100."""
    if (first := parts[0]) is None or len(parts) == 1:
        return first
    if is_dict(first):
        members = {name: [part[name] for part in parts] for name in first}
        join = joined if all(map(_are_alike, members.values())) else Ragged
        return {name: join(member) for name, member in members.items()}
    if column_names(first):
        return nw.concat([nw.from_native(part, eager_only=True) for part in parts]).to_native()
    if _are_alike(parts):
        return vstack(parts, "csr") if issparse(first) else np.concatenate(parts)
    arrays = [np.asarray(part) for part in parts] if labels else []
    if not arrays or any(array.dtype.kind not in "iuf" for array in arrays):
        return Ragged(parts)
    padded, longest = [], np.max([array.shape[1:] for array in arrays], axis=0)
    for array in arrays:
        widths = [(0, 0), *((0, missing) for missing in longest - array.shape[1:])]
        signed = array.astype(np.result_type(array, np.int8))
        padded.append(np.pad(signed, widths, constant_values=IGNORED))
    return np.concatenate(padded)


def _are_alike(parts: Sequence[Any]) -> bool:
    return len({np.shape(part)[1:] for part in parts}) == 1
