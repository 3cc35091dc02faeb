"""Measure a model, before training or after it."""

from __future__ import annotations

from collections.abc import Mapping

from sklearn.base import clone, is_classifier

from onnxtrain.cli.examples import Examples
from onnxtrain.cli.messages import listed, say
from onnxtrain.cli.saved import SavedModel
from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.setup import set_up
from onnxtrain.estimator.sources import FitData


def untrained(estimator: Estimator, examples: Examples) -> Estimator:
    """A copy of `estimator` that predicts with the weights that a fit would start from."""
    twin: Estimator = clone(estimator).set_params(early_stopping=False)
    vars(twin)["_fitted"] = set_up(Settings.of(twin), FitData(examples.X, examples.y), None).start
    return twin


def tell_label_order(model: SavedModel, estimator: Estimator) -> None:
    """Say so if labels were matched to the model's scores by nothing but their sorted order."""
    if is_classifier(estimator) and model.classes is None and not model.new_head:
        labels = estimator.classes_.tolist()
        if labels != list(range(len(labels))):
            say(f"the model does not name its classes; taking them as {listed(labels)}, in order.")


def measure(estimator: Estimator, examples: Examples) -> dict[str, float]:
    X, y = examples.X, examples.y
    name = "accuracy" if is_classifier(estimator) else "r2"
    return {name: estimator.score(X, y), "loss": float(estimator.losses(X, y).mean())}


def print_metrics(columns: Mapping[str, Mapping[str, float]]) -> None:
    """A row for each metric. Several columns get their names as a heading."""
    if len(columns) > 1:
        print(" " * 8 + "".join(f"{name:>13}" for name in columns))
    for metric in next(iter(columns.values())):
        print(f"{metric:8}" + "".join(f"{column[metric]:13.6g}" for column in columns.values()))
