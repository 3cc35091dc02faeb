"""``onnxtrain inspect``."""

import json
from argparse import Namespace
from dataclasses import replace

from onnxtrain.cli.arguments import selection
from onnxtrain.cli.messages import listed, with_flags
from onnxtrain.cli.parameters import adapter
from onnxtrain.cli.record import Record
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.inspection import ModelReport, inspect_model


def run(arguments: Namespace) -> None:
    lora, quantized = adapter(arguments), arguments.train_quantized
    model = load_skeleton(arguments.model)
    record = Record.read(model, arguments.model)
    output = arguments.output_tensor or record.output
    constants = record.constants_for(model.proto, arguments.constant_inputs)
    chosen = selection(arguments.weights_to_train)
    found = inspect_model(model, chosen, output, constants, adapter=lora, train_quantized=quantized)
    print(_in_flags(found))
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
            print(f"  {'loss':8}  {NEXT_TOKEN if record.reads_tokens else repr(record.loss)}")


def _in_flags(report: ModelReport) -> ModelReport:
    """Put the advice in the words of the command line, and leave the tensors' names alone."""
    return replace(
        report,
        frozen={name: with_flags(reason) for name, reason in report.frozen.items()},
        notes=tuple(map(with_flags, report.notes)),
        options={with_flags(option): sizes for option, sizes in report.options.items()},
    )
