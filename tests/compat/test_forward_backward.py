"""onnxcustom's `OrtGradientForwardBackwardOptimizer`, against NumPy and plain onnxruntime."""

import inspect
import logging
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import onnxtrain
from onnxtrain import compat
from onnxtrain.compat import LearningRateSGD, LearningRateSGDNesterov
from onnxtrain.compat import OrtGradientForwardBackwardOptimizer as Optimizer
from tests.support import normal, parse, require_extra, run

X, W, B, SHARES = normal(20, 3), normal(3, 1), normal(1), abs(normal(20)) + 1
Y = X @ np.float32([1, -2, 3]) + 1
LINEAR = parse("g (float[N,3] X) => (float[N,1] Y) { h = MatMul(X, w) Y = Add(h, b) }", w=W, b=B)


def arrays(state):
    return [value.numpy() for value in state]


def test_the_signature_is_onnxcustoms():
    parameters = inspect.signature(Optimizer).parameters.values()
    assert " ".join(f"{p.name}={p.default}" for p in list(parameters)[1:]) == (
        "weights_to_train=None loss_output_name=loss max_iter=100 "
        "training_optimizer_name=SGDOptimizer batch_size=10 learning_rate=SGD device=cpu "
        "warm_start=False verbose=0 validation_every=0.1 learning_loss=square_error "
        "enable_logging=False weight_name=None learning_penalty=None exc=True"
    )


@pytest.mark.parametrize("loss", ["square", "neglog"])
def test_steps_with_momentum_and_unscaled_sample_weights(loss):
    y = Y[:, None] if loss == "square" else (Y[:, None] > 0).astype(np.int64)

    def losses(z):
        return ((z - y) ** 2 / 2 if loss == "square" else np.logaddexp(0, z) - y * z).ravel()

    rows, theta, velocity, curve = np.c_[np.ones(20), X], np.r_[B[None], W], 0, []
    for _ in range(4):
        z = rows @ theta
        curve.append(np.mean(SHARES * losses(z)))
        residual = (z if loss == "square" else expit(z)) - y
        velocity = 0.9 * velocity - 0.1 * rows.T @ (SHARES[:, None] * residual) / 20
        theta = theta + velocity

    rule = LearningRateSGDNesterov(0.1, learning_rate="constant", nesterov=False)
    fitted = Optimizer(LINEAR, ["b", "w"], max_iter=4, batch_size=20, learning_rate=rule)
    fitted.set_params(warm_start=True, learning_loss=loss, weight_name="weight", validation_every=2)
    fitted.fit(X, y, SHARES[:, None], X, y)
    fitted = pickle.loads(pickle.dumps(fitted))
    for kind, expected in (("weight", theta), ("grad", velocity)):
        assert_allclose(np.vstack(arrays(fitted.get_state(kind))), expected, atol=1e-5)
    final = losses(rows @ theta)
    assert_allclose(fitted.train_losses_, curve, rtol=1e-5)
    assert_allclose(fitted.validation_losses_[1:], [final.mean()], rtol=1e-4)
    assert_allclose(fitted.losses(X, y, SHARES), SHARES * final, atol=1e-4)
    assert_allclose(fitted.score(X, y), -final.mean(), rtol=1e-4)
    assert_allclose(run(fitted.get_trained_onnx(), X)[0], rows @ theta, atol=1e-5)


def test_weights_are_redrawn_unless_warm_and_every_epoch_runs():
    still = Optimizer(LINEAR, learning_rate=1e-12)
    first, second = (still.fit(X, Y).trained_coef_["w"] for _ in range(2))
    assert (len(still.train_losses_), still.validation_losses_) == (100, None)
    assert min(abs(first - second).max(), abs(first - W).max()) > 0.01
    assert_allclose(still.set_params(warm_start=True).fit(X, Y).trained_coef_["w"], second)
    assert len(still.train_losses_) == 100
    np.random.seed(0)  # noqa: NPY002
    assert_array_equal(Optimizer(LINEAR, learning_rate=1e-12).fit(X, Y).trained_coef_["w"], first)


