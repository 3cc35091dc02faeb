"""Hold the data so that it is read a few batches at a time, and never copied whole."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from onnxtrain.graph import Array, Arrays, Builder, DType, Shape, Value

Index: TypeAlias = Array | slice

# What is computed from the rows is kept if it takes no more than this many bytes.
CACHE_BUDGET = 2**30


@dataclass(frozen=True)
class RowType:
    """The dtype and the shape of one row. `shape` is None if a model does not declare it."""

    dtype: DType
    shape: Shape | None

    def value(self, g: Builder, name: str, rows: int | str) -> Value:
        return g.input(name, self.dtype, None if self.shape is None else (rows, *self.shape))


class Rows(Protocol):
    """Named arrays with the same number of rows."""

    @property
    def types(self) -> Mapping[str, RowType]: ...

    def __len__(self) -> int: ...

    def take(self, index: Index) -> dict[str, Array]: ...


@dataclass(frozen=True)
class Table:
    """Arrays, memory maps or CSR matrices. Rows take their `types` as they are read."""

    columns: Mapping[str, Any]
    types: Mapping[str, RowType]

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        return cls(arrays, types_of(arrays))

    def __len__(self) -> int:
        return int(next((column.shape[0] for column in self.columns.values()), 0))

    def renamed(self, names: Mapping[str, str]) -> "Rows":
        """Give every column a new name."""
        if all(old == new for old, new in names.items()):
            return self
        types = {new: self.types[old] for old, new in names.items()}
        return Computed(self, lambda rows: {names[k]: x for k, x in rows.items()}, types, len(self))

    def take(self, index: Index) -> dict[str, Array]:
        return {name: _take(self.columns[name], index, spec) for name, spec in self.types.items()}


def _take(column: Any, index: Index, spec: RowType) -> Array:
    if not isinstance(column, np.ndarray):
        rows = column[index].astype(spec.dtype).toarray()
    elif isinstance(index, slice) or not column.flags.c_contiguous:
        rows = column[index]  # `take` would first copy all of an array in another order.
    else:
        rows = column.take(index, axis=0)
    shape: Any = (len(rows), *(spec.shape or ()))
    return np.ascontiguousarray(rows, spec.dtype).reshape(shape)


@dataclass(frozen=True)
class Computed:
    """Rows that a function computes from others, `chunk` at a time, whenever they are read."""

    source: Rows
    function: Callable[[Arrays], Arrays]
    types: Mapping[str, RowType]
    chunk: int

    def __len__(self) -> int:
        return len(self.source)

    def take(self, index: Index) -> dict[str, Array]:
        rows = _numbers(index, len(self))
        parts = slices(len(rows), self.chunk)
        return assemble(len(rows), ((p, self.function(self.source.take(rows[p]))) for p in parts))


def computed_once(rows: Rows) -> Rows:
    """Read all the rows now, if they fit `CACHE_BUDGET`."""
    fits = len(rows) * row_bytes(rows.types) <= CACHE_BUDGET
    return Table.of(rows.take(slice(None))) if fits else rows


class Joined:
    """The rows of several sources, one after another."""

    def __init__(self, sources: Sequence[Rows]) -> None:
        self._sources, self.types = sources, sources[0].types
        self._edges = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def take(self, index: Index) -> dict[str, Array]:
        rows = _numbers(index, len(self))
        owners = np.searchsorted(self._edges, rows, "right") - 1
        local = rows - self._edges[owners]
        places = {owner: np.flatnonzero(owners == owner) for owner in np.unique(owners)}
        parts = ((place, self._sources[i].take(local[place])) for i, place in places.items())
        return assemble(len(rows), parts)


@dataclass(frozen=True)
class _SideBySide:
    sources: Sequence[Rows]
    types: Mapping[str, RowType]

    def __len__(self) -> int:
        return len(self.sources[0])

    def take(self, index: Index) -> dict[str, Array]:
        return {name: x for source in self.sources for name, x in source.take(index).items()}


def side_by_side(sources: Sequence[Rows]) -> Rows:
    """Join the columns of sources that have the same rows."""
    if len(sources) < 2:
        return sources[0] if sources else Table({}, {})
    return _SideBySide(sources, {name: x for each in sources for name, x in each.types.items()})


def _numbers(index: Index, n_rows: int) -> Array:
    return np.arange(*index.indices(n_rows)) if isinstance(index, slice) else index


def assemble(n_rows: int, parts: Iterable[tuple[Index, Arrays]]) -> dict[str, Array]:
    """Fill whole arrays from parts, of which only one is in memory at a time."""
    results: dict[str, Array] = {}
    for place, arrays in parts:
        for name, array in arrays.items():
            if name not in results:
                results[name] = np.empty((n_rows, *array.shape[1:]), array.dtype)
            results[name][place] = array
    return results


@dataclass(frozen=True)
class BatchShape:
    """The number of rows in a batch, or a symbol for any number, and the type of a row."""

    rows: int | str
    inputs: Mapping[str, RowType]
    targets: Mapping[str, RowType] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.rows, *self.inputs.items(), *self.targets.items()))

    def declare(self, g: Builder) -> tuple[dict[str, Value], dict[str, Value]]:
        """Make graph inputs for the batch's inputs and for its targets."""
        inputs = {name: spec.value(g, name, self.rows) for name, spec in self.inputs.items()}
        targets = {name: spec.value(g, name, self.rows) for name, spec in self.targets.items()}
        return inputs, targets


