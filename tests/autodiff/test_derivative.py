import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import UnsupportedModelError
from onnxtrain.autodiff import DerivativeOptions as Options
from onnxtrain.autodiff import lower_gradient_ops, onnx_derivative
from tests.autodiff.oracles import (
    TARGET,
    X,
    assert_close,
    assert_gradients,
    backward,
    differences,
    forward,
    names,
    network,
    network_with_loss,
    results,
)
from tests.support import normal, parse


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
def test_one_graph_serves_any_number_of_rows(opset):
    model = network(opset)
    before = model.SerializeToString()
    derivative = onnx_derivative(model)
    assert model.SerializeToString() == before
    assert names(derivative.graph.input) == ["X", "Y_grad", "W", "b", "V"]
    for rows in (1, 5):
        x, dy = X[:rows], TARGET[:rows]
        assert_gradients(results(derivative, X=x, Y_grad=dy), backward(dy, x), "XWbV")


def test_every_node_has_a_name_of_its_own():
    """onnxruntime 1.19 fuses each pair of Gathers, and names the results after them."""
    model = parse(
        """g (float[2, 3] X, float[2, 3] Z) => (float[3] Y) {
            a = Gather(X, zero) b = Gather(X, one) c = Gather(Z, zero) d = Gather(Z, one)
            p = Mul(a, b) q = Mul(c, d) Y = Add(p, q)
        }""",
        zero=0, one=1,
    )  # fmt: skip
    model.graph.node[4].name = "Gather"
    derivative = onnx_derivative(model, options=Options.KeepOutputs)
    kinds = {node.name: node.op_type for node in derivative.graph.node if node.name}
    assert len(kinds) == len(derivative.graph.node)
    assert kinds["Gather"] == "Mul"
    x, z, dy = normal(2, 3), normal(2, 3, seed=1), normal(3)
    found = results(derivative, X=x, Z=z, Y_grad=dy)
    assert_close(found["X_grad"], x[::-1] * dy)
    assert_close(found["Z_grad"], z[::-1] * dy)


def test_weights_can_be_fed():
    W = normal(3, 4, seed=7)
    found = results(onnx_derivative(network()), X=X, Y_grad=TARGET, W=W)
    assert_gradients(found, backward(TARGET, W=W), "XWbV")


@pytest.mark.parametrize(
    ("weights", "inputs", "wrt"), [([], None, "X"), (["V", "b"], [], "Vb"), ("W", "X", "XW")]
)
def test_selection(weights, inputs, wrt):
    derivative = onnx_derivative(network(), weights, inputs)
    assert_gradients(results(derivative, X=X, Y_grad=TARGET), backward(TARGET), wrt)


def test_keep_outputs_and_fill_grad():
    model = network()
    onnx.helper.set_model_props(model, {"author": "me"})
    derivative = onnx_derivative(model, options=Options.KeepOutputs | Options.FillGrad)
    found = results(derivative, X=X)
    assert_close(found["Y"], forward())
    assert_gradients(found, backward(np.ones((5, 2))), "XWbV")
    assert {"p", "z", "h"} <= {name for node in derivative.graph.node for name in node.output}
    assert derivative.metadata_props == model.metadata_props


def test_keep_yield_op():
    derivative = onnx_derivative(network(), options=Options.KeepYieldOp)
    (node,) = (node for node in derivative.graph.node if node.op_type == "YieldOp")
    assert (node.input, node.output) == (["Y"], ["Y_grad"])
    found = results(lower_gradient_ops(derivative), X=X, Y_grad=TARGET)
    assert_gradients(found, backward(TARGET), "XWbV")


def test_loss(tmp_path):
    path = tmp_path / "gradient.onnx"
    derivative = onnx_derivative(
        network_with_loss(), options=Options.Loss, loss="loss", label="label", path_name=path
    )
    assert onnx.load(path) == derivative
    found = results(derivative, X=X, label=TARGET)
    assert "Y" not in found
    assert_close(found["loss"], ((forward() - TARGET) ** 2).sum())
    assert_gradients(found, backward(2 * (forward() - TARGET)), "XWbV")


def test_several_outputs_add_up_and_integers_are_left_out():
    model = parse("""g (float[N] x, int64[N] n) => (float[N] a, float[N] b, int64[N] m) {
        a = Exp(x) b = Sin(a) m = Neg(n)
    }""")
    x, da, db = normal(3, 4)
    found = results(onnx_derivative(model), x=x, n=np.arange(4), a_grad=da, b_grad=db)
    assert_gradients(found, {"x": (da + db * np.cos(np.exp(x))) * np.exp(x)}, "x")


