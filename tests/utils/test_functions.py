"""The stand-alone graphs, against their formulas in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import huber, kl_div, log_softmax

from onnxtrain.utils import function_onnx_graph, get_onnx_opset, get_supported_functions
from tests.support import normal, run

A, B, G = (normal(4, 3, seed=seed, dtype=float) for seed in range(3))
HOT = np.eye(3)[[0, 2, 1, 2]]
SHARES = np.array([0.5, 0, 2, 1])
ALPHA, BETA = np.array([-0.3]), np.array([0.8])
Z = ALPHA * A + BETA * G


def elastic(w):
    return 0.1 * abs(w).sum() + 0.2 * (w * w).sum()


STRENGTHS = {"l1_weight": 0.1, "l2_weight": 0.2}
# Options, inputs and outputs.
PLAIN = {
    "axpy": ({}, [A, B, ALPHA], [ALPHA * A + B]),
    "axpyw": ({}, [A, B, G, ALPHA, BETA], [B + Z, Z]),
    "axpyw2": ({}, [A, B, G, ALPHA, BETA], [B + ALPHA * A + BETA * Z, Z]),
    "copy": ({}, [A], [A]),
    "zero": ({}, [np.array([np.inf, 1])], [np.zeros(2)]),
    "linear_regression": ({}, [A, B.T, SHARES], [A @ B.T + SHARES]),
    "square_error": ({}, [A, B], [[((A - B) ** 2).sum()]]),
    "grad_square_error": ({}, [A, B], [2 * (B - A)]),
    "n_penalty_elastic_error": (
        {**STRENGTHS, "n_tensors": 2},
        [BETA, A, SHARES],
        [BETA + elastic(A) + elastic(SHARES)],
    ),
    "grad_penalty_elastic_error": (STRENGTHS, [A], [[elastic(A)], 0.1 * np.sign(A) + 0.4 * A]),
    "update_penalty_elastic_error": (
        {"l1": 0.5, "l2": 0.1},
        [A],
        [np.sign(A) * np.maximum(0.8 * abs(A) - 0.5, 0)],
    ),
}
# Options, targets, and the loss of each element of the prediction.
LOSSES = {
    "grad_loss_square_error": ({}, A, lambda z: (z - A) ** 2),
    "grad_loss_absolute_error": ({"multiply": 3}, A, lambda z: 3 * abs(z - A)),
    "grad_loss_elastic_error": (STRENGTHS, A, lambda z: 0.1 * abs(z - A) + 0.2 * (z - A) ** 2),
    "grad_loss_huber_error": ({"delta": 0.7}, A, lambda z: huber(0.7, z - A)),
    "grad_loss_epsilon_insensitive_error": ({}, A, lambda z: np.maximum(abs(z - A) - 0.1, 0)),
    "grad_loss_poisson_error": ({}, abs(A), lambda z: kl_div(abs(A), np.exp(z))),
    "grad_loss_hinge_error": ({}, HOT, lambda z: np.maximum(1 - (2 * HOT - 1) * z, 0)),
    "grad_sigmoid_neg_log_loss_error": (
        {},
        HOT.astype(int),
        lambda z: np.logaddexp(0, z) - HOT * z,
    ),
    "grad_softmax_neg_log_loss_error": ({}, HOT.astype(int), lambda z: -HOT * log_softmax(z, 1)),
}
SETTINGS = [
    (11, np.float32),
    (13, np.float32),
    (13, np.float64),
    (None, np.float32),
    (None, np.float64),
]


def call(model, dtype, inputs):
    return run(model, *(x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs))


def test_every_function_has_a_case():
    functions = get_supported_functions()
    assert functions.keys() == PLAIN.keys() | LOSSES.keys()
    assert functions["axpy"](target_opset=15) == function_onnx_graph("axpy", 15)


@pytest.mark.parametrize(("opset", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", PLAIN)
def test_values(name, opset, dtype):
    options, inputs, expected = PLAIN[name]
    model = function_onnx_graph(name, opset, dtype, **options)
    assert get_onnx_opset(model) == (opset or 21)
    for found, wanted in zip(call(model, dtype, inputs), expected, strict=True):
        assert_allclose(found, np.asarray(wanted, dtype), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("opset", "dtype"), SETTINGS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_their_gradients(name, weighted, opset, dtype):
    options, target, formula = LOSSES[name]
    model = function_onnx_graph(name, opset, dtype, "weight" if weighted else None, **options)
    loss, gradient = call(model, dtype, [target, B, SHARES] if weighted else [target, B])

    def total(z):
        return (formula(z).sum(1) * (SHARES if weighted else 1)).sum()

    nudges = 1e-6 * np.eye(B.size).reshape(-1, *B.shape)
    slopes = [(total(B + nudge) - total(B - nudge)) / 2e-6 for nudge in nudges]
    assert_allclose(loss, [total(B)], rtol=1e-5)
    assert_allclose(gradient, np.reshape(slopes, B.shape), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "saxpy"}, "Unknown function"),
        ({"name": "axpy", "weight_name": "w"}, "'axpy' .*weight_name"),
        ({"name": "axpy", "dtype": int}, "float type"),
        ({"name": "axpy", "target_opset": 3}, "opset must be"),
        ({"name": "grad_loss_huber_error", "target_opset": 9}, "cannot be written at opset 9"),
        ({"name": "zero", "target_opset": 7}, "Expand node"),
        ({"name": "square_error", "weight_name": "X1"}, "already taken"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function_onnx_graph(**arguments)
