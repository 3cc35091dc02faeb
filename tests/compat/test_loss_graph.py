"""`OrtGradientOptimizer`, against PyTorch step by step and against plain onnxruntime."""

import inspect
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from onnxtrain import UnsupportedModelError, compat
from onnxtrain.compat import LearningRateSGD, OrtGradientOptimizer, add_loss_output
from onnxtrain.data.batches import Batches
from tests.support import normal, parse, require_extra, run

X, Y, SHARES = normal(11, 3), normal(11, 2), abs(normal(11)) + 0.5
LABELS = np.arange(11) % 2
WEIGHTS = {"v": normal(3, 4), "w": normal(4, 2), "b": normal(2)}
MLP = parse(
    """g (float[N,3] X) => (float[N,2] Y) {
        p = MatMul(X, v)  h = Tanh(p)  z = MatMul(h, w)  Y = Add(z, b) }""",
    15,
    **WEIGHTS,
)
SQUARE = add_loss_output(MLP)
CONSTANT = LearningRateSGD(0.1, learning_rate="constant")


@pytest.fixture
def torch():
    require_extra("torch")
    return pytest.importorskip("torch")


@pytest.fixture
def in_order(monkeypatch):
    monkeypatch.setattr(Batches, "order", lambda self, rng: self.dataset.order())


def follows(torch, fitted, weights, loss, data, rate=lambda epoch: 0.1):
    """Take the same steps on the summed loss in PyTorch: batches of 4, 4 and 3 rows."""
    params = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
    curve = np.zeros(fitted.max_iter)
    for epoch in range(fitted.max_iter):
        for batch in zip(*(torch.tensor(column).split(4) for column in data), strict=True):
            total = loss(*batch, **params)
            grads = torch.autograd.grad(total, list(params.values()))
            for param, grad in zip(params.values(), grads, strict=True):
                param.data -= rate(epoch) * grad / len(batch[0])
            curve[epoch] += total.item() / len(data[0])
    assert_allclose(fitted.train_losses_, curve, rtol=1e-4)
    for name, trained in fitted.get_state().items():
        assert_allclose(trained, params[name].detach(), atol=2e-5)
        assert abs(trained - weights[name]).max() > 1e-3


def test_the_signature_is_onnxcustoms():
    parameters = inspect.signature(OrtGradientOptimizer).parameters.values()
    assert " ".join(f"{p.name}={p.default}" for p in list(parameters)[2:]) == (
        "loss_output_name=loss max_iter=100 training_optimizer_name=SGDOptimizer batch_size=10 "
        "learning_rate=SGD device=cpu warm_start=False verbose=0 validation_every=0.1 "
        "saved_gradient=None sample_weight_name=weight"
    )


@pytest.mark.usefixtures("in_order")
@pytest.mark.parametrize("name", ["squared_error", "absolute_error", "elastic", "log"])
@pytest.mark.parametrize("extras", [False, True])
def test_each_step_follows_the_summed_loss(torch, name, extras):
    def loss(x, y, share, v, w, b):
        z = torch.tanh(x @ v) @ w + b
        if name == "log":
            rows = torch.nn.functional.cross_entropy(z, y, reduction="none")
        else:
            l1, l2 = {"squared_error": (0, 1), "absolute_error": (1, 0)}.get(name, (0.5, 0.5))
            rows = (l1 * (z - y).abs() + l2 * (z - y) ** 2).sum(1)
        penalty = 0.2 * w.abs().sum() + 0.3 * (w**2).sum() + 0.4 * b @ b
        return share @ rows + penalty if extras else rows.sum()

    options = {"weight_name": "weight", "penalty": {"w": {"l1": 0.2, "l2": 0.3}, "b": 0.4}}
    graph = add_loss_output(MLP, name, **(options if extras else {}))
    y = LABELS if name == "log" else Y
    fitted = OrtGradientOptimizer(
        graph, list(WEIGHTS), max_iter=3, batch_size=4, learning_rate=0.1, warm_start=True
    ).fit(X, y, SHARES if extras else None)
    follows(torch, fitted, WEIGHTS, loss, (X, y, SHARES), lambda epoch: 0.1 / (epoch + 1) ** 0.25)


@pytest.mark.usefixtures("in_order")
def test_a_written_loss_with_several_inputs_whose_rows_mix(torch):
    weights = {"w": normal(3, 2), "u": normal(2)}
    text = """g (float[N,2] high, float[N,3] a, float[N,1] s, float[N,2] c, float[N,2] low)
        => (float cost) {
        h = MatMul(a, w)  k = Mul(c, u)  z = Add(h, k)  p = Softmax<axis=0>(z)
        d = Sub(p, low)  e = Sub(high, z)  f = Mul(d, e)  q = Mul(f, f)  r = Mul(q, s)
        cost = ReduceSum<keepdims=0>(r) }"""

    def loss(a, c, low, high, s, w, u):
        z = a @ w + c * u
        return s @ (((z.softmax(0) - low) * (high - z)) ** 2).sum(1)

    c, low, high = (normal(11, 2, seed=seed) / 2 for seed in (1, 2, 3))
    fitted = OrtGradientOptimizer(
        parse(text, **weights), ["w", "u"], "cost", 3, "SGDOptimizer", 4, CONSTANT, warm_start=True
    ).set_params(sample_weight_name="s")
    fitted.fit({"a": X, "c": c}, {"low": low, "high": high}, SHARES)
    follows(torch, fitted, weights, loss, (X, c, low, high, SHARES))
    whole = fitted.set_params(warm_start=False).fit({"a": X, "c": c, "low": low}, high, SHARES)
    assert np.isfinite(whole.train_losses_).all()


