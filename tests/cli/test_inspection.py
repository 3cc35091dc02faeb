import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from onnxtrain import OrtRegressor, UnsupportedModelError, inspect_model
from tests.cli.samples import LABELS, X
from tests.support import normal, parse


def two_layers(between):
    text = f"""g (float[N, 3] X) => (float[N, 2] Y) {{
        scaled = Mul(X, half)
        hidden = MatMul(scaled, A)
        {between}
        Y = MatMul(active, B)
    }}"""
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    return parse(header + text, half=np.float32(0.5), A=normal(3, 4), B=normal(4, 2))


def test_the_report_reads_well(succeed):
    onnx.save(two_layers("active = Relu(hidden)"), "model.onnx")
    assert succeed("inspect model.onnx --weights-to-train 1").out == (
        "Inputs\n  X  float32[N, 3]\n\n"
        "Outputs\n  Y  float32[N, 2]\n\n"
        "The loss reads\n  Y: plain numbers\n\n"
        "Weights to train (8 values)\n  B  [4, 2]\n\n"
        "Not trained\n"
        "  half: it is a single number, such as an epsilon or a scale\n"
        "  A: it is not selected\n\n"
        "Options, with memory under Adam (free sizes count as 128)\n"
        "  as given        8 values, 1 KiB and 1 KiB for each row\n"
        "  --adapter lora  104 values, 2 KiB and 1 KiB for each row\n\n"
        "The model can be trained.\n"
    )


@pytest.mark.parametrize(
    ("between", "blocked"),
    [("active = com.microsoft.Inverse(hidden)", "Inverse"), ("active = Sign(hidden)", "'A'")],
)
def test_what_blocks_the_gradient_is_reported(between, blocked):
    report = inspect_model(two_layers(between))
    assert [blocked in name for name in report.blocking] == [True]
    assert not report.trainable
    assert blocked in str(report)
    assert inspect_model(two_layers(between), "B").trainable


def test_the_report_agrees_with_a_fit():
    model = two_layers("active = Sign(hidden)")
    with pytest.raises(UnsupportedModelError):
        OrtRegressor(model).fit(X, X[:, :2])
    fitted = OrtRegressor(model, 1, learning_rate=0.1, max_iter=1).fit(X, X[:, :2])
    assert inspect_model(model, 1).trained == {k: w.shape for k, w in fitted.trained_coef_.items()}


def test_a_classifier_shows_its_classes():
    report = inspect_model(to_onnx(LogisticRegression().fit(X, LABELS), X))
    assert (report.classifies, report.classes) == (True, ["ant", "bee", "cat"])
    assert list(report.trained.values()) == [(3, 3), (3,)]
    assert report.outputs == {"output_label": "string[?]", "output_probability": "sequence of map"}


def test_a_tree_gets_a_report_and_no_error():
    report = inspect_model(to_onnx(DecisionTreeClassifier().fit(X, LABELS), X))
    assert not report.trainable
    assert "a tree's output is piecewise constant" in str(report)


def test_a_file_that_is_no_model_is_refused(fail):
    np.savez("data.npz", X=X)
    assert "not an ONNX model" in fail("inspect data.npz")
    with pytest.raises(TypeError, match="not LogisticRegression"):
        inspect_model(LogisticRegression())
