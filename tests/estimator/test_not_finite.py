"""A fit never returns weights that give NaN, and a NaN is traced to its node."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.neural_network import MLPClassifier

from onnxtrain import (
    BaseLearningLoss,
    ConvergenceError,
    LearningRateSGD,
    NegLogLearningLoss,
    OrtClassifier,
    OrtRegressor,
)
from onnxtrain.training.trainer import LocalTrainer
from tests.support import normal, parse, run

ONE = np.ones((1, 1), np.float32)
X, W = normal(12, 3), normal(3, 3)
LABELS = np.arange(12) % 2
MASK = np.float32([0, 0, -np.inf])


def sgd(model, rate, estimator=OrtRegressor, **options):
    rule = LearningRateSGD(rate, learning_rate="constant")
    return estimator(model, learning_rate=rule, **{"max_iter": 1} | options)


def after_product(nodes, **weights):
    text = f"g (float[N,1] x) => (float[N,1] y) {{ h = MatMul(x, W)\n {nodes} }}"
    return parse(text, **{"W": ONE} | weights)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("nodes", "target", "kind"),
    [
        ("y = Log(h)", -2, "Log"),
        ("y = Sqrt(h)", -9, "Sqrt"),
        ("y = Reciprocal(h)", 2, "Reciprocal"),
        ("y = Exp(h)", 99, "Exp"),
        ("c = Constant<value_float = 1.5>()\n y = Pow(h, c)", -9, "Pow"),
        ("c = Constant<value_float = 1.0>()\n s = Add(h, c)\n y = Log(s)", -9, "Log"),
    ],
)
def test_a_last_step_out_of_the_domain_is_an_error(method, nodes, target, kind):
    estimator = sgd(after_product(nodes), 1)
    with pytest.raises(ConvergenceError, match=f"last weights, {kind} node that computes 'y'"):
        getattr(estimator, method)(ONE, [target])
    assert not hasattr(estimator, "trained_coef_")


def test_one_spoiled_row_among_many_is_found():
    text = "g (float[N,2] x) => (float[N,1] y) { h = MatMul(x, W)\n y = Log(h) }"
    rows, model = np.float32([[1, 0]] * 999 + [[0, 1]]), parse(text, W=np.float32([[1], [1]]))
    with pytest.raises(ConvergenceError, match="Log node"):
        sgd(model, 1, batch_size=1000).fit(rows, [0] * 999 + [-2000])


def test_a_last_step_that_overflows_a_deep_plain_model_is_an_error():
    layers = "\n".join(f"h{i + 1} = MatMul(h{i}, W{i})" for i in range(10))
    text = f"g (float[N,1] h0) => (float[N,1] h10) {{ {layers} }}"
    with pytest.raises(ConvergenceError, match="diverged"):
        sgd(parse(text, **{f"W{i}": ONE for i in range(10)}), 1).fit(ONE, [1e5])


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "epsilon_insensitive"])
def test_no_loss_hides_a_nan(loss):
    with pytest.raises(ConvergenceError, match="Log node"):
        sgd(after_product("y = Log(h)"), 2, learning_loss=loss).fit(ONE, [-2])


def test_a_plain_network_is_spared_the_extra_pass(monkeypatch):
    monkeypatch.delattr(LocalTrainer, "evaluate")
    estimator = sgd(MLPClassifier((4,)), 0.1, OrtClassifier).fit(X, LABELS).partial_fit(X, LABELS)
    assert len(estimator.train_losses_) == 2


def test_steps_that_leave_a_domain_get_the_advice_and_the_node():
    with pytest.raises(ConvergenceError, match=r"diverged.*Log node.*lower eta0"):
        sgd(after_product("y = Log(h)"), 1, max_iter=3).fit(ONE, [-2])


@pytest.mark.parametrize("rate", ["auto", 0.01])
@pytest.mark.parametrize(
    ("nodes", "finding"),
    [
        ("[root] y = Sqrt(h)", "Sqrt node 'root' gives NaN"),
        ("r = Relu(h)\n y = Log(r)", "Log node that computes 'y' gives infinity"),
        (
            "r = Relu(h)\n l = Log(r)\n y = Mul(r, l)",
            "Log node that computes 'l' gives infinity, which Mul node that computes 'y' turns",
        ),
        (
            "c = Constant<value_float = 2e-38>()\n a = Abs(h)\n s = Mul(a, c)\n [log] y = Log(s)",
            "the gradient at Log node 'log' gives infinity",
        ),
    ],
)
def test_a_nan_that_the_step_size_did_not_cause_names_its_node(rate, nodes, finding):
    rows = np.float32([[1]] * 30 + [[-1]])
    estimator = OrtRegressor(after_product(nodes), learning_rate=rate, batch_size=4, max_iter=2)
    with pytest.raises(ConvergenceError, match=finding) as caught:
        estimator.fit(rows, np.full(31, 3.0))
    assert "eta0" not in str(caught.value)


def masked_classifier(nodes="z = Where(seen, h, low)"):
    head = "g (float[N,3] x) => (float[N,3] p)"
    constants = {"M": MASK, "seen": MASK == 0, "low": MASK[2], "keep": np.exp(MASK)}
    used = {name: array for name, array in constants.items() if name in nodes}
    return parse(f"{head} {{ h = MatMul(x, W)\n {nodes}\n p = Softmax(z) }}", W=W, **used)


@pytest.mark.parametrize(
    "nodes",
    [
        "z = Add(h, M)",
        "z = Where(seen, h, low)",
        "z = Gemm(x, W, M)",
        "e = Exp(h)\n k = Mul(e, keep)\n z = Log(k)",
    ],
)
def test_a_masked_class_that_y_never_uses_takes_no_part(nodes):
    estimator = sgd(masked_classifier(nodes), 0.5, OrtClassifier, weights_to_train=["W"])
    estimator.fit(X, LABELS)
    p = softmax(X @ W + MASK, axis=1)
    np.testing.assert_allclose(estimator.train_losses_, -np.log(p[range(12), LABELS]).mean(), 1e-5)
    expected = W - 0.5 * X.T @ (p - np.eye(3)[LABELS]) / 12
    np.testing.assert_allclose(estimator.trained_coef_["W"], expected, atol=1e-6)
    after = softmax(X @ expected + MASK, axis=1)[range(12), LABELS]
    np.testing.assert_allclose(estimator.losses(X, LABELS), -np.log(after), 1e-4)


def test_a_mask_that_frozen_layers_compute_takes_no_part():
    text = """g (float[N,3] x) => (float[N,3] p) { a = MatMul(x, A) t = Tanh(a) h = MatMul(t, W)
        seen = Greater(x, bound) m = Where(seen, zero, low) z = Add(h, m) p = Softmax(z) }"""
    constants = {"bound": np.float32([-9, -9, 0]), "zero": MASK[0], "low": MASK[2]}
    model = parse(text, A=normal(3, 80), W=normal(80, 3) / 9, **constants)
    estimator = sgd(model, 0.1, OrtClassifier, weights_to_train=["W"]).fit(X, LABELS)
    expected = -np.log(run(model, X)[0][range(12), LABELS]).mean()
    np.testing.assert_allclose(estimator.train_losses_, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:The model makes its probabilities")
@pytest.mark.parametrize("loss", ["log_loss", NegLogLearningLoss("ovr"), "hinge"])
def test_a_masked_class_trains_under_auto(loss):
    estimator = OrtClassifier(masked_classifier(), learning_loss=loss, max_iter=5)
    estimator.fit(np.tile(X, (5, 1)), np.tile(LABELS, 5))
    assert estimator.train_losses_[-1] < estimator.train_losses_[0]
    (expected,) = run(estimator.get_trained_onnx(), X)
    assert np.isfinite(expected).all()
    assert not expected[:, 2].any()


def test_a_masked_class_that_y_uses_is_named():
    with pytest.raises(ConvergenceError, match="computes 'z' reads infinity from 'low'"):
        sgd(masked_classifier(), 0.5, OrtClassifier).fit(X, np.arange(12) % 3)


def test_a_nan_in_a_loss_of_ones_own_is_named():
    class RootLoss(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return g.Sqrt(predicted - expected)

    with pytest.raises(ConvergenceError, match="Sqrt in the loss or the penalty gives NaN"):
        sgd(after_product("y = Identity(h)"), 0.1, learning_loss=RootLoss()).fit(ONE, [2])


def test_a_root_of_a_relu_takes_the_step_of_its_live_rows():
    estimator = sgd(after_product("r = Relu(h)\n y = Sqrt(r)"), 0.1).fit([[4], [-1]], [1, 1])
    # Half of (√4 − 1) · 4/(2√4).
    np.testing.assert_allclose(estimator.trained_coef_["W"], [[1 - 0.1 * 0.5]])


def test_a_division_by_the_data_alone_needs_no_further_pass():
    nodes = "p = MatMul(x, w) n = ReduceSum(x, a1) y = Div(p, n)"
    model = parse(f"g (float[N, 2] x) => (y) {{ {nodes} }}", w=np.ones((2, 1), "f"), a1=[1])
    trainer = OrtRegressor(model, learning_rate=0.1).partial_fit(np.ones((4, 2)), np.zeros(4))
    assert not trainer._trainer.programs.fragile
