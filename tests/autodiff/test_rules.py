import numpy as np
import pytest

from onnxtrain import OrtRegressor, UnsupportedModelError
from onnxtrain.autodiff import GradientNodeAttributeDefinition as Attribute
from onnxtrain.autodiff import GradientNodeDefinition as Node
from onnxtrain.autodiff import onnx_derivative, register_gradient, register_gradient_definition
from tests.autodiff.oracles import TARGET, X, assert_close, differences, results
from tests.support import normal, parse

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
QUICK_GELU = "g (float[N,3] x) => (float[N,3] y) { y = com.microsoft.QuickGelu<alpha=1.5>(x) }"
DY = normal(5, 3, seed=3)


def quick_gelu_gradient():
    return differences(lambda x: (DY * x / (1 + np.exp(-1.5 * x))).sum(), X)


def test_rule_for_an_operator_of_another_domain():
    @register_gradient("com.microsoft::QuickGelu")
    def quick_gelu(g, op, dy):
        gate = g.Sigmoid(op["alpha"] * op.input)
        return dy * (gate + op["alpha"] * op.output * (1 - gate))

    derivative = onnx_derivative(parse(HEADER + QUICK_GELU))
    assert_close(results(derivative, x=X, y_grad=DY)["x_grad"], quick_gelu_gradient())


def test_a_rule_takes_the_place_of_a_built_in_formula():
    register_gradient("com.microsoft::QuickGelu")(lambda g, op, dy: 3 * dy)
    derivative = onnx_derivative(parse(HEADER + QUICK_GELU))
    assert_close(results(derivative, x=X, y_grad=DY)["x_grad"], 3 * DY)


def test_the_estimator_uses_a_registered_rule():
    register_gradient("Round")(lambda g, op, dy: dy)
    w = normal(3, 2)
    model = parse("g (float[N,3] x) => (float[N,2] y) { p = MatMul(x, w) y = Round(p) }", w=w)
    trainer = OrtRegressor(model, learning_rate=0.1, max_iter=1).fit(X, TARGET)
    assert_close(trainer.trained_coef_["w"], w - 0.1 * X.T @ (np.round(X @ w) - TARGET) / 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((), TypeError, "Name the operators"),
        ((abs,), TypeError, "Name the operators"),
        (("QuickGelu",), ValueError, "not a standard operator"),
        (("org.pytorch.aten::ATen::embedding::",), ValueError, "'domain::Name'"),
    ],
)
def test_bad_operator_names(arguments, error, message):
    with pytest.raises(error, match=message):
        register_gradient(*arguments)


def test_definition_with_attributes_and_training_operators():
    # onnxruntime-training's classes are filled in after they are made.
    alpha = Attribute()
    alpha.name, alpha.value_json, alpha.dtype, alpha.is_tensor = (
        "value",
        "1.5",
        "IElemType(0)",
        True,
    )
    nodes = [
        Node("Constant", "", [], ["alpha"], [alpha]),
        Node("Mul", "", ["I(0)", "alpha"], ["scaled"]),
        Node("Sigmoid", "", ["scaled"], ["gate"]),
        Node("SigmoidGrad", "com.microsoft", ["scaled", "gate"], ["inner"]),
        Node("Add", "", ["gate", "inner"], ["slope"]),
        Node(
            "Einsum",
            "",
            ["GO(0)", "slope"],
            ["GI(0)"],
            [Attribute("equation", '"ij,ij->ij"', "string")],
        ),
    ]
    register_gradient_definition("com.microsoft::QuickGelu", nodes)
    alpha.value_json = "0"
    derivative = onnx_derivative(parse(HEADER + QUICK_GELU))
    assert_close(results(derivative, x=X, y_grad=DY)["x_grad"], quick_gelu_gradient())


def test_an_output_without_a_gradient_counts_as_zero():
    concat = Node("Concat", "", ["GO(1)", "GO(0)"], ["GI(0)"], [Attribute("axis", "0", "int")])
    register_gradient_definition("::Split", [concat])
    model = parse("g (float[4] x) => (float[2] y) { y, rest = Split<num_outputs=2>(x) }")
    found = results(onnx_derivative(model), x=normal(4), y_grad=np.float32([1, 2]))
    assert_close(found["x_grad"], [0, 0, 1, 2])


def test_a_gradient_that_the_definition_lacks_is_an_error():
    register_gradient_definition("Mul", [Node("Mul", "", ["GO(0)", "I(1)"], ["GI(0)"])])
    model = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Mul(a, b) }")
    with pytest.raises(UnsupportedModelError, match="with respect to its input 1"):
        onnx_derivative(model)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("Neg", "", ["G0(0)"], ["GI(0)"]), r"Neg reads \['G0\(0\)'\]"),
        (Node("Neg", "", ["GO(0)"], ["I(0)"]), "overwrites"),
        (Node("Neg", "", ["GO(0)"], ["dx"]), "has an output GI"),
        (Node("Negate", "", ["GO(0)"], ["GI(0)"]), "not a standard operator"),
        (Node("Neg", "", ["I(1)"], ["GI(0)"]), "which this node does not have"),
    ],
)
def test_bad_definitions(node, message):
    def differentiate():
        register_gradient_definition("com.microsoft::QuickGelu", [node])
        onnx_derivative(parse(HEADER + QUICK_GELU))

    with pytest.raises(ValueError, match=message):
        differentiate()
