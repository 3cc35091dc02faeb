"""Measure a model, before training or after it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxtrain.cli.examples import Examples
from onnxtrain.cli.messages import listed, say
from onnxtrain.cli.saved import SavedModel
from onnxtrain.data.targets import Coding
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.runtime import Backend


def untrained(settings: Settings, examples: Examples) -> FittedModel:
    """Prepare the model that a fit on `examples` would start from."""
    return prepare(replace(settings, early_stopping=False), FitData(examples.X, examples.y))[0]


def tell_label_order(saved: SavedModel, coding: Coding) -> None:
    """Say so if labels were matched to the model's scores by nothing but their sorted order."""
    if coding.labels is not None and saved.classes is None and not saved.new_head:
        labels = np.sort(coding.labels).tolist()
        if labels != list(range(len(labels))):
            say(f"the model does not name its classes; taking them as {listed(labels)}, in order.")


def measure(model: FittedModel, examples: Examples, backend: Backend) -> dict[str, float]:
    scores, coding = model.predictor()(model.read(examples.X), backend), model.coding
    score = coding.score(coding.predict(scores, model.link), examples.y, None)
    loss = float(model.losses(scores, examples.y).mean())
    return {"r2" if coding.labels is None else "accuracy": score, "loss": loss}


def print_metrics(columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print a row for each metric. Several columns get their names as a heading."""
    if len(columns) > 1:
        print(" " * 8 + "".join(f"{name:>13}" for name in columns))
    for metric in next(iter(columns.values())):
        print(f"{metric:8}" + "".join(f"{column[metric]:13.6g}" for column in columns.values()))
