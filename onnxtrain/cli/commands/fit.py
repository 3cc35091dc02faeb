"""``onnxtrain fit``."""

import math
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.cli import examples, files, metrics
from onnxtrain.cli.arguments import selection
from onnxtrain.cli.examples import Examples
from onnxtrain.cli.messages import counted, listed, say
from onnxtrain.cli.new_model import NewModel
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
from onnxtrain.graph.io.save import save_model
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate
from onnxtrain.learning.losses import stored_parameters

_SAME_NAME = (
    "max_iter", "batch_size", "shuffle", "tol", "n_iter_no_change", "early_stopping",
    "class_weight", "random_state", "verbose", "reinitialize", "head", "train_mode", "dtype",
    "device", "n_threads", "jit", "checkpoint", "scoring", "accumulate_steps",
)  # fmt: skip
_FOR_A_FILE = ("head", "output_tensor", "constant_inputs", "weights_to_train", "train_mode")
_FOR_A_NEW_MODEL = ("architecture", "hidden_layer_sizes", "categorical")
_COMPONENTS: dict[str, Any] = {
    "learning_loss": BaseLearningLoss,
    "learning_penalty": BaseLearningPenalty,
    "learning_rate": BaseLearningRate,
}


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
    if arguments.validation_sheet is not None and arguments.validation_data is None:
        arguments.validation_data = arguments.data
    figure = None if arguments.plot is None else _blank_figure(arguments.plot)
    parameters = estimator_parameters(arguments)
    loss = parameters.get("learning_loss")
    begin = _from_table if arguments.model is None else _from_file
    job = begin(arguments, None if loss is None else loss.task, parameters)

    settings, training, held_out = job.settings, job.training, job.held_out
    measured = {}
    if job.saved is not None:
        start = metrics.untrained(settings, training)
        metrics.tell_label_order(job.saved, start.coding)
        measured["before"] = metrics.measure(start, held_out or training, settings.backend)
        del start  # It holds a copy of the model.
    outcome = _train(settings, training, held_out)
    fitted, state = outcome.model, outcome.model.state
    trained = fitted.source.to_skeleton(state.params)
    record = _record(job, fitted)
    record.write(trained)
    save_model(trained, arguments.output)
    outcome.close()  # Until now, the checkpoint was all that a failure would have left.

    epochs, rows = counted(state.epoch, "epoch"), counted(len(training.y), "row")
    print(f"Trained for {epochs} on {rows}, and saved {arguments.output}.")
    print(f"Features: {listed(record.features)}")
    if (labels := fitted.coding.labels) is not None and not record.indicators:
        print(f"Classes: {listed(record.labels or np.sort(labels).tolist())}")
    print(f"On {counted(len(held_out.y), 'held-out row') if held_out else 'the training rows'}:")
    measured["after"] = metrics.measure(fitted, held_out or training, settings.backend)
    metrics.print_metrics(measured)
    if figure is not None:
        curves = {"train_losses": state.train_losses, "validation_losses": state.validation_losses}
        LossCurveDisplay(**curves, name=None).plot(figure.subplots())
        with atomic_write(arguments.plot) as file:
            figure.savefig(file, format=Path(arguments.plot).suffix[1:], dpi=150)


def _check_flags(arguments: Namespace) -> None:
    """Refuse the flags that apply only with a MODEL, or only without one."""
    is_new = arguments.model is None
    if is_new and arguments.data.lower().endswith(".onnx"):
        raise ValueError(f"Name the table to train {arguments.data} on, after the model.")
    for name in _FOR_A_FILE if is_new else _FOR_A_NEW_MODEL:
        if getattr(arguments, name, None):
            needs = "needs a MODEL" if is_new else "is for a new model. Leave it out, or MODEL"
            raise ValueError(f"--{name} {needs}.")
    if is_new and not arguments.target:
        raise ValueError("Name the column that the new model is to predict: --target COLUMN.")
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


def estimator_parameters(arguments: Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {"verbose": sys.stderr.isatty()} | vars(arguments)
    parameters = {name: given[name] for name in _SAME_NAME if name in given}
    parameters["weights_to_train"] = selection(arguments.weights_to_train)
    for name, base in _COMPONENTS.items():
        if name in given and given[name] != ("auto", {}):
            try:
                parameters[name] = base.select(given[name].name, **given[name].parameters)
                parameters[name].check()
            except (ValueError, TypeError) as error:
                reason = str(error).replace(f" or a {base.__name__}", "")
                raise ValueError(f"--{name.replace('_', '-')}: {reason}") from None
    refuse_ctc(parameters.get("learning_loss"))
    return parameters


def _from_file(arguments: Namespace, task: str | None, parameters: dict[str, Any]) -> _Job:
    model, features, targets, data = examples.read_labelled(
        SavedModel.open(arguments, task), arguments
    )

    def read(table: Table) -> Examples:
        inputs = [table.column(column.name, "a feature of the model") for column in features]
        outputs = [table.column(column.name, "the target") for column in targets]
        known = np.unique(data.y) if data.y.dtype == object else None
        X = examples.read_inputs(table, model, inputs)
        return Examples(X, examples.read_targets(model, outputs, known))

    training, held_out = _hold_out(data, model.task, arguments, read)
    names = [column.name for column in features], [column.name for column in targets]
    return _Job(model.settings(**parameters), training, held_out, *names, model)


def _from_table(arguments: Namespace, task: str | None, parameters: dict[str, Any]) -> _Job:
    model, data = NewModel.plan(arguments, task)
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
    coding, saved, chosen = fitted.coding, job.saved, job.settings.weights_to_train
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
        weights_to_train=chosen if isinstance(chosen, list) else None,
        learning_loss=(type(fitted.loss).__name__, stored_parameters(fitted.loss)),
        constant_inputs=saved.record.constant_inputs if saved else {},
    )
