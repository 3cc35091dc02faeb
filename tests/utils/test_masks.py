"""Losses in exported graphs, where the model masks a class to −∞."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax

from onnxtrain.utils import add_loss_output, function_onnx_graph
from tests.support import normal, parse, run

X, W = normal(6, 2), normal(2, 3)
MASK = np.float32([0, -np.inf, 0])
LABELS = np.array([[0], [2], [2], [0], [0], [2]])
HOT = np.eye(3, dtype=np.int64)[LABELS.ravel()]
Z = X @ W + MASK


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("activation", ["Softmax", "Identity", "Sigmoid"])
@pytest.mark.parametrize("fed", [False, True])
def test_an_unused_masked_class_costs_nothing(fed, activation, opset):
    text = f"""g (float[N,2] X {", float[3] mask" * fed}) => (float[N,3] Y) {{
        h = MatMul(X, w)  z = Add(h, mask)  Y = {activation}(z) }}"""
    stored, given = ({}, {"mask": MASK}) if fed else ({"mask": MASK}, {})
    model = add_loss_output(parse(text, opset, w=W, **stored), "log")
    if activation == "Sigmoid":
        expected = np.logaddexp(0, Z).sum() - Z[HOT == 1].sum()
    else:
        expected = -log_softmax(Z, 1)[HOT == 1].sum()
    assert_allclose(run(model, X=X, label=LABELS, **given)[0], expected, rtol=1e-5)
    assert run(model, X=X, label=np.ones_like(LABELS), **given)[0] == np.inf


@pytest.mark.parametrize(
    ("name", "losses", "mean"),
    [
        ("grad_softmax_neg_log_loss_error", np.log(np.exp(Z).sum(1)), softmax(Z, 1)),
        ("grad_sigmoid_neg_log_loss_error", np.logaddexp(0, Z), expit(Z)),
        ("grad_loss_poisson_error", np.exp(Z) - HOT, np.exp(Z)),
    ],
)
def test_stand_alone_losses_take_masked_scores(name, losses, mean):
    expected = HOT.astype(np.float32) if "poisson" in name else HOT
    loss, gradient = run(function_onnx_graph(name), expected, Z)
    assert_allclose(loss, losses.sum() - Z[HOT == 1].sum(), rtol=1e-5)
    assert_allclose(gradient, mean - HOT, atol=1e-5)
