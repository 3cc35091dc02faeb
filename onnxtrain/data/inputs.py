"""Check X, and match it to a model's inputs."""

import copy
import functools
import math
import mmap
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_array, validate_data

from onnxtrain.data.conversion import column_names as column_names
from onnxtrain.data.conversion import exact_integers, is_dict, naming_ragged, refuse_masked
from onnxtrain.data.conversion import is_pandas as is_pandas
from onnxtrain.data.tables import CACHE_BUDGET, Index, Rows, RowType, Table, row_bytes, slices
from onnxtrain.data.text import Vocabularies, is_missing, spelled
from onnxtrain.errors import listed, shortened
from onnxtrain.graph import Array, DType

#: A pipeline's steps, each with its name.
Steps: TypeAlias = list[tuple[str, Any]]

# `check_values` tests for NaN without a temporary array, and can say where it is.
_NUMERIC: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False}
# Checks go through an array about this many elements at a time.
_PIECE = 2**18


class RowShapeError(ValueError):
    """The rows of X have another shape than the model takes."""


@dataclass
class InputSchema:
    """The columns of X in a first fit, against which any later X is checked."""

    #: The name of the estimator's class, for messages.
    owner: str
    #: ``n_features_in_`` and ``feature_names_in_``, as far as X has them.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The categories that the model knows in each of its text inputs.
    vocabularies: Vocabularies = field(default_factory=dict)

    def read_matrix(self, X: Any, reset: bool, **options: Any) -> Any:
        """Convert `X` to an array or a CSR matrix, and record (`reset`) or check its columns."""
        known = self.attributes
        # scikit-learn's validation takes longer than a whole prediction for one row.
        plain = type(X) is np.ndarray and X.ndim > 1 and X.dtype.kind == "f" and X.size > 0
        plain = plain and (X.ndim == 2 or "allow_nd" not in options)
        if plain and "feature_names_in_" not in known:
            if reset:
                known["n_features_in_"] = X.shape[1]
            if X.shape[1] == known.get("n_features_in_"):
                return X
        with naming_ragged(X):
            return self._validate(X, reset=reset, **(_NUMERIC | options))

    def note_columns(self, X: Any, reset: bool) -> None:
        """Record or check the names and the number of columns, and convert nothing."""
        if np.ndim(X[:1] if isinstance(X, list) else X) > 1:
            self._validate(X, reset=reset, skip_check_array=True)

    def _validate(self, X: Any, **options: Any) -> Any:
        stand_in = _estimator_class(self.owner)()
        stand_in.__dict__ = self.attributes
        try:
            return validate_data(stand_in, X, **options)
        except ValueError as error:  # scikit-learn prints the whole array.
            error.args = (re.sub(r"(?s)\[.{200,}\]", "[...]", str(error)),)
            raise


@functools.cache
def _estimator_class(name: str) -> type:
    """Make a stand-in class, since scikit-learn's validation names the class in its messages."""
    return type(name, (BaseEstimator,), {})


@dataclass(frozen=True)
class Columns:
    """The shape, the names and the kinds of the columns that an exported model takes."""

    #: The shape of a row: () for a list of texts.
    shape: tuple[int, ...]
    #: The names of a frame's columns.
    names: list[str] | None
    #: For each column of a frame, or once for an array: "float", "int" or "string".
    kinds: list[str]

    @classmethod
    def of(cls, X: Any) -> Self:
        names = column_names(X)
        if names and all(isinstance(name, str) for name in names):
            return cls((len(names),), names, [_kind(X[name]) for name in names])
        if issparse(X):
            return cls(X.shape[1:], None, ["float"])
        head = np.asarray(X[:1000])
        return cls(head.shape[1:], None, [_kind(head)])


def _kind(column: Any) -> str:
    array = np.asarray(column[:1000])
    if array.dtype == object and all(map(is_missing, array.flat)):
        array = np.asarray(column)
    if array.dtype.kind in "OUS":
        # A column of numbers that are all missing would be one of floats.
        present = [item for item in array.flat if not is_missing(item)]
        if not present or any(isinstance(item, str | bytes) for item in present):
            return "string"
    return "int" if array.dtype.kind in "iub" else "float"


def read_inputs(
    schema: InputSchema, X: Any, inputs: Mapping[str, RowType], allows_nan: bool, reset: bool
) -> Table:
    """Match `X` to a model's inputs, and check its values. Arrays are not copied."""
    with naming_ragged(X):
        return _read_inputs(schema, X, inputs, allows_nan, reset)


