"""Inputs that have no rows, or that have them on another axis."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.metrics import r2_score

from onnxtrain.cli import main
from tests.cli import samples
from tests.cli.samples import QUICK, X, columns_of, metrics_of
from tests.support import normal, parse, run

pytest.importorskip("pyarrow")

MODEL = """g (float[N,3] X, int64 sample_rate, bool[1] flip, float[3] scale) => (float[N,1] Y) {
    rate = Cast<to = 1>(sample_rate)
    scaled = Mul(X, scale)
    slowed = Div(scaled, rate)
    negated = Neg(slowed)
    chosen = Where(flip, negated, slowed)
    Y = MatMul(chosen, W)
}"""
CONSTANTS = "--constant sample_rate=2 --constant flip=True --constant scale=[1,0.5,2]"
FIT = f"fit model.onnx data.csv --target y -o out.onnx {QUICK}"
Y = X[:, 0] - X[:, 2]


@pytest.fixture(autouse=True)
def _files(_in_empty_folder):
    onnx.save(parse(MODEL, W=normal(3, 1)), "model.onnx")
    samples.table(y=Y)


def from_file(path, rate=2):
    constants = np.array(rate), np.array([True]), np.float32([1, 0.5, 2])
    return run(onnx.load(path), np.float32(X), *constants)[0][:, 0]


def predicted(outcome):
    return np.array(columns_of(outcome.out)["prediction"], float)


def test_constants_are_recorded_and_can_be_overruled(succeed):
    succeed(f"{FIT} {CONSTANTS}")
    expected = from_file("out.onnx")
    assert r2_score(Y, expected) > 0.8
    np.testing.assert_allclose(predicted(succeed("predict out.onnx data.csv")), expected, atol=1e-5)
    score = metrics_of(succeed("score out.onnx data.csv").out)
    assert score["r2"] == [pytest.approx(r2_score(Y, expected), 1e-4)]
    assert "sample_rate=2" in succeed("inspect out.onnx").out

    again = "fit out.onnx data.csv --target y -o again.onnx --learning-rate 0.01 --max-iter 1"
    succeed(f"{again} --head replace --task regression --constant sample_rate=4")
    found = predicted(succeed("predict again.onnx data.csv"))
    np.testing.assert_allclose(found, from_file("again.onnx", rate=4), atol=1e-5)


def test_every_command_takes_constants(succeed):
    found = predicted(succeed(f"predict model.onnx data.csv --ignore y {CONSTANTS}"))
    np.testing.assert_allclose(found, from_file("model.onnx"), atol=1e-5)
    assert "can be trained" in succeed(f"inspect model.onnx {CONSTANTS}").out
    succeed(f"export-step model.onnx data.csv --target y -o step.onnx {CONSTANTS}")
    assert Path("step.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--constant sample_rate=VALUE"),
        ("--constant sample_rate=2", "--constant"),
        (f"{CONSTANTS} --constant sample_rate=2.5", "--constant sample_rate must be int64"),
        (f"{CONSTANTS} --constant scale=[1,2]", "--constant scale must be float32 of shape [3]"),
        (f"{CONSTANTS} --constant flip=maybe", "--constant flip must be bool"),
        (f"{CONSTANTS} --constant sr=1", "--constant has 'sr', but the model's inputs are"),
    ],
)
def test_a_missing_or_wrong_constant_names_the_flag(fail, flags, message):
    assert message in fail(f"{FIT} {flags}")


@pytest.mark.parametrize("value", ["sr", "=1", "scale=[1,"])
def test_a_constant_that_cannot_be_parsed(value):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "model.onnx", "--constant", value])


def test_a_table_has_its_rows_first_wherever_the_model_has_them(succeed):
    text = """g (float[N,3] x, float[2,N,1] h) => (float[N,1] Y) {
        first = Gather(h, zero)
        product = MatMul(x, W)
        Y = Add(product, first)
    }"""
    onnx.save(parse(text, W=normal(3, 1), zero=np.int64(0)), "model.onnx")
    x, h = np.float32(X), normal(60, 2, 1)
    np.savez("data.npz", x=x, h=h, y=Y + h[:, 0, 0])
    succeed(FIT.replace(".csv", ".npz"))
    expected = run(onnx.load("out.onnx"), x, h.swapaxes(0, 1))[0][:, 0]
    assert r2_score(Y + h[:, 0, 0], expected) > 0.9
    np.testing.assert_allclose(predicted(succeed("predict out.onnx data.npz")), expected, atol=1e-5)
