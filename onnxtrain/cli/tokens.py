"""Match a table's columns to a language model, which reads a list of token ids in each row."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxtrain.cli.messages import listed, say
from onnxtrain.cli.saved import SavedModel
from onnxtrain.cli.tables import Column, Table
from onnxtrain.data.sequences.tokens import IDS, LABELS, MASK, POSITIONS, ids_input
from onnxtrain.data.targets import IGNORED
from onnxtrain.graph import Array


@dataclass(frozen=True)
class TokenColumns:
    """The names of the columns that a language model reads."""

    ids: str
    #: The mask, the positions and any further inputs, each under the name of the input.
    others: dict[str, str]
    #: Without them, each token is its own label.
    labels: str | None

    @classmethod
    def choose(
        cls, table: Table, model: SavedModel, arguments: Namespace, also_used: Sequence[Column]
    ) -> Self:
        """Take the columns by their names, and tell of any that go unused."""
        ignored, inputs = table.select(arguments.ignore, "--ignore"), model.prepared.inputs
        own, optional = ids_input(inputs) or IDS, (MASK, POSITIONS)
        others = {n: c for n in optional if (c := table.find(n)) and c not in ignored}
        for name in (name for name in inputs if name not in (own, *optional)):
            others[name] = table.column(name, "the model's input of that name")
        named = table.select(arguments.features, "--features")
        if named := [column for column in named if column not in others.values()]:
            ids = _only(named, "--features", "token ids")
        else:
            likely = filter(None, map(table.find, [*model.record.features[:1], own, IDS]))
            ids = next(likely, None) or table.column(IDS, "the token ids, unless --features says")
        labels = _choose_labels(table, model, arguments, ignored)
        used = [ids, *others.values(), labels, *ignored, *also_used]
        if unused := [name for name, column in table.columns.items() if column not in used]:
            say(f"{table.path}: left out {listed(unused)}, which the model does not take.")
        target = labels.name if labels and labels is not ids and "target" in arguments else None
        return cls(ids.name, {name: column.name for name, column in others.items()}, target)

    @property
    def features(self) -> list[str]:
        return [self.ids, *self.others.values()]

    def read(self, table: Table) -> tuple[dict[str, Array], Array]:
        """Give X, which always has a mask, and y. Short lists are padded on the right."""
        ids, present = _padded(table.column(self.ids, "the token ids"), None, 0)
        X = {IDS: ids, MASK: present}
        for name, given in self.others.items():
            column = table.column(given, "a feature of the model")
            is_list = name in (MASK, POSITIONS) or column.lists() is not None
            X[name] = _padded(column, present, 0)[0] if is_list else column.numbers()
        if self.labels is None:
            return X, np.where(X[MASK], ids, IGNORED)
        return X, _padded(table.column(self.labels, "the target"), present, IGNORED)[0]


def _choose_labels(
    table: Table, model: SavedModel, arguments: Namespace, ignored: Sequence[Column]
) -> Column | None:
    if given := getattr(arguments, "target", None):
        return _only(table.select(given, "the target"), "--target", "labels")
    recorded, column = model.record.targets[:1], table.find(LABELS)
    if recorded and (found := table.find(recorded[0])):
        return None if found in ignored else found
    if column is None or column in ignored or column.lists() is None:
        if recorded and "target" in arguments:
            say(f"{table.path} has no column {recorded[0]!r} of labels, so every token counts.")
        return None
    if "target" in arguments:
        say(f"{table.path}: taking {column.name!r} as the target.")
    return column


def _only(columns: Sequence[Column], flag: str, content: str) -> Column:
    if len(columns) > 1:
        raise ValueError(
            f"For next_token, {flag} is one column with a list of {content} in each row, but it "
            f"names {listed(column.name for column in columns)}."
        )
    return columns[0]


def _padded(column: Column, like: Array | None, filler: int) -> tuple[Array, Array]:
    """Make a matrix of a column's lists, and mark its values. `like` is the mark of the ids."""
    if (lists := column.lists()) is None:
        raise column.error(
            0, "next_token needs a list of integers here, as .npz, Parquet and Feather can hold"
        )
    values, lengths = lists
    if like is None and not lengths.all():
        raise column.error(int(lengths.argmin()), "the list is empty. Remove the row")
    if like is not None and (differs := lengths != like.sum(1)).any():
        row = int(differs.argmax())
        raise column.error(row, f"it has {lengths[row]} values for {like[row].sum()} token ids")
    with np.errstate(invalid="ignore"):
        wrong = values != (integers := values.astype(np.int64))
    if wrong.any():
        row = int(np.searchsorted(lengths.cumsum(), first := wrong.argmax(), "right"))
        raise column.error(row, f"{values[first]} is not an integer")
    present = np.arange(lengths.max()) < lengths[:, None]
    matrix = np.full(present.shape, filler, np.int64)
    matrix[present] = integers
    return matrix, present
