"""What must hold for any graph, tried on seeded random ones."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxtrain import LearningRateSGD, OrtRegressor
from onnxtrain.runtime import Session
from tests.backward.checking import check
from tests.estimator.random_graphs import WIDTH, as_function_of, random_graph, take_out
from tests.support import normal, run

SEEDS = [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 60))]
RATE = 0.0625


def rows(seed, dtype=np.float64):
    return (normal(5, WIDTH, seed=2 * seed + i, dtype=dtype) for i in range(2))


def one_step(model, names, X, y):
    rule = LearningRateSGD(RATE, learning_rate="constant")
    return OrtRegressor(model, names, learning_rate=rule, output="y").partial_fit(X, y)


def oracle_of(model):
    """The model on onnxruntime, without its rewrites."""
    return Session(model.SerializeToString(), optimize=False).run


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_match_finite_differences(seed):
    function, weights = as_function_of(*random_graph(seed))
    feeds = weights | {"X": next(rows(seed))}
    check(function, feeds, symbolic=seed % 2, oracle=oracle_of(function))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_training_step_follows_finite_differences_of_the_loss(seed):
    (model, names), (X, y) = random_graph(seed), rows(seed)
    function, weights = as_function_of(model, names)
    oracle = oracle_of(function)

    def loss(name, shift):
        (predicted,) = oracle(weights | {name: np.asarray(weights[name] + shift), "X": X})
        return ((predicted - y) ** 2).sum() / (2 * len(X))

    trained = one_step(model, names, X, y).trained_coef_
    for name, weight in weights.items():
        units = np.eye(weight.size).reshape(weight.size, *weight.shape)
        slopes = [(loss(name, 1e-6 * unit) - loss(name, -1e-6 * unit)) / 2e-6 for unit in units]
        gradient = np.ravel(weight - trained[name]) / RATE
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6, err_msg=name)


def stored_in_many_ways(model, names, rng):
    """The model, with each weight as raw bytes, as a list, in a node, or also as an input."""
    for name, tensor in take_out(model, names).items():
        array, way = numpy_helper.to_array(tensor), rng.integers(4)
        if rng.integers(2):
            tensor = helper.make_tensor(name, tensor.data_type, array.shape, array.ravel())
        if way == 0:
            model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
            continue
        model.graph.initializer.append(tensor)
        if way == 1:
            model.graph.input.append(
                helper.make_tensor_value_info(name, tensor.data_type, array.shape)
            )
    return model


def without_weights(model, names):
    """A copy of the model with the content of these tensors cleared, and that content."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    constants = [node.attribute[0].t for node in copy.graph.node if node.op_type == "Constant"]
    arrays = {}
    for tensor in (*copy.graph.initializer, *constants):
        if tensor.name in names:
            arrays[tensor.name] = numpy_helper.to_array(tensor)
            for field in ("raw_data", "float_data", "double_data"):
                tensor.ClearField(field)
    return copy, arrays


@pytest.mark.parametrize("seed", SEEDS)
def test_only_the_trained_weights_change_in_the_file(seed):
    rng, dtype = np.random.default_rng(seed), (np.float32, np.float64)[seed % 2]
    (model, names), (X, y) = random_graph(seed, dtype), rows(seed, dtype)
    model = stored_in_many_ways(model, names, rng)
    chosen = rng.choice(names, rng.integers(1, len(names) + 1), replace=False).tolist()
    estimator = one_step(model, chosen, X, y)
    trained = estimator.get_trained_onnx()

    (frame, before), (new_frame, after) = (without_weights(m, chosen) for m in (model, trained))
    assert new_frame == frame
    assert any((after[name] != before[name]).any() for name in chosen)
    for name in chosen:
        np.testing.assert_array_equal(after[name], estimator.trained_coef_[name], strict=True)
    np.testing.assert_allclose(run(trained, X)[0], estimator.predict(X), rtol=1e-4, atol=1e-5)