@dataclass(frozen=True)
class Dataset:
    """The inputs, targets and sample weights of some rows."""

    features: Rows
    targets: Rows
    #: Sample weight times class weight, for each row of `features`.
    sample_weight: Array | None = None
    #: The rows that belong to the dataset, if not all.
    subset: Array | None = None
    #: The number of labels in each row of `features`, if means are over labels and not over rows.
    counts: Array | None = None

    def __len__(self) -> int:
        return len(self.features if self.subset is None else self.subset)

    @property
    def mean_weight(self) -> float:
        if self.sample_weight is None or not self.n_counted:
            return 1.0
        counts = None if self.counts is None else self.counts[self.order()]
        return float(np.average(self.sample_weight[self.order()], weights=counts))

    @property
    def n_counted(self) -> int:
        """The number that a sum of losses is divided by: that of the rows, or of their labels."""
        return len(self) if self.counts is None else int(self.counts[self.order()].sum())

    def scaled(self, mean_weight: float) -> Self:
        """Divide any sample weights by `mean_weight`."""
        if self.sample_weight is None:
            return self
        return replace(self, sample_weight=self.sample_weight / mean_weight)

    def shape(self, rows: int | str) -> BatchShape:
        return BatchShape(rows, self.features.types, self.targets.types)

    def only(self, rows: Array) -> Self:
        """Keep only these rows of `features`, without copying them."""
        return replace(self, subset=rows)

    def order(self, rng: np.random.Generator | None = None) -> Array:
        """List the dataset's rows of `features`, shuffled if there is a generator."""
        if self.subset is not None:
            rows = self.subset.copy()
        else:
            rows = np.arange(len(self), dtype=np.int32 if len(self) < 2**31 else np.int64)
        if rng is not None:
            rng.shuffle(rows)
        return rows

    def spread(self, count: int) -> Array:
        """Pick up to `count` of the dataset's rows of `features`, evenly spaced."""
        picks = spread(len(self), count)
        return picks if self.subset is None else self.subset[picks]


def spread(n_rows: int, count: int) -> Array:
    return np.linspace(0, n_rows - 1, min(count, n_rows)).astype(np.int64)


def slices(n_rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def types_of(arrays: Arrays) -> dict[str, RowType]:
    return {name: RowType(array.dtype, array.shape[1:]) for name, array in arrays.items()}


def row_bytes(types: Mapping[str, RowType]) -> int:
    return sum(x.dtype.itemsize * math.prod(map(int, x.shape or ())) for x in types.values())
