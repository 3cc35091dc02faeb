"""``onnxtrain inspect``."""

import json
from argparse import Namespace

from onnxtrain.cli.arguments import selection
from onnxtrain.cli.messages import listed
from onnxtrain.cli.record import Record
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.model.inspection import inspect_model


def run(arguments: Namespace) -> None:
    model = load_skeleton(arguments.model)
    record = Record.read(model, arguments.model)
    output = arguments.output_tensor or record.output
    constants = record.constants_for(model.proto, arguments.constant_inputs)
    print(inspect_model(model, selection(arguments.weights_to_train), output, constants))
    if record.task is not None or record.features:
        print(f"\nFitted for {record.task}" if record.task else "\nFitted on")
        recorded = {"features": record.features, "target": record.targets, "labels": record.labels}
        recorded["constant"] = [
            f"{k}={json.dumps(v)[:40]}" for k, v in record.constant_inputs.items()
        ]
        for name, values in recorded.items():
            if values:
                print(f"  {name:8}  {listed(values)}")
        if record.learning_loss is not None:
            print(f"  {'loss':8}  {record.loss!r}")
