"""``onnxtrain export-step``."""

from argparse import Namespace

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.cli import examples, files, metrics
from onnxtrain.cli.commands.fit import estimator_parameters
from onnxtrain.cli.messages import listed
from onnxtrain.cli.saved import SavedModel


def run(arguments: Namespace) -> None:
    files.check_outputs(arguments)
    files.check_model_name(arguments.output)
    parameters = estimator_parameters(arguments)
    if "learning_rate" not in parameters:
        raise ValueError("--learning-rate auto needs a fit. Give a rule, such as adam:eta0=1e-4.")
    loss = parameters.get("learning_loss")
    model = SavedModel.open(arguments, None if loss is None else loss.task)
    model, features, _, data = examples.read_labelled(model, arguments)
    start = metrics.untrained(settings := model.settings(**parameters), data)
    step = start.training_step(settings, settings.batch_size, arguments.weighted)
    with atomic_write(arguments.output) as file:
        file.write(step.SerializeToString())

    print(f"Saved {arguments.output}.")
    print(f"Features: {listed(column.name for column in features)}")
    if start.coding.labels is not None and not start.coding.indicators:
        classes = model.classes if model.hides_labels else None
        classes = np.sort(start.coding.labels) if classes is None else classes
        print(f"Classes, from index 0: {classes.tolist()}")
