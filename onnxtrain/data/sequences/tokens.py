"""Read X for a language model: token ids, or the dict that a tokenizer or a collator gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxtrain.data.conversion import column_names, is_dict, is_pandas, refuse_masked
from onnxtrain.data.inputs import InputSchema, check_values, pieces, read_inputs
from onnxtrain.data.tables import RowType, Table
from onnxtrain.errors import listed
from onnxtrain.graph import Array

#: Hugging Face's names, which exporters keep.
IDS, MASK, POSITIONS, LABELS = "input_ids", "attention_mask", "position_ids", "labels"


@dataclass(frozen=True)
class Tokens(Table):
    """A language model's inputs, with what X says about the labels."""

    ids: Array
    #: Whether each position holds a token, or None if all do.
    mask: Array | None
    #: The entry "labels" of X, as it was given.
    labels: Any


def ids_input(inputs: Mapping[str, Any]) -> str | None:
    """Name the input that takes the token ids, among some that have a dtype and a shape."""
    integers = [name for name, x in inputs.items() if x.dtype.kind in "iu" and x.shape != ()]
    found = [IDS] if IDS in integers else [n for n in integers if n not in (MASK, POSITIONS)]
    return found[0] if len(found) == 1 else None


def read_tokens(X: Any, inputs: Mapping[str, RowType]) -> Tokens:
    """Match `X` to a language model's inputs, and fill in the mask and the positions."""
    name = ids_input(inputs)
    assert name is not None
    fields = list(X) if is_dict(X) else column_names(X) or []
    if is_dict(X) and not {name, IDS} & {*fields}:
        raise ValueError(f"X has no token ids under {name!r}. It has {listed(fields)}.")
    given = {key: X[key] for key in fields} if {name, IDS} & {*fields} else {name: X}
    ids, mask = read_padded(given.get(name, given.get(IDS)), "X", 0)
    if MASK in given:
        stated = _like(ids, given[MASK], MASK)
        if stated.min() < 0 or stated.max() > 1:
            raise ValueError(f"X[{MASK!r}] must hold 1 for a token and 0 for padding.")
        mask = stated.astype(bool) if mask is None else mask & stated.astype(bool)
    if POSITIONS in given and POSITIONS in inputs:
        positions = _like(ids, given[POSITIONS], POSITIONS)
    elif POSITIONS in given:
        positions = None
        _check_counted(_like(ids, given[POSITIONS], POSITIONS), mask)
    else:
        positions = _positions(ids, mask) if POSITIONS in inputs else None
    whole = np.broadcast_to(True, ids.shape) if mask is None else mask
    given |= {name: ids, MASK: whole, POSITIONS: positions}
    # No columns are recorded: rows of any length may follow, with a mask or without.
    table = read_inputs(InputSchema(""), given, inputs, allows_nan=False, reset=True)
    return Tokens(table.columns, table.types, ids, mask, given.get(LABELS))


def read_padded(given: Any, label: str, filler: int) -> tuple[Array, Array | None]:
    """Make a matrix of integers. If the rows had to be padded, also tell where they were not."""
    refuse_masked(label, given)
    nested = isinstance(given, np.ndarray) or is_pandas(given)
    mask = None
    if isinstance(given, list | tuple) or (nested and given.ndim == 1 and given.dtype == object):
        rows = [np.asarray(row) for row in given]
        if all(row.ndim == 1 for row in rows) and len(set(lengths := [*map(len, rows)])) > 1:
            mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
            values = np.concatenate([row for row in rows if row.size])
            matrix = np.full(mask.shape, filler, np.promote_types(values.dtype, np.int8))
            matrix[mask] = values
        else:
            matrix = np.array(rows)
    else:
        matrix = np.asarray(given)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.size:
        raise ValueError(
            f"For next_token, {label} must have a row of integers for each text, as a tokenizer "
            f"gives them, but it holds {matrix.dtype} of shape {list(matrix.shape)}."
        )
    if matrix.dtype.kind == "f":
        check_values(label, matrix, np.dtype(np.int64))
        matrix = matrix.astype(np.int64)
    return matrix, mask


def check_vocabulary(label: str, ids: Array, size: int, ignored: int | None = None) -> None:
    for part, piece in pieces(ids):
        for row, column in np.argwhere(((piece < 0) | (piece >= size)) & (piece != ignored))[:1]:
            left_out = f", and {ignored} leaves one out" if ignored else ""
            raise ValueError(
                f"Row {part.start + row} of {label} has the token {piece[row, column]}, but the "
                f"model's are 0 to {size - 1}{left_out}. Use the tokenizer that goes with it."
            )


def _like(ids: Array, given: Any, key: str) -> Array:
    if (matrix := read_padded(given, f"X[{key!r}]", 0)[0]).shape != ids.shape:
        raise ValueError(
            f"X[{key!r}] has shape {list(matrix.shape)}, but the ids have {list(ids.shape)}."
        )
    return matrix


def _positions(ids: Array, mask: Array | None) -> Array:
    """Count each row's tokens from 0, past any padding."""
    if mask is None:
        return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    return np.asarray(np.maximum(mask.cumsum(1, np.int32) - 1, 0))


def _check_counted(positions: Array, mask: Array | None) -> None:
    """Refuse positions that would go unused, such as those of texts packed into one row."""
    differs = positions != _positions(positions, mask)
    if (differs if mask is None else differs & mask).any():
        raise ValueError(
            f"X[{POSITIONS!r}] does not count the tokens from 0, but the model has no such input "
            "and does that itself. Leave it out, and give each text a row of its own."
        )
