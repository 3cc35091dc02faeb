"""Read the formats that store types: Parquet, Feather and .npz."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from onnxtrain.cli.tables.formats import PARQUET
from onnxtrain.cli.tables.table import Array, Column, Place, Table, check_names, whole_spellings
from onnxtrain.data.text import Vocabulary, is_missing


class TypedColumn(Column):
    """`load` waits until the column is used, so that a fault in an unused one does no harm."""

    def __init__(self, place: Place, name: str, load: Callable[[Column], Array]) -> None:
        self.place, self.name = place, name
        self._load = cache(partial(load, self))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.stored().shape[1:]

    @property
    def is_numeric(self) -> bool:
        return self.stored().dtype.kind in "biuf"

    @property
    def holds_text(self) -> bool:
        values = self.stored()
        is_text = (isinstance(value, str) or is_missing(value) for value in values.flat)
        return values.dtype.kind in "OU" and not self.shape and all(is_text)

    def stored(self) -> Array:
        return self._load()

    def text(self, vocabulary: Vocabulary | None = None) -> Array:
        values = self._as_text(vocabulary)
        if vocabulary is None or not self.is_numeric:
            return values
        meanings = whole_spellings(vocabulary.categories)
        return np.array([meanings.get(x, x) for x in values.flat], object).reshape(values.shape)

    def _as_text(self, vocabulary: Vocabulary | None) -> Array:
        values = self.stored()
        if values.dtype.kind in "biuU":
            return values.astype(str).astype(object)
        missing = np.vectorize(is_missing, [bool])(values)
        if values.dtype.kind == "f":  # A null turns whole numbers into floats.
            whole = (values % 1 == 0) & (np.abs(values) < 2**53)
            digits = np.where(whole, values, 0).astype(np.int64).astype(str)
            values = np.where(whole, digits.astype(object), values)
        if vocabulary is None or vocabulary.missing is None:
            self.refuse(missing, "the value is missing. Fill it in, or remove the row")
        else:
            values = np.where(missing, vocabulary.missing, values.astype(object))
        is_text = np.vectorize(lambda value: isinstance(value, str), [bool])
        self.refuse(~is_text(values), "{} is not text")
        return values

    def _numbers(self) -> Array:
        if not self.is_numeric:
            first = self.stored().flat[0]
            raise self.error(0, f"{str(first)!r} is stored as {type(first).__name__}, not a number")
        return self.stored()


class ArrowColumn(TypedColumn):
    """A column of a Parquet or Feather file, whose nulls and types NumPy does not all have."""

    def __init__(self, place: Place, name: str, values: Any, pandas: dict[str, Any] | None) -> None:
        super().__init__(place, name, lambda column: _as_array(column, values.combine_chunks()))
        self.values = values
        #: What pandas noted in the file, in order to give the column its dtype again.
        self.pandas = pandas

    def lists(self) -> tuple[Array, Array] | None:
        """Unlike an array, these may differ in length."""
        if not hasattr(rows := self.values.combine_chunks(), "value_lengths"):
            return None
        if (values := rows.flatten().to_numpy(zero_copy_only=False)).dtype.kind not in "biuf":
            return None
        return values, rows.value_lengths().fill_null(0).to_numpy()


def read_npz(path: str) -> Table:
    """Each array is a column, with the rows on its first axis."""
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not an .npz file of numbers and text: {error}.") from None
    lengths = {name: len(array) if np.ndim(array) else None for name, array in arrays.items()}
    n_rows = next(iter(lengths.values()), 0)
    if n_rows is None or len(set(lengths.values())) > 1:
        shapes = ", ".join(f"{name} is {list(np.shape(array))}" for name, array in arrays.items())
        raise ValueError(f"{path}: the arrays must have the same number of rows, but {shapes}.")

    def load(column: Column) -> Array:
        array: Array = arrays[column.name]
        return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array

    place = partial(_row_of, path)
    return Table(path, {name: TypedColumn(place, name, load) for name in arrays}, n_rows)


def load_arrow(path: str, kind: str) -> Any:
    """Load a Parquet or a Feather file as a table of Arrow's."""
    import pyarrow as pa
    from pyarrow import feather, parquet

    with open(path, "rb") as file:
        try:
            table = (
                parquet.ParquetFile(file).read() if kind == PARQUET else feather.read_table(file)
            )
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a {kind} file, or is damaged: {error}") from None
    check_names(path, table.column_names)
    # Polars stores categories as views of strings, which Arrow can neither decode nor write.
    for position, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if pa.types.is_dictionary(held := column.type) and held.value_type == pa.string_view():
            plain = pa.dictionary(held.index_type, pa.large_string(), held.ordered)
            table = table.set_column(position, name, column.cast(plain))
    return table


def from_arrow(path: str, table: Any, place: Place | None = None) -> Table:
    """A column of lists holds an array for each row."""
    place, pandas = place or partial(_row_of, path), table.schema.pandas_metadata or {}
    notes = {note.get("field_name"): note for note in pandas.get("columns", [])}
    columns = {n: ArrowColumn(place, n, table[n], notes.get(n)) for n in table.column_names}
    saved = pandas.get("index_columns", [])
    return Table(path, columns, table.num_rows, [name for name in columns if name in saved])


def _row_of(path: str, row: int) -> str:
    return f"{path}, row {row + 1}"


def _as_array(column: Column, values: Any) -> Array:
    import pyarrow as pa

    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().fill_null(0).to_numpy().reshape(shape[0], -1)
        if (uneven := (lengths != lengths[0, 0]).any(axis=1)).any():
            problem = f"the list does not have {lengths[0, 0]} values, as the first one has"
            raise column.error(int(uneven.argmax()), problem)
        shape.append(int(lengths[0, 0]))
        values = values.flatten()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_decimal(values.type) or (pa.types.is_boolean(values.type) and values.null_count):
        floats = values.cast(pa.float64())
        values = as_integers(values, floats) if may_be_rounded(floats) else floats
    array: Array = values.to_numpy(zero_copy_only=False)
    return array.reshape(shape)


def may_be_rounded(floats: Any) -> bool:
    """Tell whether there are numbers so large that a float does not hold every integer."""
    return bool((np.abs(floats.to_numpy(zero_copy_only=False)) >= 2**53).any())


def as_integers(values: Any, otherwise: Any) -> Any:
    """Cast Arrow's decimals or digits to integers of 64 bits, if they all are such."""
    import pyarrow as pa

    for integers in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(integers)
    return otherwise
