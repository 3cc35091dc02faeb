"""Measure a model, before training or after it."""

from collections.abc import Mapping

import numpy as np

from onnxtrain.cli.examples import Examples
from onnxtrain.cli.messages import listed, say
from onnxtrain.cli.saved import SavedModel
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.sequences.next_tokens import TokenCoding
from onnxtrain.data.targets import Coding
from onnxtrain.estimator.outputs.output import Output
from onnxtrain.graph import Arrays
from onnxtrain.runtime import Backend
from onnxtrain.training.evaluation import Predictor


def tell_label_order(saved: SavedModel, coding: Coding) -> None:
    """Say so if labels were matched to the model's scores by nothing but their sorted order."""
    if coding.labels is not None and saved.classes is None and not saved.new_head:
        labels = np.sort(coding.labels).tolist()
        if labels != list(range(len(labels))):
            say(f"the model does not name its classes; taking them as {listed(labels)}, in order.")


def measure(
    output: Output, schema: InputSchema, params: Arrays, examples: Examples, backend: Backend
) -> dict[str, float]:
    """Measure an output with `params` in place of its own weights, in one pass over the rows."""
    source, coding = output.source, output.coding
    y = coding.read_for(rows := source.read_features(schema, examples.X), examples.y)
    predicted, total = [], 0.0
    for at, scores in Predictor(source, coding, params, rows.types).runs(rows, backend):
        predicted.append(coding.predict(scores, output.link))
        total += float(output.losses(scores, y[at]).sum())
    score = coding.score(np.concatenate(predicted), y, None)
    if not isinstance(coding, TokenCoding):
        return {"r2" if coding.labels is None else "accuracy": score, "loss": total / len(y)}
    loss = total / int(coding.counts(y).sum())
    with np.errstate(over="ignore"):
        return {"accuracy": score, "loss": loss, "perplexity": float(np.exp(loss))}


def print_metrics(columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print a row for each metric. Several columns get their names as a heading."""
    metrics = list(next(iter(columns.values())))
    width = max(8, *map(len, metrics))
    if len(columns) > 1:
        print(" " * width + "".join(f"{name:>13}" for name in columns))
    for metric in metrics:
        print(f"{metric:{width}}" + "".join(f"{each[metric]:13.6g}" for each in columns.values()))
