"""Recognize Dask collections, and keep their rows in step. Dask is imported only on use."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse, vstack

from onnxtrain.data.inputs import is_pandas
from onnxtrain.errors import warn
from onnxtrain.graph.rows import Mixing


def is_dask(value: object) -> bool:
    """Tell whether `value` is a Dask array, frame or series."""
    return hasattr(type(value), "to_delayed")


def has_dask(*values: object) -> bool:
    """Tell whether any of `values` is a Dask collection, or a dict with one."""
    return any(has_dask(*v.values()) if type(v) is dict else is_dask(v) for v in values)


def by_rows(collection: Any) -> Any:
    """Rechunk a Dask array along its first axis only. A frame stays as it is."""
    if not hasattr(collection, "rechunk"):
        return collection
    return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))


def stack_rows(parts: Sequence[Any]) -> Any:
    """Join several arrays, sparse matrices or frames into one."""
    if len(parts) == 1:
        return parts[0]
    if is_pandas(parts[0]):
        return nw.get_native_namespace(parts[0]).concat(parts)
    return vstack(parts, format="csr") if issparse(parts[0]) else np.concatenate(parts)


def in_step(*values: Any) -> list[Any]:
    """Put the Dask frames among `values` on one graph, as ``dask.compute`` would.

    Each would otherwise get a shuffle of its own, and those may order the rows differently.
    """
    if len(frames := {i: x for i, x in enumerate(values) if is_frame(x)}) < 2:
        return list(values)
    from dask.base import collections_to_expr
    from dask.dataframe import from_graph

    together: Any = collections_to_expr(list(frames.values())).optimize()
    graph = together.__dask_graph__()
    for i, part in zip(frames, together.operands, strict=True):
        frames[i] = from_graph(graph, part._meta, part.divisions, part.__dask_keys__(), "rows")
    return [frames.get(i, value) for i, value in enumerate(values)]


def is_frame(value: object) -> bool:
    return is_dask(value) and hasattr(type(value), "divisions")


def check_order(collections: dict[str, Any]) -> None:
    """Rows are paired by position, and ``from_pandas`` sorts a frame by its index."""
    _check_shuffles({name: value for name, value in collections.items() if is_dask(value)})
    (first, frame), *others = collections.items()
    if not getattr(frame, "known_divisions", False):
        return
    for name, value in others:
        if is_pandas(value) and not value.index.is_monotonic_increasing:
            raise ValueError(
                f"{first} is a Dask frame that is sorted by its index, and {name} is not, so their "
                f"rows may not match. Pass {name}.sort_index(), or {name}.to_numpy() if they do."
            )


def _check_shuffles(collections: dict[str, Any]) -> None:
    """An array that was made from a frame has its own copy of the frame's shuffles."""
    if len(collections) < 2 or all(map(is_frame, collections.values())):
        return
    # Each shuffle on disk has one task that opens its files.
    shuffles = {
        name: frozenset(key for key in value.__dask_graph__() if "zpartd-" in str(key))
        for name, value in collections.items()
    }
    if len(set(filter(None, shuffles.values()))) > 1:
        warn(
            f"{' and '.join(filter(shuffles.get, shuffles))} come from separate shuffles on disk, "
            "so their rows may not match. Pass them all as Dask frames, or persist() the frame "
            "before making arrays of it."
        )


def check_rows_apart(mixing: Mixing | None) -> None:
    """Refuse a model or a loss that mixes rows, since blocks and workers cut up its batches."""
    if mixing is not None:
        message = f"Dask cuts batches apart, but {mixing}. Call compute() on X and y."
        if mixing.known:
            raise ValueError(message)
        warn(message)
