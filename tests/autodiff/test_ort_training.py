"""``autodiff="onnxruntime-training"`` against the built-in sweep."""

import re

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
)
from onnxtrain.backward import ort_training
from onnxtrain.runtime import ExecutionError
from tests.autodiff.oracles import TRAINING_BUILD, assert_close, network
from tests.backward import checking
from tests.backward.cases import CASES
from tests.support import normal, parse

X, Y = normal(50, 3), normal(50, 2)
IMAGES, TOKENS = normal(50, 1, 6, 6), np.random.default_rng(0).integers(-4, 4, (50, 5))
BINARY, THREE = X[:, 0] > Y[:, 0], np.argmax(X + Y[:, :1], axis=1)

CONVOLUTIONAL = parse(
    """g (float[N,1,6,6] x) => (float[N,3] y) {
        c = Conv<pads=[1,1,1,1]>(x, k, b) r = Relu(c) m = MaxPool<kernel_shape=[2,2]>(r)
        a = GlobalAveragePool(m) f = Flatten(a) z = Gemm<transB=1>(f, w) y = Softmax(z)
    }""",
    13,
    k=normal(2, 1, 3, 3),
    b=normal(2),
    w=normal(3, 2),
)
EMBEDDING = parse(
    """g (int64[N,5] x) => (float[N,2] y) {
        e = Gather(table, x) n = LayerNormalization(e, scale, shift) p = MatMul(n, w) a = Gelu(p)
        axes = Constant<value_ints=[1]>() y = ReduceMean<keepdims=0>(a, axes)
    }""",
    table=normal(4, 3),
    scale=normal(3),
    shift=normal(3, seed=1),
    w=normal(3, 2),
)
REGRESSION = ["squared_error", "absolute_error", "elastic_error", "huber", "epsilon_insensitive"]
CLASSIFICATION = ["log_loss", "hinge", "squared_hinge", "perceptron", "modified_huber"]
PROBLEMS = {
    **{loss: (OrtRegressor(network(), learning_loss=loss), X, Y) for loss in REGRESSION},
    **{
        loss: (OrtClassifier(MLPClassifier((4,), "logistic"), learning_loss=loss), X, THREE)
        for loss in CLASSIFICATION
    },
    "ridge in float64": (OrtRegressor(Ridge(), dtype="float64"), X, Y),
    "poisson": (OrtRegressor(PoissonRegressor()), X, np.abs(Y[:, 0])),
    "binary": (OrtClassifier(LogisticRegression()), X, BINARY),
    "multilabel": (OrtClassifier(MLPClassifier((4,))), X, Y > 0),
    "penalty": (
        OrtRegressor(
            MLPRegressor(hidden_layer_sizes=(4, 4)),
            learning_penalty=ElasticLearningPenalty(0.01, 0.01),
        ),
        X,
        Y,
    ),
    "convolutional": (OrtClassifier(CONVOLUTIONAL), IMAGES, THREE),
    "embedding": (OrtRegressor(EMBEDDING), TOKENS, TOKENS[:, :2] % 4),
}
RATES = [LearningRateSGD(0.05), LearningRateSGDNesterov(0.02), LearningRateAdam(0.01)]


@pytest.mark.skipif(TRAINING_BUILD, reason="the package is installed")
def test_without_the_package_the_error_says_how_to_get_it():
    with pytest.raises(
        ImportError, match="pip uninstall -y onnxruntime && pip install onnxruntime-tr"
    ):
        OrtRegressor(autodiff="onnxruntime-training").fit(X, Y)


@pytest.mark.ort_training
@pytest.mark.parametrize("rate", RATES, ids=lambda rate: type(rate).__name__)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_both_builders_give_the_same_weights(problem, rate):
    estimator, x, y = PROBLEMS[problem]
    settings = {"learning_rate": rate, "batch_size": 16, "max_iter": 5, "random_state": 0}
    ours, theirs = (
        clone(estimator).set_params(autodiff=autodiff, **settings).fit(x, y, np.linspace(0, 2, 50))
        for autodiff in ("builtin", "onnxruntime-training")
    )
    assert theirs.train_losses_[-1] < theirs.train_losses_[0]
    for name, expected in ours.trained_coef_.items():
        np.testing.assert_allclose(theirs.trained_coef_[name], expected, rtol=0, atol=1e-5)


@pytest.mark.ort_training
def test_log_loss_at_zero_and_at_extreme_logits():
    model = parse(
        "g (float[N,1] x) => (float[N,1] y) { z = MatMul(x, w) s = Add(z, b) y = Sigmoid(s) }",
        w=np.float32([[100]]),
        b=np.float32([0]),
    )
    trainer = OrtClassifier(model, learning_rate=1.0, max_iter=1, autodiff="onnxruntime-training")
    trainer.fit([[0.0], [2.0], [-2.0], [-2.0]], [1, 0, 0, 0])
    assert_close(trainer.trained_coef_["b"], [-np.mean([0.5 - 1, 1, 0, 0])])


@pytest.mark.ort_training
def test_an_operator_that_the_builder_gets_wrong_is_refused():
    text = """g (float[N,3] x) => (float[N,2] y) {
        p = MatMul(x, w) y, rest = Split<axis=1, num_outputs=2>(p)
    }"""
    with pytest.raises(UnsupportedModelError, match=r"(?s)Split node.*autodiff='builtin'"):
        OrtRegressor(parse(text, w=normal(3, 4)), autodiff="onnxruntime-training").fit(X, Y)


def runs_on_this_build(case):
    """Its forward kernels fail on empty matrices, and on a reduction that is left without axes."""
    filled = all(array.size for array in case.arrays().values())
    return case.opset <= 21 and filled and "noop_with_empty_axes" not in case.nodes


def operators(case):
    return set(re.findall(r"= *([A-Z]\w*)", case.nodes))


@pytest.mark.ort_training
@pytest.mark.parametrize("kind", sorted(ort_training.SUPPORTED))
def test_a_trusted_operator_is_right_or_fails_loudly(kind, monkeypatch):
    agreed = 0
    for case in (c for c in CASES if operators(c) == {kind} and runs_on_this_build(c)):
        model, feeds = case.model()
        seeds = [
            normal(*np.shape(y)) for y in (case.oracle or checking.float64_oracle(model))(feeds)
        ]
        _, expected = checking.differentiate(model, feeds, seeds, dtype=np.float32)
        with monkeypatch.context() as patch:
            patch.setattr(checking, "gradients", ort_training.ort_training_gradients)
            try:
                _, found = checking.differentiate(model, feeds, seeds, dtype=np.float32)
            except (UnsupportedModelError, ExecutionError):
                continue
        # NaN, as for the slope of x⁰ at 0, ends a fit with a ConvergenceError.
        if not any(np.isnan(gradient).any() for gradient in found.values()):
            for name, gradient in found.items():
                assert_close(gradient, expected[name], 1e-4)
            agreed += 1
    assert agreed
