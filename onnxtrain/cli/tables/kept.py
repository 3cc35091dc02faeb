"""Carry a column of the data over to a result, with no value changed on the way."""

import json
from typing import Any

import numpy as np

from onnxtrain.cli.tables import writing
from onnxtrain.cli.tables.formats import FEATHER, PARQUET, Format
from onnxtrain.cli.tables.table import Array, Column
from onnxtrain.cli.tables.typed import ArrowColumn


def values_of(column: Column, path: str) -> Array | ArrowColumn:
    """Give the column in a form that the file at `path` can hold: as it is, or else as text."""
    if not isinstance(column := column.to_keep(), ArrowColumn):
        return column.stored()
    if Format.of(path).kind in (PARQUET, FEATHER):
        return column
    import pyarrow as pa

    values = column.values.combine_chunks()
    is_npz, is_scalar = writing.holds_arrays(path), _is_scalar(values.type)
    if is_scalar and not is_npz:
        return column
    if _fits_numpy(values):
        return column.stored()
    if is_npz and values.null_count:
        problem = "the value is missing, which .npz cannot hold. Write .parquet or .csv"
        raise column.error(int(np.argmax(values.is_null())), problem)
    items = (values.cast(pa.string()) if is_scalar else values).to_pylist()
    return np.array([_as_text(item) for item in items], object)


def _fits_numpy(values: Any) -> bool:
    """Tell whether the values make a plain array, with nothing lost."""
    import pyarrow as pa

    kind = values.type
    if pa.types.is_floating(kind):
        return True
    if pa.types.is_temporal(kind):
        return not pa.types.is_time(kind) and not getattr(kind, "tz", None)
    if values.null_count or pa.types.is_map(kind):
        return False
    if hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        return len(lengths) == 1 and lengths != [0] and _fits_numpy(values.flatten())
    return bool(pa.types.is_primitive(kind) or kind in (pa.string(), pa.large_string()))


def _is_scalar(kind: Any) -> bool:
    """Tell whether it is a type of numbers, truth values or times, which Arrow writes in full."""
    import pyarrow as pa

    return bool(pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def _as_text(item: Any) -> str | None:
    if isinstance(item, list | dict):
        return json.dumps(item, ensure_ascii=False, default=_as_text)
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            return f"0x{item.hex()}"
    return None if item is None else str(item)
