"""Recognize and check Dask collections, without importing Dask."""

from typing import Any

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


def check_order(collections: dict[str, Any]) -> None:
    """Rows are paired by position, and ``from_pandas`` sorts a frame by its index."""
    (first, frame), *others = collections.items()
    if not getattr(frame, "known_divisions", False):
        return
    for name, value in others:
        if is_pandas(value) and not value.index.is_monotonic_increasing:
            raise ValueError(
                f"{first} is a Dask frame that is sorted by its index, and {name} is not, so their "
                f"rows may not match. Pass {name}.sort_index(), or {name}.to_numpy() if they do."
            )


def check_rows_apart(mixing: Mixing | None) -> None:
    """Refuse a model or a loss that mixes rows, since blocks and workers cut up its batches."""
    if mixing is not None:
        message = f"Dask cuts batches apart, but {mixing}. Call compute() on X and y."
        if mixing.known:
            raise ValueError(message)
        warn(message)
