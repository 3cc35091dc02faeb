"""Losses added to models, against NumPy and scikit-learn."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.tree import DecisionTreeClassifier

from onnxtrain import UnsupportedModelError
from onnxtrain.autodiff import OrtGradientForwardBackward
from onnxtrain.utils import add_loss_output, get_onnx_opset, penalty_loss_onnx
from tests.support import normal, parse, run

X, Y, W, B = normal(12, 3), normal(12, 2), normal(3, 2), normal(2)
SHARES = abs(normal(12))
CLASSES = np.arange(12)[:, None]


def linear(activation="Identity", opset=21, ir_version=None, w=W, b=B):
    kind = "double" if w.dtype == np.float64 else "float"
    stored = f", {kind}[3,2] w, {kind}[2] b" if ir_version == 3 else ""
    text = f"""g ({kind}[N,3] X{stored}) => ({kind}[N,{len(b)}] Y) {{
        h = MatMul(X, w)  z = Add(h, b)  Y = {activation}(z) }}"""
    return parse(text, opset, ir_version, w=w, b=b)


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (11, 6), (13, 7), (21, 10)])
@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("squared_error", {}, np.square),
        ("l2", {}, np.square),
        ("absolute_error", {}, abs),
        ("l1", {}, abs),
        ("elastic", {"l1_weight": 0.1}, lambda d: 0.1 * abs(d) + 0.5 * d * d),
    ],
)
def test_regression_losses(name, options, formula, opset, ir_version):
    model = linear("Identity", opset, ir_version)
    onnx.helper.set_model_props(model, {"owner": "me"})
    before = model.SerializeToString()
    penalty = {"w": {"l1": 0.2, "l2": 0.3}, "b": 0.4}
    result = add_loss_output(model, name, weight_name="share", penalty=penalty, **options)
    onnx.checker.check_model(result, full_check=True)

    loss, predicted = run(result, X=X, label=Y, share=SHARES)
    expected = SHARES @ formula(X @ W + B - Y).sum(1)
    expected += 0.2 * abs(W).sum() + 0.3 * (W * W).sum() + 0.4 * B @ B
    assert_allclose(loss, [[expected]], rtol=1e-5)
    assert_allclose(predicted, X @ W + B, atol=1e-6)
    assert model.SerializeToString() == before
    assert (get_onnx_opset(result), result.ir_version) == (opset, ir_version)
    assert result.metadata_props == model.metadata_props
    assert result.graph.node[:3] == model.graph.node[:]


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["Softmax", "Identity", "Sigmoid"])
def test_log_loss_is_exact_at_huge_logits(activation, dtype, opset):
    x, w, b = (a.astype(dtype) for a in (X, 100 * W, B))
    result = add_loss_output(linear(activation, opset, w=w, b=b), "log")
    z, hot = (x @ w + b).astype(float), np.eye(2)[CLASSES.ravel() % 2]
    terms = np.logaddexp(0, z) - hot * z if activation == "Sigmoid" else -hot * log_softmax(z, 1)
    assert_allclose(run(result, x, CLASSES % 2)[0], terms.sum(), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_loss_has_its_gradient_at_zero_logits(dtype):
    model = linear("Sigmoid", w=np.zeros((3, 1), dtype), b=np.zeros(1, dtype))
    network = OrtGradientForwardBackward(add_loss_output(model, "log"), "w", outputs="loss")
    network.forward(X, CLASSES % 2, training=True)
    assert_allclose(network.backward([[1]])["w"].numpy(), X.T @ (0.5 - CLASSES % 2), atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("classifier", "dtype", "zipmap"),
    [
        (LogisticRegression(), np.float32, True),
        (LogisticRegression(), np.float32, False),
        (LogisticRegression(), np.float64, False),
        (MLPClassifier(hidden_layer_sizes=(4,), max_iter=3, random_state=0), np.float32, True),
    ],
)
def test_skl2onnx_classifiers(classifier, dtype, zipmap, n_classes):
    x, y = X.astype(dtype), CLASSES.ravel() % n_classes
    model = to_onnx(classifier.fit(x, y), x, options={"zipmap": zipmap}, target_opset=15)
    result = add_loss_output(model, "log")
    onnx.checker.check_model(result)
    loss, labels, _ = run(result, x, y[:, None])
    assert_allclose(loss, log_loss(y, classifier.predict_proba(x), normalize=False), rtol=1e-5)
    assert list(labels) == list(classifier.predict(x))
    assert result.graph.output[1].name == ("output_label" if zipmap else "predicted_label")
    assert result.producer_name == "skl2onnx"


@pytest.mark.parametrize("y", [Y[:, 0], Y], ids=["one target", "two targets"])
@pytest.mark.parametrize(
    "regressor", [LinearRegression(), MLPRegressor(hidden_layer_sizes=(4,), max_iter=3)]
)
def test_skl2onnx_regressors(regressor, y):
    model = to_onnx(regressor.fit(X, y), X, target_opset=12)
    result = add_loss_output(model, weight_name="share")
    residual = (regressor.predict(X) - y).reshape(12, -1)
    loss, _ = run(result, X, y.reshape(12, -1), SHARES)
    assert_allclose(loss, SHARES @ (residual**2).sum(1), rtol=1e-5)
    assert result.graph.node[: len(model.graph.node)] == model.graph.node[:]


def test_weights_in_attributes_can_be_penalized():
    regressor = LinearRegression().fit(X, Y[:, 0])
    model = to_onnx(regressor, X, target_opset=15)
    model = add_loss_output(model, penalty={"LinearRegressor.coefficients": 2})
    loss, _ = run(model, X, regressor.predict(X)[:, None])
    assert_allclose(loss, 2 * regressor.coef_ @ regressor.coef_, rtol=1e-5)


@pytest.mark.parametrize("index", [1, -1, "Z"])
def test_output_index(index):
    model = parse("g (float[N] X) => (float[N] Y, float[N] Z) { Y = Abs(X)  Z = Neg(X) }")
    result = add_loss_output(model, "l1", "cost", "truth", output_index=index)
    assert [output.name for output in result.graph.output] == ["cost", "Y", "Z"]
    assert_allclose(run(result, X=B, truth=B)[0], 2 * abs(B).sum(), rtol=1e-6)
    with pytest.raises(ValueError, match="output_index"):
        add_loss_output(model)


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("l2", Y[:1], "Reshape"),
        ("log", CLASSES[:1], "Reshape"),
        ("log", CLASSES, "Gather"),
        ("log", CLASSES % 2 * 2 - 1, "Gather"),
    ],
)
def test_labels_that_do_not_fit_fail(name, label, message):
    with pytest.raises(Exception, match=message):
        run(add_loss_output(linear(), name), X, label)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_name": "mse"}, "score_name must be"),
        ({"loss_name": "z"}, r"already has \['z'\]"),
        ({"label_name": "X"}, r"already has \['X'\]"),
        ({"weight_name": "label"}, "distinct"),
        ({"output_index": 1}, "not among"),
        ({"penalty": {"v": 1}}, "no float tensor 'v'"),
        ({"penalty": {"w": {"l3": 1}}}, "takes 'l1' and 'l2'"),
        ({"penalty": {"w": -1}}, "l2 of"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        add_loss_output(linear(), **options)


def test_a_tree_has_no_logits():
    tree = DecisionTreeClassifier().fit(X, CLASSES.ravel() % 2)
    with pytest.raises(UnsupportedModelError, match="TreeEnsemble"):
        add_loss_output(to_onnx(tree, X), "log")


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize(("l1", "l2"), [(0.5, None), (None, 2), (0.5, 2), (0, 0)])
def test_penalty_nodes(l1, l2, opset):
    taken = {name for node in penalty_loss_onnx("w", np.float32, l1, l2)[1] for name in node.output}
    tensors, nodes = penalty_loss_onnx("w", onnx.TensorProto.FLOAT, l1, l2, taken)
    assert not taken & {name for node in nodes for name in node.output}
    model = parse("g (float[3,2] w) => (float[1] p) {}", opset)
    model.graph.initializer.extend(tensors)
    model.graph.node.extend(nodes)
    model.graph.output[0].name = nodes[-1].output[0]
    expected = (l1 or 0) * abs(W).sum() + (l2 or 0) * (W * W).sum()
    assert_allclose(run(model, W)[0], [expected], rtol=1e-6)
