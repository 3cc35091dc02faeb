"""Check the guarantees on one model: it is refused by name, or trains and predicts as its file."""

import re
import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx.numpy_helper import to_array
from sklearn.exceptions import ConvergenceWarning

from onnxtrain import (
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
    inspect_model,
)
from tests.guarantees.oracle import Facts, File, graphs, take, tensors, widened, with_tensors

REFUSALS = (ValueError, UnsupportedModelError)
#: The cause of a refusal that lies in the data, which `inspect_model` cannot see.
UNEVEN_ROWS = "the rows do not fill the fixed batches"
DOUBTED = "refused: the file does not tell its row axis"


@dataclass(frozen=True)
class Case:
    """A model, its data, and what must come of them."""

    model: onnx.ModelProto
    facts: Facts
    X: dict[str, np.ndarray]
    y: np.ndarray
    batch_size: int
    #: The rows of X to predict on, call by call.
    queries: tuple = (slice(None),)
    #: `weights_to_train` and `output`.
    options: dict = field(default_factory=dict)
    rate: float = 0.05
    #: Why the model must be refused. Without a reason it must train.
    refusal: str | None = None
    #: Whether neither names nor operators tell the row axis, so that it may be refused.
    doubtful: bool = False
    #: Whether `predict` must refuse rows that do not fill the fixed batches.
    whole_batches: bool = False
    #: Weights that must be among the trained ones.
    kernels: tuple[str, ...] = ()
    #: The model in inference mode, if it is not so itself.
    inference: onnx.ModelProto | None = None
    #: Whether to also fit with the default learning rate, on shuffled rows.
    defaults: bool = False
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Verdict:
    #: "trained", or "refused: " and the cause.
    outcome: str
    warnings: tuple[str, ...]


class LastStepOnly(LearningRateSGD):
    """SGD that waits for step `last`, so that one epoch gives the file's loss and one gradient."""

    def __init__(self, eta0, last):
        super().__init__(eta0, learning_rate="constant")
        self.last = last

    def update(self, g, weight, gradient, step):
        return g.Where(g.Less(step.count, self.last), weight, weight - step.rate * gradient)


