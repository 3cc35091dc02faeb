"""Models and data whose sizes are not those that a graph was first built for, or cannot be told."""

import numpy as np
import onnx
import pytest
import skl2onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from onnxtrain import LearningRateSGD, OrtClassifier, OrtRegressor, UnsupportedModelError
from tests.support import normal, parse, run

SGD = {"learning_rate": LearningRateSGD(0.1, learning_rate="constant"), "max_iter": 1, "tol": None}
X = normal(8, 3)


@pytest.mark.parametrize(("vectorizer", "row"), [(TfidfVectorizer, ()), (CountVectorizer, (1,))])
def test_a_text_pipeline_from_skl2onnx_trains(vectorizer, row):
    texts = np.array(["Good fine day", "bad awful day", "good good", "an awful bad thing"], object)
    y = np.arange(4) % 2
    pipeline = make_pipeline(vectorizer(), LogisticRegression()).fit(texts, y)
    model = skl2onnx.to_onnx(
        pipeline,
        initial_types=[("text", StringTensorType([None, *row]))],
        options={vectorizer: {"locale": "C"}, LogisticRegression: {"zipmap": False}},
    )
    estimator = OrtClassifier(model, **SGD).fit(rows := texts.reshape(-1, *row), y)
    before = log_loss(y, pipeline.predict_proba(texts))
    assert estimator.train_losses_[0] == pytest.approx(before, rel=1e-5)
    saved = run(estimator.get_trained_onnx(), rows)[1]
    np.testing.assert_allclose(estimator.predict_proba(rows), saved, rtol=1e-5)
    assert log_loss(y, saved) < before


def test_validation_rows_of_another_length_go_through_frozen_layers():
    text = """g (float[N, T, 3] x) => (float[N, 1] y) {
        a = MatMul(x, A) t = Tanh(a) h = MatMul(t, W) y = ReduceMean<axes=[1], keepdims=0>(h) }"""
    model = parse(text, 17, A=normal(3, 50), W=normal(50, 1))
    estimator = OrtRegressor(model, ["W"], warm_start=True, **SGD)
    for length in (5, 7, 2):
        held, y = normal(6, length, 3), normal(6, 1)
        estimator.fit(normal(8, 5, 3), normal(8, 1), X_val=held, y_val=y)
        (saved,) = run(estimator.get_trained_onnx(), held)
        assert estimator.validation_losses_[-1] == pytest.approx(
            np.mean((saved - y) ** 2) / 2, 1e-5
        )


def test_a_step_is_exported_though_its_width_is_known_only_at_run_time(tmp_path):
    text = "g (float[N, 3] x) => (y) { h = MatMul(x, W) y = Compress<axis=1>(h, chosen) }"
    model, y = parse(text, W=normal(3, 3), chosen=[True, False, True]), normal(8, 2)
    estimator = OrtRegressor(model, **SGD).fit(X, y)
    estimator.export_training_step(tmp_path / "step.onnx")
    state = {"weight.W": np.zeros((3, 3), np.float32), "steps": np.array(0, np.int32)}
    feeds = {"input.x": X, "target": y, "rate": np.array(0, np.float32), **state}
    loss = run(onnx.load(tmp_path / "step.onnx"), **feeds)[0]
    (saved,) = run(estimator.get_trained_onnx(), X)
    assert loss == pytest.approx(np.sum((saved - y) ** 2) / 2 / 8, rel=1e-5)


def test_a_step_with_an_untyped_operator_is_refused_for_its_domain(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[N, 3] x) => (float[N, 1] y) { h = com.microsoft.Trilu(x) y = Gemm(h, W) }"""
    estimator = OrtRegressor(parse(text, W=normal(3, 1)), **SGD).fit(X, normal(8))
    with pytest.raises(UnsupportedModelError, match=r"operators of \['com.microsoft'\]"):
        estimator.export_training_step(tmp_path / "step.onnx")
