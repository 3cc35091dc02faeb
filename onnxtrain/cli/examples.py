"""Match a table's columns to a model's inputs and targets."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxtrain.cli.messages import counted, listed, say
from onnxtrain.cli.saved import CLASSIFICATION, NEXT_TOKEN_ADVICE, SavedModel
from onnxtrain.cli.tables import Column, Dialect, Table, read_table
from onnxtrain.cli.tokens import TokenColumns
from onnxtrain.data.sequences.tokens import ids_input
from onnxtrain.data.tables import RowType
from onnxtrain.data.targets import IGNORED
from onnxtrain.data.text import Vocabulary
from onnxtrain.graph import Array


@dataclass(frozen=True)
class Examples:
    #: The rows of each of the model's inputs, or what a new model's pipeline takes.
    X: Any
    y: Array
    sample_weight: Array | None = None

    def take(self, rows: Array) -> Examples:
        weights = None if self.sample_weight is None else self.sample_weight[rows]
        return Examples({name: x[rows] for name, x in self.X.items()}, self.y[rows], weights)


class Labelled(NamedTuple):
    """The command's table, as a model takes it."""

    #: With its task settled.
    model: SavedModel
    #: The names of the columns used.
    features: list[str]
    targets: list[str]
    examples: Examples
    #: Reads the same columns of another table.
    read: Callable[[Table], Examples]


def open_table(
    path: str, arguments: Namespace, empty_rows: bool = False, sheet: str | None = None
) -> Table:
    decimal = {"point": ".", "comma": ",", None: None}[arguments.decimal]
    given = arguments.encoding, arguments.separator, decimal, arguments.header_line
    table = read_table(path, Dialect(*given, empty_rows, sheet or arguments.sheet))
    for note in table.notes:
        say(f"{path}: {note}.")
    return table


def read_labelled(model: SavedModel, arguments: Namespace) -> Labelled:
    if model.record.reads_tokens:
        return _read_tokens(model, arguments)
    if not (names := arguments.target or model.record.targets):
        advice = f" {NEXT_TOKEN_ADVICE}" * bool(ids_input(model.prepared.declared))
        raise ValueError(
            f"The model does not record its target, so name it: --target COLUMN.{advice}"
        )
    table = open_table(arguments.data, arguments)
    model = model.given(table.columns)
    targets = table.select(names, "the target")
    head = getattr(arguments, "head", None)
    # Where nothing else tells the task, a target of text can only be labels.
    is_text = len(targets) == 1 and not targets[0].is_numeric
    if model.task is None and (is_text or head == "extend"):
        model = replace(model, record=replace(model.record, task=CLASSIFICATION))
    if head == "extend" and model.classes is not None and len(targets) == 1:
        new = [label for label in targets[0].new_labels(model.classes) if label != IGNORED]
        model = replace(model, new_labels=tuple(new))
    weighing, weights = read_weights(table, arguments)
    features = choose_features(table, model, arguments, [*targets, *weighing])
    X = read_inputs(table, model, features)
    advice = ". To add it, pass --head extend" * (arguments.command == "fit")
    y = read_targets(model, targets, None, advice)
    fed, predicted = [column.name for column in features], [column.name for column in targets]

    def read(other: Table) -> Examples:
        inputs = [other.column(name, "a feature of the model") for name in fed]
        outputs = [other.column(name, "the target") for name in predicted]
        known = np.unique(y) if y.dtype == object else None
        return Examples(read_inputs(other, model, inputs), read_targets(model, outputs, known))

    return Labelled(model, fed, predicted, Examples(X, y, weights), read)


def _read_tokens(model: SavedModel, arguments: Namespace) -> Labelled:
    weighing, weights = read_weights(table := open_table(arguments.data, arguments), arguments)
    columns = TokenColumns.choose(table, model, arguments, weighing)
    data, targets = Examples(*columns.read(table), weights), [*filter(None, [columns.labels])]
    return Labelled(model, columns.features, targets, data, lambda x: Examples(*columns.read(x)))


def read_weights(table: Table, arguments: Namespace) -> tuple[list[Column], Array | None]:
    """Give the column of ``--sample-weight``, if there is one, and its values."""
    if (name := getattr(arguments, "sample_weight", None)) is None:
        return [], None
    column = table.column(name, "--sample-weight")
    column.refuse((weights := column.numbers()) < 0, "the weight {} is negative")
    return [column], weights


