"""``onnxtrain export-step``."""

from argparse import Namespace

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.cli import examples, files
from onnxtrain.cli.messages import listed
from onnxtrain.cli.parameters import estimator_parameters
from onnxtrain.cli.saved import SavedModel
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.sources import FitData


def run(arguments: Namespace) -> None:
    files.check_outputs(arguments)
    files.check_model_name(arguments.output)
    parameters = estimator_parameters(arguments)
    if "learning_rate" not in parameters:
        raise ValueError("--learning-rate auto needs a fit. Give a rule, such as adam:eta0=1e-4.")
    if (model := SavedModel.open(arguments)).record.reads_tokens:
        raise ValueError("export-step does not take the loss next_token. Use fit.")
    if not model.prepared.skeleton.fits_protobuf:
        raise ValueError("export-step writes one file, which cannot hold a model over 2 GB.")
    model, features, _, data, _ = examples.read_labelled(model, arguments)
    start, _ = prepare(settings := model.settings(**parameters), FitData(data.X, data.y))
    step = start.training_step(settings, settings.batch_size, arguments.weighted)
    with atomic_write(arguments.output) as file:
        file.write(step.SerializeToString())

    print(f"Saved {arguments.output}.")
    print(f"Features: {listed(features)}")
    if start.coding.labels is not None and not start.coding.indicators:
        classes = model.classes if model.hides_labels else None
        classes = np.sort(start.coding.labels) if classes is None else classes
        print(f"Classes, from index 0: {classes.tolist()}")
