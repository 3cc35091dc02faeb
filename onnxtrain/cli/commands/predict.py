"""``onnxtrain predict``."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.cli import examples, files
from onnxtrain.cli.parameters import component
from onnxtrain.cli.saved import CLASSIFICATION, SavedModel
from onnxtrain.cli.tables import kept, writing
from onnxtrain.cli.tables.typed import ArrowColumn
from onnxtrain.cli.tokens import TokenColumns
from onnxtrain.data.inputs import as_table
from onnxtrain.data.sequences.tokens import MASK
from onnxtrain.data.targets import IGNORED
from onnxtrain.errors import warn
from onnxtrain.estimator.outputs.tokens import load_tokens, open_tokens
from onnxtrain.estimator.tasks import gives_probabilities
from onnxtrain.graph import Array, Arrays
from onnxtrain.learning.losses import scheme_of
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.onnx.original import sample_for
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.runtime import Backend, Device
from onnxtrain.training.evaluation import Predictor


class _Result(NamedTuple):
    name: str
    values: Array | ArrowColumn
    #: What each of a row's values stands for, if that is known.
    parts: Sequence[object] = ()


def run(arguments: Namespace) -> None:
    output = arguments.output or ""
    if output:
        files.check_outputs(arguments)
        writing.check_format(output)
    if (loss := component(arguments, "learning_loss")) and scheme_of(loss) != NEXT_TOKEN:
        raise ValueError(f"predict takes no other --learning-loss than {NEXT_TOKEN}.")
    model = SavedModel.open(arguments)
    model.tell_of_a_missing_adapter()
    if arguments.probabilities:
        _check_has_probabilities(model)
    table = examples.open_table(arguments.data, arguments, model.takes_empty_rows)
    to_keep = table.select(arguments.keep, "--keep")
    backend = Backend(Device.parse(arguments.device), arguments.n_threads)
    if model.record.reads_tokens:
        X, _ = TokenColumns.choose(table, model, arguments, to_keep).read(table)
        results = [_next_tokens(model, X, backend)]
    else:
        model = model.given(table.columns)
        features = examples.choose_features(table, model, arguments, also_used=to_keep)
        X = examples.read_inputs(table, model, features)
        results = _predict(model, X, backend, arguments.probabilities)

    columns: dict[str, Array | ArrowColumn] = {}
    for result in [*(_Result(c.name, kept.values_of(c, output)) for c in to_keep), *results]:
        whole = writing.holds_arrays(output)
        new = {result.name: result.values} if whole else _one_per_value(result)
        if clash := new.keys() & columns.keys():
            raise ValueError(f"--keep {min(clash)} has the name of a column of the result.")
        columns |= new
    if not output:
        writing.write_table(columns, sys.stdout.buffer, output)
        return
    with atomic_write(output) as file:
        writing.write_table(columns, file, output)


def _check_has_probabilities(model: SavedModel) -> None:
    if model.record.reads_tokens:
        raise ValueError(
            f"--probabilities does not work with {NEXT_TOKEN}: each position has one for every "
            "token of the vocabulary."
        )
    if model.task != CLASSIFICATION:
        raise ValueError(
            "--probabilities needs a classifier. If this model is one, pass --task classification."
        )
    if not gives_probabilities(model.prepared.skeleton, model.record.loss):
        raise ValueError(f"A model trained with {model.record.loss} gives no probabilities.")


def _next_tokens(model: SavedModel, X: Arrays, backend: Backend) -> _Result:
    rows, sample = load_tokens(model.prepared, X)
    source, coding = open_tokens(model.prepared, model.record.output, rows, sample)
    for note in source.notes:
        warn(note)
    predictor = Predictor(source, coding, {}, rows.types)
    tokens = predictor(rows, backend, partial(coding.predict, link=source.link))
    return _Result("prediction", np.where(X[MASK], tokens, IGNORED))


def _predict(model: SavedModel, X: Arrays, backend: Backend, probabilities: bool) -> list[_Result]:
    prepared = model.prepared
    rows = as_table(X, prepared.inputs, prepared.allows_nan, model.vocabularies)
    sample, targets = sample_for(prepared, rows), model.record.targets
    if model.task == CLASSIFICATION:
        source, coding = OnnxSource.open_classifier(prepared, model.ending, sample, model.coding)
    else:
        coding = model.coding(source := OnnxSource.open(prepared, model.ending, sample, False))
    for note in source.notes:
        warn(note)
    predictor, link = Predictor(source, coding, {}, rows.types), source.link
    if coding.labels is None:
        values = predictor(rows, backend, partial(coding.predict, link=link))
        return [_Result("prediction", values.astype(source.dtype), targets)]
    if link == "identity":
        link = model.record.link or "softmax"
    labels = predictor.for_labels(rows, backend, partial(coding.predict, link=link))
    results = [_Result("prediction", labels, targets)]
    if probabilities:
        chances = predictor(rows, backend, partial(coding.probabilities, link=link))
        names = targets if coding.indicators else np.sort(coding.labels).tolist()
        results.append(_Result("probability", chances.astype(source.dtype), names))
    return results


def _one_per_value(result: _Result) -> Mapping[str, Array | ArrowColumn]:
    name, values, parts = result
    if isinstance(values, ArrowColumn):
        return {name: values}
    flat = values.reshape(len(values), -1)
    if flat.shape[1] == 1:
        return {name: flat[:, 0]}
    if values.shape[1:] != (len(parts),):
        parts = ["_".join(map(str, index)) for index in np.ndindex(values.shape[1:])]
    return {f"{name}_{part}": column for part, column in zip(parts, flat.T, strict=True)}
