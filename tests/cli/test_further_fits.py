"""What a further `fit` takes from a model's record: the target, the labels and the loss."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

from onnxtrain import OrtClassifier, OrtRegressor
from tests.cli import samples
from tests.cli.samples import LABELS, QUICK, X, columns_of, metrics_of
from tests.support import normal, parse, run

pytest.importorskip("pyarrow")
FIRST = f"fit model.onnx data.csv --target y -o first.onnx {QUICK}"
AGAIN = f"fit first.onnx data.csv -o again.onnx {QUICK} --validation-fraction 0"
POSITIVE = np.exp(X[:, 0] / 2 + normal(60, seed=3) / 4)


def entry_of(path):
    return json.loads(onnx.load(path).metadata_props[0].value)


def test_the_target_is_that_of_the_last_fit(succeed, fail):
    samples.linear()
    samples.table(y=LABELS)
    assert "does not record its target" in fail(FIRST.replace("--target y", ""))
    succeed(FIRST)
    succeed(f"{AGAIN} --target y")
    named = Path("again.onnx").read_bytes()
    succeed(AGAIN)
    assert Path("again.onnx").read_bytes() == named


@pytest.mark.parametrize(
    "labels_are_in", ["the record", "the graph", pytest.param("neither", marks=pytest.mark.slow)]
)
def test_a_label_that_appears_later_extends_the_head(succeed, fail, labels_are_in):
    y = X.argmax(1) if labels_are_in == "neither" else LABELS
    new = y.max() if labels_are_in == "neither" else "ant"
    old = y != new
    if labels_are_in == "the graph":
        fitted = OrtClassifier(LogisticRegression(), learning_rate=0.1).fit(X[old], y[old])
        onnx.save(fitted.get_trained_onnx(), "model.onnx")
    else:
        samples.linear(width=2)
    samples.table(rows=old, y=y)
    succeed(f"{FIRST} --task classification")
    samples.table(y=y)
    assert "--head extend" in fail(AGAIN)
    succeed(
        f"fit first.onnx data.csv -o again.onnx {QUICK} --head extend --validation-data data.csv"
    )
    found = columns_of(succeed("predict again.onnx data.csv --probabilities").out)
    assert np.mean(found["prediction"] == y.astype(str)) > 0.85
    assert np.float32(found[f"probability_{new}"])[~old].mean() > 0.6
    accuracy = metrics_of(succeed("score again.onnx data.csv").out)["accuracy"]
    assert accuracy == [pytest.approx(np.mean(found["prediction"] == y.astype(str)), 1e-5)]


def test_python_and_the_command_line_agree_on_the_order_of_added_labels(succeed):
    y = X.argmax(1)
    samples.linear(width=2)
    samples.table(rows=y > 0, y=y)
    succeed(f"{FIRST} --task classification")
    samples.table(y=y)
    succeed(f"{AGAIN} --head extend")
    assert entry_of("again.onnx")["labels"] == [1, 2, 0]
    expected = np.array([1, 2, 0])[run(onnx.load("again.onnx"), X)[0].argmax(1)]
    trainer = OrtClassifier("again.onnx", learning_rate=1e-30, max_iter=1).fit(X, y)
    np.testing.assert_array_equal(trainer.predict(X), expected)
    accuracy = metrics_of(succeed("score again.onnx data.csv").out)["accuracy"]
    assert accuracy == [pytest.approx(np.mean(expected == y), 1e-5)]


@pytest.mark.parametrize(
    ("loss", "ending", "oracle"),
    [
        ("quantile:quantile=0.9", "Identity", lambda y, p: mean_pinball_loss(y, p, alpha=0.9)),
        ("tweedie:power=1.5", "Exp", lambda y, p: mean_tweedie_deviance(y, p, power=1.5) / 2),
        ("gamma", "Exp", lambda y, p: mean_tweedie_deviance(y, p, power=2) / 2),
    ],
)
def test_a_loss_lasts_through_further_fits(succeed, loss, ending, oracle):
    samples.linear(width=1, ending=ending)
    samples.table(y=POSITIVE)
    succeed(f"{FIRST} --learning-loss {loss}")
    again = succeed(AGAIN)
    assert entry_of("again.onnx")["learning_loss"] == entry_of("first.onnx")["learning_loss"]
    predicted = run(onnx.load("again.onnx"), X)[0][:, 0]
    expected = pytest.approx(oracle(POSITIVE, predicted), 1e-3)
    assert metrics_of(again.out)["loss"][1] == expected
    assert metrics_of(succeed("score again.onnx data.csv").out)["loss"] == [expected]
    found = columns_of(succeed("predict again.onnx data.csv").out)["prediction"]
    np.testing.assert_allclose(np.float32(found), predicted, 1e-4, 1e-6)


@pytest.mark.slow
def test_a_quantile_from_python_stays_one(succeed):
    model = QuantileRegressor(quantile=0.9, alpha=0)
    fitted = OrtRegressor(model, learning_rate=0.1, max_iter=2).fit(X, POSITIVE)
    onnx.save(fitted.get_trained_onnx(), "first.onnx")
    samples.table(y=POSITIVE)
    succeed(f"{AGAIN} --target y")
    assert np.mean(run(onnx.load("again.onnx"), X)[0][:, 0] > POSITIVE) > 0.8
    assert "quantile=0.9" in succeed("inspect again.onnx").out


@pytest.mark.filterwarnings("always")
def test_a_warning_is_printed_once(succeed):
    text = """g (float[?, ?, 3] X) => (float[?, 1] Y) {
        mean = ReduceMean<keepdims = 0>(X, axis)
        Y = MatMul(mean, W)
    }"""
    onnx.save(parse(text, W=normal(3, 1), axis=np.array([0])), "model.onnx")
    np.savez("data.npz", X=normal(20, 4, 3), y=normal(20))
    assert succeed(FIRST.replace(".csv", ".npz")).err.count("warning: ") == 1