def _read_inputs(
    schema: InputSchema, X: Any, inputs: Mapping[str, RowType], allows_nan: bool, reset: bool
) -> Table:
    fields = field_names(X)
    if len(inputs) == 1 and not (fields and (_is_record(X) or _has_column_for(inputs, fields))):
        ((name, spec),) = inputs.items()
        refuse_masked("X", X)
        matrix = exact_integers("X", X, _read_only_input(schema, X, spec, reset), spec.dtype)
        return as_table({name: matrix}, inputs, allows_nan, schema.vocabularies)
    if fields is None:
        raise ValueError(
            f"The model has several inputs, {listed(inputs)}. Pass X as a dict, a frame or a "
            "structured array with those names. Any that have no rows go in constant_inputs."
        )
    columns = {name: _column(X, match_column(name, fields), spec) for name, spec in inputs.items()}
    if len(lengths := {column.shape[0] for column in columns.values()}) > 1 or 0 in lengths:
        found = shortened({name: column.shape[0] for name, column in columns.items()})
        raise ValueError(
            f"The inputs must have the same, positive number of rows, not {found}. Any that have "
            "no rows go in constant_inputs."
        )
    if reset:
        names = np.array(fields, object)
        schema.attributes.update(n_features_in_=len(names), feature_names_in_=names)
    return as_table(columns, inputs, allows_nan, schema.vocabularies)


def _has_column_for(inputs: Mapping[str, RowType], fields: list[str]) -> bool:
    """Tell whether a model's only input is one column of a frame, and not the whole of it."""
    ((name, spec),) = inputs.items()
    return fields == [name] or (spec.shape == (1,) and bool(_like(name, fields)))


def _read_only_input(schema: InputSchema, X: Any, spec: RowType, reset: bool) -> Any:
    is_text = spec.dtype.kind == "O"
    options: dict[str, Any] = {"dtype": None} if is_text else {}
    if (is_text or spec.shape == ()) and np.ndim(X) == 1:
        X = np.asarray(X)[:, None]
    if not reset and spec.shape and isinstance(spec.shape[0], str) and not column_names(X):
        return check_array(X, **(_NUMERIC | options))  # Such as sequences of another length.
    return schema.read_matrix(X, reset, **options)


def _is_record(X: Any) -> bool:
    return isinstance(X, Mapping) or (isinstance(X, np.ndarray) and X.dtype.names is not None)


def field_names(X: Any) -> list[str] | None:
    if isinstance(X, np.ndarray):
        return list(X.dtype.names) if X.dtype.names else None
    if is_dict(X):
        return list(X)
    return column_names(X)


def _like(name: str, fields: list[str]) -> list[str]:
    """Converters turn a column's name into an identifier."""
    spellings = (name, name.removeprefix("_"))
    similar = [each for each in fields if re.sub(r"\W", "_", str(each)) in spellings]
    return [name] if name in fields else similar


def match_column(name: str, fields: list[str]) -> str:
    """Find an input's column."""
    similar = _like(name, fields)
    if len(similar) != 1:
        raise ValueError(
            f"X has nothing for the model's input {name!r}. It has {listed(fields)}. An input "
            "without rows goes in constant_inputs."
        )
    return similar[0]


def _column(X: Any, name: str, spec: RowType) -> Any:
    column, label = X[name], f"X[{name!r}]"
    refuse_masked(label, column)
    if issparse(column):
        return column.tocsr()
    array = np.asarray(column)
    nested = array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray | list)
    if nested:
        refuse_masked(label, column := list(array))
    try:
        array = np.stack(column) if nested else array
        if spec.dtype.kind != "O" and array.dtype.kind not in "biuf":
            array = check_array(array, ensure_2d=False, **_NUMERIC)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{label} does not fit an input of {spec.dtype}: {error}") from None
    return np.atleast_1d(exact_integers(label, column, array, spec.dtype))


def as_table(
    columns: Mapping[str, Any],
    inputs: Mapping[str, RowType],
    allows_nan: bool,
    vocabularies: Vocabularies | None = None,
) -> Table:
    columns, types = dict(columns), {}
    for name, spec in inputs.items():
        label = "X" if len(inputs) == 1 else f"X[{name!r}]"
        types[name] = RowType(spec.dtype, row_shape(label, columns[name].shape[1:], spec))
        if vocabularies and name in vocabularies:
            columns[name] = spelled(label, columns[name], vocabularies[name])
        check_values(label, columns[name], spec.dtype, allows_nan)
    return Table(columns, types)


def row_shape(label: str, given: tuple[int, ...], spec: RowType) -> tuple[int, ...]:
    """Find the shape to give each row. Flat rows and missing axes of size 1 are made to fit."""
    wanted = spec.shape
    if wanted is None or given == wanted:
        return given
    if len(given) == len(wanted) and all(
        isinstance(w, str) or g == w for g, w in zip(given, wanted, strict=True)
    ):
        return given
    fixed = tuple(size for size in wanted if isinstance(size, int))
    squeezed = [[size for size in shape if size != 1] for shape in (given, fixed)]
    same_size = fixed == wanted and math.prod(given) == math.prod(fixed)
    if same_size and (len(given) < 2 or squeezed[0] == squeezed[1]):
        return fixed
    if len(given) == 1 == len(wanted):
        raise RowShapeError(f"{label} has {given[0]} features, but the model expects {wanted[0]}.")
    shown = [size if isinstance(size, int) else "any" for size in wanted]
    raise RowShapeError(
        f"Each row of {label} has shape {list(given)}, but the model expects {shown}."
    )


