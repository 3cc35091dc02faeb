"""``onnxtrain score``."""

from argparse import Namespace

from onnxtrain.cli import examples, metrics
from onnxtrain.cli.saved import SavedModel


def run(arguments: Namespace) -> None:
    model = SavedModel.open(arguments)
    record = model.record
    model, _, _, data = examples.read_labelled(model, arguments)
    settings = model.settings(
        weights_to_train=record.weights_to_train,
        learning_loss=record.loss,
        device=arguments.device,
        n_threads=arguments.n_threads,
    )
    start = metrics.untrained(settings, data)
    metrics.tell_label_order(model, start.coding)
    metrics.print_metrics({"score": metrics.measure(start, data, settings.backend)})