def test_a_masked_class_trains():
    w, mask = normal(3, 3), np.float32([0, 0, -np.inf])
    text = "g (float[N,3] X) => (float[N,3] Y) { h = MatMul(X, w) z = Add(h, m) Y = Softmax(z) }"
    graph = add_loss_output(parse(text, w=w, m=mask), "log")
    fitted = OrtGradientOptimizer(graph, ["w"], max_iter=1, batch_size=11, warm_start=True)
    step = X.T @ (softmax(X @ w + mask, 1) - np.eye(3)[LABELS]) / 11
    assert_allclose(fitted.fit(X, LABELS).get_state()["w"], w - 0.01 * step, atol=1e-6)


def test_penalized_weights_are_drawn_at_random():
    graph = add_loss_output(MLP, penalty=dict.fromkeys(WEIGHTS, 0.01))
    fitted = OrtGradientOptimizer(graph, list(WEIGHTS), max_iter=1, learning_rate=1e-9).fit(X, Y)
    for name in "vw":
        assert fitted.trained_coef_[name].std() > 0.1
        assert abs(fitted.trained_coef_[name] - WEIGHTS[name]).max() > 0.1


def test_validation_the_trained_model_and_the_state():
    graph = add_loss_output(MLP, weight_name="third", penalty={"w": 0.5})
    before = graph.SerializeToString()
    fitted = OrtGradientOptimizer(graph, ["w", "b"], max_iter=6, validation_every=0.5)
    fitted.fit(X, Y, SHARES[:, None], X[:7], Y[:7], use_numpy=True)
    loss = run(fitted.get_trained_onnx(), X[:7], Y[:7], np.ones(7, np.float32))[0]
    assert (len(fitted.train_losses_), len(fitted.validation_losses_)) == (6, 2)
    assert_allclose(fitted.validation_losses_[-1], loss.item() / 7, rtol=1e-5)
    assert graph.SerializeToString() == before

    fitted = pickle.loads(pickle.dumps(fitted))
    fitted.set_state({"b": [1, 2]})
    fitted.get_state()["w"][:] = 0
    expected = np.tanh(X @ WEIGHTS["v"]) @ (w := fitted.get_state()["w"]) + [1, 2]
    assert w.all()
    assert_allclose(run(fitted.get_trained_onnx(model=MLP), X)[0], expected, atol=1e-5)

    fitted.set_params(warm_start=True, weights_to_train=["v"]).fit(X, Y, SHARES)
    stored = compat.get_train_initializer(fitted.get_trained_onnx())
    assert (list(fitted.get_state()), fitted.validation_losses_) == (["v"], [])
    assert_array_equal(stored["w"][0], w)
    with pytest.raises(ValueError, match=r"no weights .* among \['I0_v'"):
        fitted.get_trained_onnx(compat.onnx_rename_weights(pickle.loads(pickle.dumps(MLP))))


def test_the_saved_graphs_compute_the_step(tmp_path):
    path = tmp_path / "gradient.onnx"
    fitted = OrtGradientOptimizer(
        SQUARE, ["b"], max_iter=1, batch_size=11, warm_start=True, saved_gradient=path
    ).fit(X, Y)
    *_, predicted, gradient = run(onnx.load(path), X, Y)
    assert_allclose(gradient, 2 * (predicted - Y).sum(0), rtol=1e-5)
    feeds = {"input.X": X, "input.label": Y, "share": np.full((11, 1), 1 / 11, np.float32)}
    feeds |= {"weight.b": WEIGHTS["b"], "rate": np.array(0.01, np.float32)}
    _, after = run(onnx.load(f"{path}.training.onnx"), **feeds)
    assert_allclose(after, fitted.get_state()["b"], rtol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"model_onnx": MLP}, (), "loss_output_name='loss' is no float tensor"),
        ({"loss_output_name": "Y"}, (), "must be one number"),
        ({"weights_to_train": None}, (), "weights_to_train must list"),
        ({"weights_to_train": ["*"]}, (), "weights_to_train must list"),
        ({"training_optimizer_name": "AdamOptimizer"}, (), "training_optimizer_name"),
        ({"sample_weight_name": "s"}, (), "sample_weight_name='s'"),
        ({"validation_every": 2.5}, (), "validation_every"),
        ({}, (X, Y, SHARES), "sample_weight_name='weight'"),
        ({}, (X, Y[:, 0]), "y has 1 features, but the model expects 2"),
        ({}, (X, Y[:5]), "inconsistent numbers"),
        ({}, (X, {"other": Y}), r"y would feed \['other'\]"),
        ({}, (X, Y, None, X), "X_val and y_val"),
        ({"model_onnx": add_loss_output(MLP, "log")}, (X, LABELS / 2), "does not fit int64"),
    ],
)
def test_refusals(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        OrtGradientOptimizer(SQUARE, ["w"]).set_params(**parameters).fit(*arguments or (X, Y))


def test_a_built_in_batch_size_is_named():
    model = parse("g (float[10,3] X) => (float[10,2] Y) { Y = MatMul(X, w) }", w=normal(3, 2))
    with pytest.raises(UnsupportedModelError, match="takes 10 rows at a time, and not 1"):
        OrtGradientOptimizer(add_loss_output(model), ["w"]).fit(X, Y)
