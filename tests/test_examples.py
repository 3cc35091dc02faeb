"""Examples that train for long, at a small size."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from onnxtrain import LearningRateAdam, OrtClassifier
from tests.support import normal, parse

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_the_line_recognizer_trains_and_saves(tmp_path, monkeypatch, capsys):
    """To read well, it needs minutes."""
    pytest.importorskip("PIL")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "line_recognizer.py"))
    first, last = example["main"](n_lines=96, n_epochs=2).train_losses_
    assert last < 0.8 * first
    assert "Character error rate on unseen lines" in capsys.readouterr().out
    assert example["edit_distance"]("kitten", "sitting") == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_quantized_cnn_regains_half_of_what_it_lost(tmp_path, monkeypatch):
    """The example's quantization, on digits. Only a narrow network loses much by it there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "quantized_cnn.py"))
    images, labels = np.float32(load_digits().images[:, None] / 16), load_digits().target
    X, X_test, y, y_test = images[::2], images[1::2], labels[::2], labels[1::2]
    model = parse(
        """g (float[N,1,8,8] images) => (float[N,10] y) {
            a = Conv(images, w1, b1) b = Relu(a) c = Conv<strides=[2,2]>(b, w2, b2) d = Relu(c)
            e = Flatten(d) f = Gemm(e, w3, b3) y = Softmax(f) }""",
        w1=normal(2, 1, 3, 3, seed=3) / 2, b1=np.full(2, 0.1, "f"),
        w2=normal(3, 2, 4, 4, seed=3) / 6, b2=np.full(3, 0.1, "f"),
        w3=normal(12, 10, seed=3) / 5, b3=np.zeros(10, "f"),
    )  # fmt: skip
    options = {"batch_size": 32, "random_state": 0}
    trainer = OrtClassifier(model, learning_rate=LearningRateAdam(0.01), max_iter=30, **options)
    trainer.fit(X, y).save_trained_onnx("float.onnx")
    example["quantize"]("float.onnx", "before.onnx", X)
    trainer = OrtClassifier("before.onnx", train_quantized=True, max_iter=20, **options)
    trainer.fit(X, y).save_trained_onnx("after.onnx")
    plain, before, after = (
        example["accuracy"](f"{name}.onnx", X_test, y_test) for name in ("float", "before", "after")
    )
    assert plain - before >= 0.02
    assert after - before >= (plain - before) / 2
