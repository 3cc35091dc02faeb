"""Keep, or refuse, what would be lost unnoticed when the user's data becomes a plain array."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse

from onnxtrain.graph import Array, DType

# With this many rows read twice, a change to one row in ten is missed once in a million fits.
_PROBES = 64


def is_dict(data: Any) -> bool:
    """Tell whether `data` has members by name. SciPy's DOK matrix is a mapping too."""
    return isinstance(data, Mapping) and not issparse(data)


def is_pandas(X: Any) -> bool:
    """Tell whether `X` is a frame or a series with pandas' interface."""
    return nw.dependencies.is_pandas_like_dataframe(X) or nw.dependencies.is_pandas_like_series(X)


def column_names(X: Any) -> list[Any] | None:
    """List the columns of a frame of any library. Return None if `X` is no frame."""
    if nw.dependencies.is_pandas_like_dataframe(X):
        return list(X.columns)  # Narwhals refuses a repeated name, even of an unused column.
    if isinstance(X, np.ndarray | list) or issparse(X):
        return None  # Narwhals would first search all installed packages for plugins.
    frame = nw.from_native(X, pass_through=True)
    return frame.columns if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None


def refuse_masked(label: str, data: Any) -> None:
    """Refuse masked values, since a plain array would have whatever lies under the mask."""
    if _has_masked(data):
        raise ValueError(
            f"{label} has masked values. Fill them in with .filled(value), or remove their rows."
        )


def _has_masked(data: Any) -> bool:
    if isinstance(data, list | tuple):
        kinds = set(map(type, data))
        holds_arrays = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
        return holds_arrays and any(map(_has_masked, data))
    if not isinstance(data, np.ma.MaskedArray):
        return False
    fields = data.dtype.names
    return any(_has_masked(data[f]) for f in fields) if fields else bool(np.ma.is_masked(data))


@contextmanager
def naming_ragged(X: Any) -> Iterator[None]:
    """Replace NumPy's error for rows of different shapes by one that says what to do."""
    try:
        yield
    except ValueError:
        names = list(X) if is_dict(X) else column_names(X)
        for name, rows in ((n, X[n]) for n in names) if names else [(None, X)]:
            if len(shapes := _shapes_of(rows)) > 1:
                raise ValueError(
                    f"The rows of {'X' if name is None else f'X[{name!r}]'} have different shapes, "
                    f"such as {list(shapes[0])} and {list(shapes[1])}. Pad them to one, or group "
                    "them into batches of one shape each, on which fit_batches trains."
                ) from None
        raise


def _shapes_of(rows: Any) -> list[tuple[int, ...]]:
    if not isinstance(rows, list | tuple) and getattr(rows, "dtype", None) != np.dtype(object):
        return []
    arrays = (row for row in rows if isinstance(row, list | tuple) or hasattr(row, "shape"))
    return list(dict.fromkeys(tuple(getattr(row, "shape", None) or [len(row)]) for row in arrays))


def refuse_changing_rows(label: str, data: Any) -> None:
    """Refuse a container that gives other values at each reading, since a fit reads it once."""
    if is_dict(data):
        for name, member in data.items():
            refuse_changing_rows(f"{label}[{name!r}]", member)
    elif _rows_change(data):
        raise ValueError(
            f"{label} gives other values each time a row is read, but fit would read it once for "
            "all epochs. To augment, give fit_batches a loader that reads them in each epoch."
        )


def _rows_change(data: Any) -> bool:
    plain = (None, np.ndarray.__getitem__, np.memmap.__getitem__, list.__getitem__)
    if getattr(type(data), "__getitem__", None) in plain or is_pandas(data) or column_names(data):
        return False
    try:
        for row in np.linspace(0, len(data) - 1, _PROBES).astype(int).tolist():
            first = np.asarray(data[row])
            # The bytes of objects are addresses, which say nothing about their values.
            if not first.dtype.hasobject and first.tobytes() != np.asarray(data[row]).tobytes():
                return True
    except (LookupError, TypeError, ValueError, RuntimeError):
        pass  # It has no rows by number. Converting it will tell whether it is of any use.
    return False


def exact_integers(label: str, given: Any, converted: Any, dtype: DType) -> Any:
    """Read `given` again for an input of integers, if it was rounded when `converted` to floats.

    Nullable integers, Python's, and a frame's columns of several types all become float64.
    """
    suspect = isinstance(converted, np.ndarray) and converted.dtype.kind == "f" and converted.size
    if dtype.kind not in "iu" or not suspect or getattr(given, "dtype", None) is converted.dtype:
        return converted
    large = 2.0**53 <= max(float(converted.max()), -float(converted.min())) < np.inf
    if not large or (converted % 1).any():
        return converted
    names = column_names(given)
    items = np.column_stack([_objects(given[n]) for n in names]) if names else _objects(given)
    try:
        return items.astype(dtype).reshape(converted.shape)
    except OverflowError:
        raise ValueError(f"Input {label} contains a value that does not fit {dtype}.") from None


def _objects(values: Any) -> Array:
    """Python's numbers are exact, and unlike NumPy's they refuse a cast that would wrap around."""
    return np.array(values.tolist() if hasattr(values, "tolist") else values, object)


def plain_integers(y: Any) -> Any:
    """Make pandas' nullable integers an array, which scikit-learn would turn into floats."""
    if isinstance(y, np.ndarray) or not is_pandas(y):
        return y
    dtypes = list(y.dtypes) if y.ndim == 2 else [y.dtype]
    if not dtypes or any(d.kind not in "iu" for d in dtypes) or np.any(y.isna()):
        return y
    return y.to_numpy(np.result_type(*(getattr(d, "numpy_dtype", d) for d in dtypes)))