def choose_features(
    table: Table,
    model: SavedModel,
    arguments: Namespace,
    reserved: Sequence[Column] = (),
    also_used: Sequence[Column] = (),
) -> list[Column]:
    """Choose the columns to feed, which cannot be `reserved`, and tell of any that go unused."""
    ignored = table.select(arguments.ignore, "--ignore")
    free = [column for column in table.columns.values() if column not in (*reserved, *ignored)]
    inputs = model.prepared.inputs
    if arguments.features:
        features = [c for c in table.select(arguments.features, "--features") if c in free]
    elif _has_recorded_features(table, model):
        features = [table.column(n, "a feature of the model") for n in model.record.features]
    elif len(inputs) > 1:
        purpose = "the model's input of that name, which needs --constant if it has no rows"
        features = [table.column(name, purpose) for name in inputs]
    elif (whole := table.find(next(iter(inputs)))) in free and whole and whole.shape:
        features = [whole]
    else:
        features = [column for column in free if column.name not in table.index]
    if taken := [column.name for column in features if column not in free]:
        raise ValueError(
            f"{table.path}: the model needs {listed(taken)} as input, so that cannot be a target, "
            "a weight or ignored. To feed it other columns, name them with --features."
        )
    if not features:
        raise ValueError(f"{table.path} has no column left to feed to the model.")
    expected = [*features, *also_used, *map(table.find, model.record.targets)]
    unused = [column.name for column in free if column not in expected]
    if index := [name for name in unused if name in table.index]:
        say(f"{table.path}: left out the saved index, {listed(index)}.")
    if not arguments.features and (others := [name for name in unused if name not in index]):
        say(f"{table.path}: left out {listed(others)}, which the model does not take.")
    return features


def _has_recorded_features(table: Table, model: SavedModel) -> bool:
    """A model that was exported from Python also takes a table with none of its names."""
    names = model.record.features
    if not names or model.record.targets or any(map(table.find, names)):
        return bool(names)
    say(f"{table.path} has none of the model's columns, {listed(names)}; taking its own in order.")
    return False


def read_inputs(table: Table, model: SavedModel, features: Sequence[Column]) -> dict[str, Array]:
    inputs, allow_missing = model.prepared.inputs, model.prepared.allows_nan
    if len(inputs) > 1 and len(features) != len(inputs):
        raise ValueError(
            f"The model takes a column for each of {listed(inputs)}, but --features gives "
            f"{len(features)}."
        )
    groups = [features] if len(inputs) == 1 else [[column] for column in features]
    X = {}
    for (name, spec), columns in zip(inputs.items(), groups, strict=True):
        _check_width(table, name, spec, columns)
        if spec.dtype.kind == "O":
            known = model.vocabularies[name]
            known = known if len(known) == len(columns) else [known[0]] * len(columns)
            X[name] = joined([c.text(words) for c, words in zip(columns, known, strict=True)])
        else:
            X[name] = joined([c.numbers(spec.dtype, allow_missing) for c in columns])
        if name in model.categories:
            columns[0].check_among(X[name], np.array(model.categories[name]), "categories")
        if spec.dtype.kind == "O":
            for column, words in zip(columns, known, strict=True):
                _tell_unknown(table, column, words)
        if X[name].ndim == 1 and spec.shape != ():
            X[name] = X[name][:, None]
    return X


def read_targets(
    model: SavedModel, targets: Sequence[Column], known: Array | None = None, advice: str = ""
) -> Array:
    """Read y. The labels in `known` stand in for the model's classes if it has none."""
    if model.task != CLASSIFICATION or len(targets) > 1 or model.record.indicators:
        return joined([column.numbers() for column in targets])
    classes = model.classes
    y = targets[0].labels(known if classes is None else classes, advice)
    if classes is not None and model.hides_labels:
        positions = {IGNORED: IGNORED} | {label: n for n, label in enumerate(classes.tolist())}
        y = np.vectorize(lambda label: positions.get(label, -1), [int])(y)
        targets[0].refuse(y == -1, "{} is not one of the model's classes")
    return y[:, 0] if y.shape[1:] == (1,) else y


def _tell_unknown(table: Table, column: Column, words: Vocabulary | None) -> None:
    if words is not None and words.categories:
        known = {*words.categories, words.missing}
        if unknown := [value for value in column.text(words).flat if value not in known]:
            say(
                f"{table.path}: in {counted(len(unknown), 'row')}, {column.name!r} has a category "
                f"that the model does not know, such as {unknown[0][:60]!r}."
            )


def _check_width(table: Table, name: str, spec: RowType, columns: Sequence[Column]) -> None:
    sizes = [size for size in spec.shape or () if isinstance(size, int)]
    if spec.shape is None or len(sizes) < len(spec.shape):
        return
    wanted, given = math.prod(sizes), sum(math.prod(column.shape) for column in columns)
    if given != wanted:
        raise ValueError(
            f"The model's input {name!r} takes {counted(wanted, 'value')} for each row, but "
            f"{table.path} gives {given}, in {listed(column.name for column in columns)}. Choose "
            "the columns with --features or --ignore."
        )


def joined(arrays: Sequence[Array]) -> Array:
    """Put several arrays side by side, and leave a single one as it is."""
    return arrays[0] if len(arrays) == 1 else np.hstack([a.reshape(len(a), -1) for a in arrays])
