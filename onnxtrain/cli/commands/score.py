"""``onnxtrain score``."""

from argparse import Namespace

import numpy as np

from onnxtrain.cli import examples, metrics
from onnxtrain.cli.saved import SavedModel
from onnxtrain.estimator.objectives import check_domain, resolve_loss
from onnxtrain.estimator.outputs.opening import open_model, readers_of
from onnxtrain.estimator.outputs.output import Output
from onnxtrain.estimator.outputs.reading import dataset_of
from onnxtrain.estimator.sources import FitData
from onnxtrain.model.sklearn.objectives import DataScale


def run(arguments: Namespace) -> None:
    model = SavedModel.open(arguments)
    model.tell_of_a_missing_adapter()
    model, _, _, data, _ = examples.read_labelled(model, arguments)
    settings = model.settings(
        learning_loss=model.record.loss, device=arguments.device, n_threads=arguments.n_threads
    )
    # No fit is prepared, so the model need not have anything to train.
    parts = open_model(settings, FitData(data.X, data.y), np.random.default_rng(0))
    opened, n_rows = parts[None], len(data.y)
    loss = resolve_loss(settings, opened, DataScale(n_rows, n_rows, 1))
    output = Output(None, opened.source, opened.coding, loss, None)
    check_domain(output.term, dataset_of(readers_of(parts), opened.features, {None: opened.y}))
    metrics.tell_label_order(model, opened.coding)
    measured = metrics.measure(output, opened.schema, {}, data, settings.backend)
    metrics.print_metrics({"score": measured})
