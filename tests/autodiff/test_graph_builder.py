import onnx
import pytest

from onnxtrain.autodiff import GradientGraphBuilder
from tests.autodiff.oracles import (
    TARGET,
    X,
    assert_close,
    assert_gradients,
    backward,
    forward,
    names,
    native,
    network,
    network_with_loss,
    results,
)
from tests.support import run


def built(model, *arguments, builder=GradientGraphBuilder):
    builder = builder(model.SerializeToString(), *arguments)
    builder.build()
    return onnx.load_from_string(builder.get_model())


@pytest.mark.parametrize("y_names", [{"loss"}, {"loss", "Y"}])
def test_gradients_of_a_loss(y_names):
    model = built(network_with_loss(), y_names, {"b", "W", "h"}, "loss")
    assert names(model.graph.input) == ["X", "label"]
    found = results(model, X=X, label=TARGET)
    assert_close(found["Y"], forward())
    assert_gradients(found, backward(2 * (forward() - TARGET)), "Wbh")


def test_without_a_loss_the_seed_is_an_input():
    found = results(built(network(), ["Y"], ["b", "X"], ""), X=X, Y_grad=TARGET)
    assert_gradients(found, backward(TARGET), "bX")


def test_save(tmp_path):
    builder = GradientGraphBuilder(network().SerializeToString(), {"Y"}, {"W"}, "Y")
    with pytest.raises(RuntimeError, match="call build"):
        builder.get_model()
    builder.build()
    builder.save(tmp_path / "gradient.onnx")
    assert (tmp_path / "gradient.onnx").read_bytes() == builder.get_model()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(({"Y"}, set(), ""), "at least one"), (({"Y"}, {"W"}, "loss"), "not among y_names")],
)
def test_bad_names(arguments, message):
    with pytest.raises(ValueError, match=message):
        GradientGraphBuilder(network(), *arguments)


@pytest.mark.ort_training
def test_matches_the_class_of_onnxruntime_training():
    model = network()
    model.graph.node.append(onnx.helper.make_node("ReduceSum", ["Y"], ["loss"], keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("loss", 1, []))
    arguments = model, {"loss", "Y"}, {"W", "b", "V"}, "loss"
    theirs = built(*arguments, builder=native.GradientGraphBuilder)
    ours = results(built(*arguments), X=X)
    assert set(ours) == set(names(theirs.graph.output))
    for name, expected in zip(names(theirs.graph.output), run(theirs, X), strict=True):
        assert_close(ours[name], expected)