def pieces(array: Array) -> Iterator[tuple[slice, Array]]:
    """Yield a few rows at a time with their place, so that temporary arrays stay small."""
    size = math.ceil(len(array) / (1 + array.size // _PIECE))
    return ((part, array[part]) for part in slices(len(array), size or 1))


def check_values(label: str, column: Any, dtype: DType, allows_nan: bool = False) -> None:
    """Refuse values that are not finite, or that would change when cast to `dtype`."""
    values: Array = column if isinstance(column, np.ndarray) else column.data
    if dtype.kind == "O":
        if wrong := [item for item in values.flat if not isinstance(item, str)][:1]:
            advice = " It has no category for a missing value." * is_missing(wrong[0])
            raise ValueError(
                f"The model expects strings in {label}, but it holds {wrong[0]!r}.{advice}"
            )
        return
    if values is not column and values.size:  # SciPy does not check, and would read out of bounds.
        indices, width = column.indices[: column.indptr[-1]], column.shape[-1]
        if indices.min(initial=0) < 0 or indices.max(initial=0) >= width:
            raise ValueError(f"The sparse {label} has an entry outside its {width} columns.")
    always_fits = values.dtype.kind == "b" or (values.dtype.kind in "iu" and dtype.kind == "f")
    if always_fits or not values.size:
        return
    for part, piece in pieces(values):
        for problem, where in _problems(piece, dtype, allows_nan).items():
            if where.any():
                first = np.argwhere(where)[0]
                first[0] += part.start
                place = f", first at {first.tolist()}" if values is column else ""
                raise ValueError(f"Input {label} contains {problem}{place}.")


def _problems(values: Array, dtype: DType, allows_nan: bool) -> dict[str, Array]:
    """Find what is wrong with `values`, and where."""
    low, high = (0, 1) if dtype.kind == "b" else _limits(dtype)
    in_range = low <= values.min().item() and values.max().item() <= high
    if in_range and (dtype.kind == "f" or values.dtype.kind != "f" or not (values % 1).any()):
        return {}
    with np.errstate(invalid="ignore"):
        # As a float, the largest int64 is rounded up to the first number that does not fit.
        above = values > high if dtype.kind == "f" else values >= high + 1
        misfit = (values < low) | above | ((values % 1 != 0) & (dtype.kind != "f"))
        nan = np.isnan(values) & (not allows_nan or dtype.kind != "f")
        label = f"a value that does not fit {dtype}"
        return {"NaN": nan, "infinity": np.isinf(values), label: misfit}


@functools.cache
def _limits(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def is_on_disk(X: Any) -> bool:
    """Tell whether `X` is a memory-mapped array, or any view of one."""
    while isinstance(X, np.ndarray):
        X = X.base
    return isinstance(X, mmap.mmap)


def steps_to_fit(steps: Steps) -> list[str]:
    """Name those of an unfitted pipeline's steps that have to see the data first."""
    return [name for name, step in steps if not isinstance(step, FrozenEstimator | str | None)]


def transformed(steps: Steps, X: Any) -> Any:
    for _, step in steps:
        X = X if step is None or isinstance(step, str) else step.transform(X)
    return check_array(X, **_NUMERIC)


def first_row_after(steps: Steps, X: Any) -> Any:
    return transformed(steps, copy.deepcopy(X[:1]))  # A step may work in place.


@dataclass(frozen=True)
class Transformed:
    """The rows of an array or a CSR matrix, put through a pipeline's steps as they are read."""

    X: Any
    steps: Steps
    types: Mapping[str, RowType]

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def take(self, index: Index) -> dict[str, Array]:
        # A step that works in place must not be handed a view of the file.
        rows = transformed(self.steps, self.X[index].copy())
        return as_table({"X": rows}, self.types, allows_nan=False).take(slice(None))


def _picks_by_name(steps: Steps) -> bool:
    """Tell whether the first step finds the columns that it needs, and asks for no others."""
    first = steps[0][1]
    while isinstance(first, FrozenEstimator | Pipeline):
        first = first.steps[0][1] if isinstance(first, Pipeline) else first.estimator
    return isinstance(first, ColumnTransformer) and hasattr(first, "feature_names_in_")


def read_through(schema: InputSchema, X: Any, steps: Steps, inputs: Mapping[str, RowType]) -> Rows:
    """Put `X` through a pipeline's fitted steps: now, or batch by batch if it is too large."""
    refuse_masked("X", X)
    if not (column_names(X) and _picks_by_name(steps)):
        schema.note_columns(X, reset=False)
    if is_on_disk(X):
        return Transformed(np.asarray(X), steps, inputs)
    if issparse(X) and X.shape[0] * row_bytes(inputs) > CACHE_BUDGET:
        X = X.tocsr()
        if isinstance(first_row_after(steps, X), np.ndarray):
            return Transformed(X, steps, inputs)
    return as_table({"X": transformed(steps, X)}, inputs, allows_nan=False)


def check_names(fitted: Any, names: list[str] | None) -> None:
    """Refuse columns that are not, in order, those that a scikit-learn model was fitted on."""
    known = getattr(fitted, "feature_names_in_", None)
    if known is not None and names is not None and list(known) != names:
        raise ValueError(
            f"The model was fitted on the columns {listed(known)}, but X has {listed(names)}."
        )
