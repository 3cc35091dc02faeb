"""``onnxtrain fit``."""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.cli import examples, files, metrics
from onnxtrain.cli.examples import Examples
from onnxtrain.cli.messages import counted, listed, say
from onnxtrain.cli.new_model import NewModel
from onnxtrain.cli.parameters import estimator_parameters
from onnxtrain.cli.record import Record
from onnxtrain.cli.saved import CLASSIFICATION, REGRESSION, SavedModel, refuse_ctc
from onnxtrain.cli.tables import Table
from onnxtrain.estimator.display import LossCurveDisplay
from onnxtrain.estimator.estimators import OrtGradientForwardBackwardOptimizer
from onnxtrain.estimator.fit import Outcome, fit_model
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.monitor import Monitor
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.saving import save_trained
from onnxtrain.runtime.ort.adapter_file import require_adapter_files

_FOR_A_FILE = (
    "head", "output_tensor", "constant_inputs", "weights_to_train", "train_mode", "adapter",
    "train_quantized",
)  # fmt: skip
_FOR_A_NEW_MODEL = ("architecture", "hidden_layer_sizes", "categorical")


class _Job(NamedTuple):
    settings: Settings
    training: Examples
    held_out: Examples | None
    #: The names of the columns.
    features: list[str]
    targets: list[str]
    #: The file that training starts from, if there is one.
    saved: SavedModel | None = None


def run(arguments: Namespace) -> None:
    _check_flags(arguments)
    files.check_outputs(arguments)
    files.check_model_name(arguments.output)
    files.check_model_name(arguments.save_adapter or "", "an adapter", ".onnx_adapter")
    if arguments.save_adapter:
        require_adapter_files()
    if arguments.validation_sheet is not None and arguments.validation_data is None:
        arguments.validation_data = arguments.data
    figure = None if arguments.plot is None else _blank_figure(arguments.plot)
    parameters = estimator_parameters(arguments)
    refuse_ctc(parameters.get("learning_loss"))
    job = (_from_table if arguments.model is None else _from_file)(arguments, parameters)

    outcome = _train(job.settings, job.training, job.held_out)
    fitted, state = outcome.model, outcome.model.state
    record = _record(job, fitted)
    save_trained(
        fitted.source, state.params, record.write, arguments.output, arguments.save_adapter
    )
    outcome.close()  # Until now, the checkpoint was all that a failure would have left.
    del outcome  # Measuring needs none of its trainer's memory.

    epochs, rows = counted(state.epoch, "epoch"), counted(len(job.training.y), "row")
    print(f"Trained for {epochs} on {rows}, and saved {_saved_files(arguments, job)}.")
    _report(job, fitted, record)
    if figure is not None:
        curves = {"train_losses": state.train_losses, "validation_losses": state.validation_losses}
        LossCurveDisplay(**curves, name=None).plot(figure.subplots())
        with atomic_write(arguments.plot) as file:
            figure.savefig(file, format=Path(arguments.plot).suffix[1:], dpi=150)


def _saved_files(arguments: Namespace, job: _Job) -> str:
    is_large = job.saved and not job.saved.prepared.skeleton.fits_protobuf
    data = files.data_files(arguments.output) if is_large else []
    return " and ".join(map(str, filter(None, [arguments.output, *data, arguments.save_adapter])))


def _report(job: _Job, fitted: FittedModel, record: Record) -> None:
    print(f"Features: {listed(record.features)}")
    labels, held_out = fitted.coding.labels, job.held_out
    if labels is not None and not (record.indicators or record.reads_tokens):
        print(f"Classes: {listed(record.labels or np.sort(labels).tolist())}")
    print(f"On {counted(len(held_out.y), 'held-out row') if held_out else 'the training rows'}:")
    weights = {"after": fitted.state.params}
    if job.saved is not None:
        metrics.tell_label_order(job.saved, fitted.coding)
        weights = {"before": {}, **weights}  # The source still has those that training began with.
    measure = partial(metrics.measure, fitted.output, fitted.schema)
    rows, backend = held_out or job.training, job.settings.backend
    metrics.print_metrics({when: measure(each, rows, backend) for when, each in weights.items()})


def _check_flags(arguments: Namespace) -> None:
    """Refuse the flags that apply only with a MODEL, or only without one."""
    is_new = arguments.model is None
    if is_new and arguments.data.lower().endswith(".onnx"):
        raise ValueError(f"Name the table to train {arguments.data} on, after the model.")
    for name in _FOR_A_FILE if is_new else _FOR_A_NEW_MODEL:
        if getattr(arguments, name, None):
            needs = "needs a MODEL" if is_new else "is for a new model. Leave it out, or MODEL"
            raise ValueError(f"--{name} {needs}.")
    if is_new and getattr(arguments, "learning_loss", [None])[0] == NEXT_TOKEN:
        raise ValueError(f"--learning-loss {NEXT_TOKEN} needs a MODEL.")
    if is_new and not arguments.target:
        raise ValueError("Name the column that the new model is to predict: --target COLUMN.")
    if arguments.save_adapter is not None and arguments.adapter is None:
        raise ValueError("--save-adapter needs --adapter lora.")
    if "scoring" in arguments and "early_stopping" not in arguments:
        raise ValueError("--scoring needs --early-stopping, which follows it.")
    if arguments.architecture == "linear" and arguments.hidden_layer_sizes:
        raise ValueError("A linear model has no --hidden-layer-sizes.")


