"""Tell which rows of a table of weights each row of the data reads, as a sparse matrix.

A product with a sparse input and an embedding are then one thing: ``selection @ table``.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from onnxtrain.data.tables import Computed, Index, Rows, RowType, Table, row_bytes, slices
from onnxtrain.graph import Array, Arrays, DType

Csr: TypeAlias = Any

# A matrix with no more columns, or with a larger share of entries, is better off dense.
_NARROW, _FULL = 1024, 0.1
# A pass over a selection takes about this many entries at a time.
_PIECE = 2**19
# A matrix with no more entries than this may be copied.
_COPIED = 2**22


def wide_matrices(rows: Rows) -> dict[str, Csr]:
    """Find the inputs that are sparse, and would cost much more if they were made dense."""
    columns = rows.columns if isinstance(rows, Table) else {}
    return {name: x for name, x in columns.items() if is_wide(x)}


def as_matrix(rows: Rows, name: str) -> Csr:
    """Give an input as a CSR matrix. Validation rows may be dense where the others are not."""
    if isinstance(rows, Table) and issparse(column := rows.columns[name]):
        return column
    parts = slices(len(rows), _rows_per_piece(rows))
    return vstack([csr_array(rows.take(part)[name]) for part in parts], format="csr")


def without(rows: Rows, names: Collection[str]) -> Rows:
    """Leave out some inputs."""
    if not names:
        return rows
    types = {name: x for name, x in rows.types.items() if name not in names}
    if isinstance(rows, Table):
        return replace(rows, types=types)
    return Computed(rows, lambda x: {name: x[name] for name in types}, types, _rows_per_piece(rows))


def _rows_per_piece(rows: Rows) -> int:
    return math.ceil(8 * _PIECE / row_bytes(rows.types))


def is_wide(x: Any) -> bool:
    if not issparse(x) or x.ndim != 2:
        return False
    return bool(x.shape[1] > _NARROW and x.nnz <= _FULL * x.shape[0] * x.shape[1])


@dataclass(frozen=True)
class Selection:
    """The rows of one table that the data reads, each with a factor."""

    #: A matrix with a column for each row of the table, or else `Rows` of indices.
    source: Any
    height: int
    dtype: DType
    #: How many sums of the table's rows each row of the data takes: ``()`` for just one.
    shape: tuple[int, ...] = ()
    #: If the table has been cut down to `height` rows, the new place of each row that it had.
    places: Array | None = None

    @property
    def entries_per_row(self) -> float:
        return self.shape[0] if self.shape else float(self.source.nnz / self.source.shape[0])

    def take(self, index: Index) -> Csr:
        """Give a row for each of the sums. Raise IndexError if one lies outside the table."""
        if not self.shape:
            return self._renumbered(self.source[index])
        (ids,) = (x.ravel() for x in self.source.take(index).values())
        height = self.height if self.places is None else len(self.places)
        if not -height <= ids.min() <= ids.max() < height:
            raise IndexError(f"The table has only {height} rows.")
        parts = np.ones(len(ids), self.dtype), ids + height * (ids < 0), np.arange(len(ids) + 1)
        return self._renumbered(csr_array(parts, (len(ids), height)))

    def _renumbered(self, matrix: Csr) -> Csr:
        indices = matrix.indices if self.places is None else self.places.take(matrix.indices)
        parts = np.asarray(matrix.data, self.dtype), indices, matrix.indptr
        return csr_array(parts, (matrix.shape[0], self.height))

    def compacted(self, places: Array, height: int) -> "Selection":
        """Read a table that has been cut down. A small matrix is renumbered once and for all."""
        cut = replace(self, height=height, places=places)
        if self.shape or self.source.nnz > _COPIED:
            return cut
        return Selection(cut._renumbered(self.source), height, self.dtype)

    def pieces(self, order: Array, multiple: int = 1) -> Iterator[tuple[Array, Csr]]:
        """Yield the rows in `order` with their selection, some `multiple` of them at a time."""
        size = multiple * math.ceil(_PIECE / multiple / max(1, self.entries_per_row))
        return ((order[part], self.take(order[part])) for part in slices(len(order), size))


def product(matrix: Csr, table: Array) -> Array:
    """Compute ``matrix @ table``. SciPy would copy all of a table in another order or dtype."""
    if not table.flags.c_contiguous or table.dtype != matrix.dtype:
        used, places = np.unique(matrix.indices, return_inverse=True)
        matrix = csr_array((matrix.data, places, matrix.indptr), (matrix.shape[0], len(used)))
        table = np.ascontiguousarray(table[used], matrix.dtype)
    return np.asarray(matrix @ table)


@dataclass(frozen=True)
class LookedUp:
    """Rows that hold what they read from some tables, under the tables' names."""

    #: Their other inputs.
    others: Rows
    selections: Mapping[str, Selection]
    tables: Arrays

    @property
    def types(self) -> dict[str, RowType]:
        found = {
            name: RowType(each.dtype, (*each.shape, self.tables[name].shape[1]))
            for name, each in self.selections.items()
        }
        return {**self.others.types, **found}

    def __len__(self) -> int:
        return len(self.others)

    def take(self, index: Index) -> dict[str, Array]:
        batch = self.others.take(index)
        for name, selection in self.selections.items():
            sums = product(selection.take(index), self.tables[name])
            batch[name] = sums.reshape(-1, *selection.shape, sums.shape[1])
        return batch