def check(case):
    """Raise AssertionError, or whatever else escapes, unless the guarantees hold."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ConvergenceWarning)
        outcome = _check(case)
    return Verdict(outcome, tuple(str(warning.message) for warning in caught))


def _check(case):
    options = dict(case.options)
    if case.facts.constant_inputs:
        options["constant_inputs"] = case.facts.constant_inputs
    try:
        report = inspect_model(case.model, **options)
    except REFUSALS as error:
        report = error

    kind = OrtRegressor if case.facts.ending == "values" else OrtClassifier
    rule = LastStepOnly(case.rate, last=-(-len(case.y) // case.batch_size))
    options |= {"batch_size": case.batch_size, "max_iter": 1, "tol": None, "n_threads": 1}
    estimator = kind(case.model, learning_rate=rule, shuffle=False, **options)
    content = case.model.SerializeToString()
    try:
        estimator.fit(_given(case.X), case.y)
    except REFUSALS as error:
        if case.doubtful and re.search(r"\bX\b|input '\w+' could have its rows", str(error)):
            return DOUBTED
        if case.refusal is None:
            raise
        _check_refusal(case, error, report)
        return f"refused: {case.refusal}"
    assert case.refusal is None, f"fit went on, though {case.refusal}"
    assert case.model.SerializeToString() == content, "fit changed the caller's model"

    assert getattr(report, "trainable", False), f"fit trains, but inspect_model says: {report}"
    trained = set(estimator.trained_coef_)
    assert set(report.trained) == trained, f"inspect_model and fit differ on {trained}"
    assert set(case.kernels) <= trained, f"{set(case.kernels) - trained} did not train"

    start = widened(case.inference or case.model)
    expected = File(start, case.facts).epoch_loss(case.X, case.y, case.batch_size)
    assert np.isfinite(expected), "the case itself has no finite loss"
    limits = {"rtol": case.tolerance, "atol": case.tolerance / 100}
    assert_allclose(estimator.train_losses_[0], expected, **limits, err_msg="the first loss")
    saved = estimator.get_trained_onnx()
    _check_step(case, start, saved, trained)
    _check_predictions(case, estimator, saved)
    if case.defaults:
        estimator = kind(case.model, random_state=0, **options).fit(_given(case.X), case.y)
        _check_predictions(case, estimator, estimator.get_trained_onnx())
    return "trained"


def _given(X):
    return X if len(X) > 1 else next(iter(X.values()))


def names_a_cause(message, model):
    """Tell whether a message quotes a tensor or node, or names an operator or a parameter."""
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    names = {name for node in nodes for name in (node.name, *node.input, *node.output) if name}
    words = {node.op_type for node in nodes}
    words |= {name if "_" in name else f"{name}(?==)" for name in OrtRegressor().get_params()}
    quoted = any(repr(name) in message for name in names)
    return quoted or re.search(rf"\b({'|'.join(words)})\b", message) is not None


def _check_refusal(case, error, report):
    assert names_a_cause(str(error), case.model), f"the refusal names nothing: {error}"
    if case.refusal == UNEVEN_ROWS:
        assert getattr(report, "trainable", False), f"inspect_model says: {report}"
    elif isinstance(report, Exception):
        assert repr(report) == repr(error), f"inspect_model raises {report!r}, and fit {error!r}"
    else:
        assert not report.trainable, f"inspect_model says trainable, but fit says: {error}"


def _check_step(case, start, saved, trained):
    """Compare the step on the last batch with the slope of the file's loss on that batch."""
    stored = tensors(start), tensors(saved)
    before, after = ({name: to_array(each[name]) for name in sorted(trained)} for each in stored)
    quantizes = any("QuantizeLinear" in node.op_type for node in start.graph.node)
    if quantizes or any(array.dtype == np.float16 for array in after.values()):
        return  # Rounding hides the gradient.
    gradient = {name: (before[name].astype(float) - after[name]) / case.rate for name in before}
    rng = np.random.default_rng(0)
    noise = {name: rng.normal(size=array.shape) for name, array in before.items()}
    # The noise shows a gradient that is missing, which the step's own direction would not.
    length, spread = _norm(gradient), _norm(noise)
    direction = {name: gradient[name] / (length or 1) + noise[name] / spread for name in before}
    claimed = sum(np.vdot(gradient[name], direction[name]) for name in before)
    rows = slice((len(case.y) - 1) // case.batch_size * case.batch_size, None)

    def loss(shift):
        moved = {k: np.asarray(w + shift * direction[k], w.dtype) for k, w in before.items()}
        file = File(with_tensors(start, moved), case.facts)
        return file.losses(take(case.X, rows), case.y[rows]).mean()

    slopes = []
    for shift in (1e-3, 1e-4, 1e-2, 1e-5):  # A long one can cross a kink, and a short one rounds.
        slopes.append((loss(shift) - loss(-shift)) / (2 * shift))
        if abs(slopes[-1] - claimed) <= 0.01 * length + 1e-4:
            return
    raise AssertionError(f"the step implies a slope of {claimed}, but the file has {slopes}")


def _norm(arrays):
    return np.sqrt(sum(np.vdot(array, array) for array in arrays.values()))


def _check_predictions(case, estimator, saved):
    facts, y = case.facts, case.y
    wide = widened(saved)
    file = File(wide, facts)
    for rows in case.queries:
        X = take(case.X, rows)
        results, predicted = file.run(X), estimator.predict(_given(X))
        assert predicted.shape == y[rows].shape, f"predict gives the shape {predicted.shape}"
        if facts.ending == "values":
            actual, expected = predicted, results[facts.result].reshape(predicted.shape)
        else:
            actual, expected = estimator.predict_proba(_given(X)), file.predict_proba(X, y)
        assert actual.shape == expected.shape, f"predict_proba gives the shape {actual.shape}"
        margin = case.tolerance * max(1, np.abs(expected).max())
        name = "predict" if facts.ending == "values" else "predict_proba"
        assert_allclose(actual, expected, 0, margin, equal_nan=False, err_msg=name)
        if facts.label:
            labels = results[facts.label].reshape(predicted.shape)
            assert_array_equal(predicted, labels, err_msg="predict and the file's label")
        elif facts.ending != "values":
            _check_labels(estimator, file, predicted, expected, margin)
    if wide != saved:  # The file must also run in its own precision.
        narrow = File(saved, facts).run(X)[facts.result]
        assert narrow.shape == results[facts.result].shape
        assert np.isfinite(narrow).all(), "the saved file overflows"
    if case.whole_batches:
        _check_uneven_rows(case, estimator)


def _check_uneven_rows(case, estimator):
    try:
        estimator.predict(_given(take(case.X, slice(case.facts.batch + 1))))
    except REFUSALS as error:
        refusal = str(error)
    else:
        raise AssertionError(f"predict went on, though {UNEVEN_ROWS}")
    assert names_a_cause(refusal, case.model), f"the refusal names nothing: {refusal}"


def _check_labels(estimator, file, predicted, chances, margin):
    """Require the likeliest labels, or any of those that tie."""
    if predicted.shape == chances.shape:
        clear = np.abs(chances - 0.5) > margin
        assert_array_equal(predicted[clear], chances[clear] > 0.5, err_msg="predict and p > 0.5")
        return
    classes = np.sort(file.classes(chances.shape[-1]))
    assert_array_equal(estimator.classes_, classes, err_msg="classes_")
    chosen = (chances * (predicted[..., None] == classes)).sum(-1)
    assert_allclose(chosen, chances.max(-1), 0, margin, err_msg="predict and the argmax")