def test_equal_weights_stay_apart_and_settings_are_no_weights():
    text = """g (double[N,2] x) => (double[N,2] y) {
        c = Constant<value=double[2] {1, 1}>()
        p = Mul(x, a) q = Add(p, b) r = Mul(q, c) s = Pow(r, three) y = Clip(s, "", high)
    }"""
    ones = np.ones(2)
    model = parse(text, a=ones, b=ones, three=3.0, high=1e3, unused=ones)
    x = normal(4, 2, dtype=np.float64)
    found = results(onnx_derivative(model, inputs=[], options=Options.FillGrad), x=x)
    slope = 3 * (x + 1) ** 2
    expected = {"a": (slope * x).sum(0), "b": slope.sum(0), "c": (slope * (x + 1)).sum(0)}
    assert_gradients(found, expected, "abc")


def test_second_derivative():
    first = onnx_derivative(
        parse("g (float[N] x) => (float[N] y) { y = Sin(x) }"), options=Options.FillGrad
    )
    second = onnx_derivative(first, options=Options.FillGrad)
    assert_close(results(second, x=X[0])["x_grad"], -np.sin(X[0]))


def test_linear_regressor():
    regressor = LinearRegression().fit(X, TARGET[:, 0])
    dy = TARGET[:, 1:]
    found = results(onnx_derivative(to_onnx(regressor, X)), X=X, variable_grad=dy)
    expected = {
        "X": dy * regressor.coef_,
        "LinearRegressor.coefficients": dy.T @ X,
        "LinearRegressor.intercepts": dy.sum(0),
    }
    assert_gradients(found, expected, list(expected))


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_pipeline_that_ends_in_zipmap(classes):
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    pipeline.fit(X.astype(float), np.resize(list(classes), 5))
    dy = normal(5, len(classes))
    derivative = onnx_derivative(to_onnx(pipeline, X), options=Options.KeepOutputs)
    found = results(derivative, X=X, output_probability_grad=dy)
    assert list(found["output_label"]) == list(pipeline.predict(X))
    assert_close([row["a"] for row in found["output_probability"]], pipeline.predict_proba(X)[:, 0])

    def objective(x=X, coefficients=pipeline[-1].coef_):
        pipeline[-1].coef_ = coefficients
        return (pipeline.predict_proba(x) * dy).sum()

    assert_close(found["X_grad"], differences(objective, X))
    by_weights = differences(lambda w: objective(coefficients=w), pipeline[-1].coef_)
    assert_close(found["LinearClassifier.coefficients_grad"], by_weights)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": ["WW"]}, ValueError, r"no tensor 'WW'.*\['W'\]"),
        ({"weights": 3}, TypeError, "weights must be a name"),
        ({"weights": [], "inputs": []}, ValueError, "no float input or weight"),
        ({"options": "Loss"}, TypeError, "must be DerivativeOptions"),
        ({"options": Options.KeepYieldOp | Options.FillGrad}, ValueError, "KeepYieldOp"),
        ({"options": Options.Loss}, ValueError, "no tensor 'loss'"),
        ({"loss": "Y"}, ValueError, "needs options=DerivativeOptions.Loss"),
        ({"label": "y"}, ValueError, "label has"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        onnx_derivative(network(), **arguments)


def test_no_silent_zero():
    model = parse("g (float[2] x, float[2] u) => (float[2] y) { r = Round(u) y = Mul(x, r) }")
    assert names(onnx_derivative(model).graph.output) == ["x_grad"]
    with pytest.raises(ValueError, match=r"do not vary smoothly with \['u'\]"):
        onnx_derivative(model, inputs=["x", "u"])


def test_a_node_without_a_rule_is_named():
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
    with pytest.raises(UnsupportedModelError, match="my::Op node"):
        onnx_derivative(parse(header + "g (float[2] x) => (float[2] y) { y = my.Op(x) }"))


def test_a_name_in_use_is_refused():
    model = parse("g (float[2] x, float[2] y_grad) => (float[2] y) { y = Mul(x, y_grad) }")
    with pytest.raises(ValueError, match="'y_grad' is already in use"):
        onnx_derivative(model)