def _blank_figure(path: str) -> Any:
    """Make the figure first, so that a missing extra or a wrong ending shows before a long run."""
    from matplotlib.figure import Figure

    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot write {path}: use the ending .png, .svg or .pdf.")
    return Figure(layout="constrained")


def _from_file(arguments: Namespace, parameters: dict[str, Any]) -> _Job:
    if not (model := SavedModel.open(arguments)).prepared.skeleton.fits_protobuf:
        files.check_data_file(arguments)
    model.tell_of_a_missing_adapter()
    model, features, targets, data, read = examples.read_labelled(model, arguments)
    training, held_out = _hold_out(data, model.task, arguments, read)
    return _Job(model.settings(**parameters), training, held_out, features, targets, model)


def _from_table(arguments: Namespace, parameters: dict[str, Any]) -> _Job:
    loss = parameters.get("learning_loss")
    model, data = NewModel.plan(arguments, loss and loss.task)
    read = partial(model.read, known=np.unique(data.y))
    training, held_out = _hold_out(data, model.task, arguments, read)
    settings = model.settings(training, **parameters)
    say(f"starting {model}.")
    if model.features.categorical:
        say(f"taking {listed(model.features.categorical)} as categories.")
    held_out = held_out and model.fed(held_out)
    return _Job(settings, model.fed(training), held_out, model.features.names, model.targets)


def _hold_out(
    data: Examples, task: str | None, arguments: Namespace, read: Callable[[Table], Examples]
) -> tuple[Examples, Examples | None]:
    if arguments.validation_data is None:
        return _split(data, task, arguments)
    sheet = arguments.validation_sheet
    return data, read(examples.open_table(arguments.validation_data, arguments, sheet=sheet))


def _split(
    data: Examples, task: str | None, arguments: Namespace
) -> tuple[Examples, Examples | None]:
    """Hold rows out in the classes' proportions, and keep one of each class to train on."""
    n_rows = len(data.y)
    by_class = task == CLASSIFICATION and data.y.ndim == 1
    strata = np.unique(data.y, return_inverse=True)[1] if by_class else np.zeros(n_rows)
    order = np.lexsort([np.random.default_rng(arguments.random_state).random(n_rows), strata])
    spare = np.delete(order, np.unique(strata[order], return_index=True)[1])
    count = min(math.ceil(round(arguments.validation_fraction * n_rows, 6)), len(spare))
    if not count:
        if "early_stopping" in arguments:
            raise ValueError("--early-stopping needs held-out rows, but there are none.")
        if arguments.validation_fraction:
            say(f"{arguments.data} has too few rows to hold any out.")
        return data, None
    held = np.zeros(n_rows, bool)
    held[spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)]] = True
    return data.take(~held), data.take(held)


def _train(settings: Settings, training: Examples, held_out: Examples | None) -> Outcome:
    validation = (held_out.X, held_out.y) if held_out else ()
    given = FitData(training.X, training.y, training.sample_weight, *validation)
    # A scorer is given copies of this estimator, with each epoch's weights.
    scored = OrtGradientForwardBackwardOptimizer(
        settings.model, learning_loss=settings.loss or "auto"
    )
    try:
        outcome = fit_model(settings, given, None, None, Monitor(scored, given, settings.scoring))
        if outcome.interrupted is not None:
            outcome.close()
    except KeyboardInterrupt:
        advice = (
            "With --checkpoint FOLDER, a fit can be resumed."
            if settings.checkpoint is None
            else "Run the same command again to resume."
        )
        raise KeyboardInterrupt(f"No model was written. {advice}") from None
    return outcome


def _record(job: _Job, fitted: FittedModel) -> Record:
    coding, saved = fitted.coding, job.saved
    labels = saved.classes if saved and saved.hides_labels else coding.labels
    implied = (
        labels is None
        or fitted.source.classes is not None
        or (labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels))))
    )
    return Record(
        task=REGRESSION if labels is None else CLASSIFICATION,
        features=job.features,
        targets=job.targets,
        labels=None if implied or labels is None else labels.tolist(),
        rank=coding.rank,
        indicators=coding.indicators,
        class_axis=int(coding.class_axis),
        link=fitted.link,
        output=saved.record.output if saved and not saved.new_head else None,
        constant_inputs=saved.record.constant_inputs if saved else {},
    ).with_loss(fitted.loss)