def test_set_state():
    optimizer = Optimizer(LINEAR, ["b", "w"], max_iter=1, batch_size=20, warm_start=True)
    for early in (optimizer.get_state, optimizer.get_trained_onnx, lambda: optimizer.set_state([])):
        with pytest.raises(AttributeError, match="Call fit first"):
            early()
    optimizer.set_state([None, B + 1, compat.numpy_to_ort_value(2 * W)], check_trained=False)
    expected = np.mean(((X @ (2 * W) + B + 1).ravel() - Y) ** 2) / 2
    assert_allclose(optimizer.fit(X, Y).train_losses_, [expected], rtol=1e-5)
    optimizer.set_state(optimizer.get_state(), zero=True)
    assert_allclose(optimizer.losses(X, Y), Y**2 / 2, rtol=1e-5)
    for state, message in [([B], "a value for each"), ([W, B], "shape"), ([B * np.nan, W], "NaN")]:
        with pytest.raises(ValueError, match=message):
            optimizer.set_state(state)
    with pytest.raises(ValueError, match="kind must be 'weight'"):
        optimizer.set_state([B, W], kind="grad")
    with pytest.raises(AttributeError, match="kind='grad'"):
        optimizer.get_state("grad")


def test_a_converted_classifier_with_its_own_labels():
    y = np.array(["no", "yes"])[(Y > 0).astype(int)]
    model = to_onnx(LogisticRegression().fit(X, y), X, target_opset=15, options={"zipmap": False})
    fitted = Optimizer(model, learning_loss="log", learning_rate=1.0, max_iter=20).fit(X, y)
    labels, chances = run(fitted.get_trained_onnx(), X)
    assert (labels == y).mean() > 0.9
    assert_allclose(fitted.losses(X[Y > 0], y[Y > 0]), -np.log(chances[Y > 0, 1]), atol=1e-5)


def test_divergence_raises_or_loses_a_search():
    with pytest.raises(compat.ConvergenceError) as raised:
        Optimizer(LINEAR, learning_rate=1e3).fit(X, Y)
    assert {onnxtrain.ConvergenceError, RuntimeError, ValueError} < set(raised.type.__mro__)
    quiet = Optimizer(LINEAR, learning_rate=1e3, exc=False, device=compat.get_ort_device("cpu"))
    with pytest.warns(compat.ConvergenceWarning, match="diverged"):
        quiet.fit(X, Y, X_val=X, y_val=Y)
    assert (len(quiet.train_losses_), len(quiet.validation_losses_)) == (100, 10)
    assert np.isnan([quiet.train_losses_[-1], quiet.score(X, Y)]).all()
    with pytest.raises(ValueError, match="NaN"):
        quiet.get_trained_onnx()
    with pytest.warns(UserWarning, match="non-finite|diverged"):
        search = GridSearchCV(quiet, {"learning_rate": [1e3, 0.3]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"learning_rate": 0.3}
    assert_allclose(search.best_estimator_.trained_coef_["w"].ravel(), [1, -2, 3], atol=0.01)


def test_logging_and_saved_graphs(tmp_path, caplog):
    optimizer = Optimizer(LINEAR, max_iter=2, enable_logging=True, learning_rate="SGDNesterov")
    assert optimizer.save_onnx_graph(bytes) == {"model_onnx": LINEAR.SerializeToString()}
    with caplog.at_level(logging.INFO, "onnxtrain"):
        optimizer.fit(X, Y)
    assert [record.args for record in caplog.records] == list(enumerate(optimizer.train_losses_, 1))
    saved = optimizer.save_onnx_graph(str(tmp_path), "a-", "-z")
    assert saved["step"] == str(tmp_path / "a-GradFBOptimizer-z.step.onnx")
    onnx.checker.check_model(step := onnx.load(saved["step"]), full_check=True)
    assert {"loss", "next.weight.w", "next.memory.velocity.b"} < {y.name for y in step.graph.output}
    with pytest.raises(FileNotFoundError):
        optimizer.save_onnx_graph(tmp_path / "absent")


@pytest.mark.parametrize(
    "parameter",
    [
        {"loss_output_name": "cost"},
        {"training_optimizer_name": "AdamOptimizer"},
        {"learning_rate": "auto"},
        {"learning_rate": LearningRateSGD(learning_rate="adaptive")},
        {"validation_every": 0},
        {"max_iter": 0},
    ],
)
def test_a_parameter_is_refused_by_name(parameter):
    with pytest.raises(ValueError, match=next(iter(parameter))):
        Optimizer(LINEAR, **parameter).fit(X, Y)


def test_plot_onnxs():
    require_extra("plot")
    from matplotlib.figure import Figure

    axes = Figure().subplots(1, 2)
    compat.plot_onnxs(LINEAR, compat.add_loss_output(LINEAR), ax=axes, title=["model", "loss"])
    levels = {text.get_text(): text.get_position()[1] for text in axes[0].texts if text.get_text()}
    assert levels == {"X": 0, "MatMul": 1, "Add": 2, "Y": 3}
    assert [each.get_title() for each in axes] == ["model", "loss"]
