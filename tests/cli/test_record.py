"""The metadata entry that `fit` leaves in a model."""

import numpy as np
import onnx

from onnxtrain import OrtClassifier
from tests.support import normal, parse


def test_a_model_that_was_trained_further_in_python_gets_a_warning(succeed):
    X = normal(12, 2)
    logits = parse("g (float[N,2] X) => (float[N,2] Y) { Y = MatMul(X, w) }", w=normal(2, 2))
    onnx.save(logits, "model.onnx")
    np.savez("data.npz", X=X, y=np.where(X[:, 0] > 0, "cat", "dog"))
    succeed("fit model.onnx data.npz --target y -o pets.onnx --max-iter 2")
    assert "has changed" not in succeed("score pets.onnx data.npz").err

    further = OrtClassifier("pets.onnx", max_iter=2).fit(X, np.where(X[:, 1] > 0, "a", "b"))
    onnx.save(further.get_trained_onnx(), "letters.onnx")
    assert "has changed since fit saved it" in succeed("predict letters.onnx data.npz -o p.npz").err
