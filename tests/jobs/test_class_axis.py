"""Where the shape of y leaves it open which axis or column is which class."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from onnxtrain import OrtClassifier, OrtGradientForwardBackwardOptimizer
from tests.support import normal, parse, run

#: Graphs from [N, 3, 5] to [N, 5, 5], with the axis of their classes.
LAYOUTS = {
    "z = Conv(x, w)": 1,
    "c = Conv(x, w) z = Transpose<perm=[0, 2, 1]>(c)": 2,
    "c = Conv<pads=[0, 1]>(x, w) z = Slice(c, zero, five, two)": 1,
    "c = Conv(x, w) u = Unsqueeze(c, two) z = ReduceMax<keepdims=0>(u, two)": 1,
    "c = Conv(x, w) u = Unsqueeze(c, two) t = Tanh(u) z = Squeeze(t, two)": 1,
    "t = Transpose<perm=[0, 2, 1]>(x) z = MatMul(t, right)": 2,
    "c = Conv(x, w) z = LayerNormalization<axis=1>(c, square)": 1,
    "c = Conv(x, w) h = Slice(c, zero, two, one) t = Slice(c, two, five, one)"
    " z = Concat<axis=1>(t, h)": 1,
    "c = Conv(x, w) s = Shape(c) r = Reshape(c, groups) n = InstanceNormalization(r, unit, unit)"
    " z = Reshape(n, s)": 1,
    "m = ReduceMean(x, one) gate = MatMul(m, square) c = Conv(x, w) z = Mul(gate, c)": 1,
}
#: Graphs that do not show their layout, or show both.
UNCLEAR = [
    "z = MatMul(left, x)",
    "c = Conv(x, w) z = MatMul(stacked, c)",
    "c = Conv(x, w) t = Transpose<perm=[0, 2, 1]>(c) z = Add(c, t)",
    "c = Conv(x, w) d = MatMul(c, square) z = MaxPool<kernel_shape=[1]>(d)",
]
X, LABELS = normal(20, 3, 5), np.arange(100).reshape(20, 5) % 3
STILL = {"learning_rate": 1e-9, "max_iter": 1}


def network(nodes):
    tensors = {"w": normal(5, 3, 1), "left": normal(5, 3), "right": normal(3, 5)}
    tensors |= {"square": normal(5, 5), "stacked": normal(1, 5, 5), "unit": normal(1)}
    tensors |= {"zero": [0], "one": [1], "five": [5], "two": [2], "groups": [0, 1, -1]}
    used = {name: tensors[name] for name in re.findall(r"\w+", nodes) if name in tensors}
    return parse(f"net (float[N, 3, 5] x) => (float[N, 5, 5] z) {{ {nodes} }}", **used)


@pytest.mark.parametrize(("nodes", "axis"), LAYOUTS.items())
def test_with_as_many_positions_as_classes_the_last_layer_tells_them_apart(nodes, axis):
    (scores,) = run(model := network(nodes), X)
    logs = np.moveaxis(log_softmax(scores, axis), axis, -1)
    jobs = [(LABELS, "auto"), (softmax(normal(20, 5, 5), -1), "auto"), ([[1, 2]] * 20, "ctc")]
    for y, loss in jobs:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A row's scores")
            trainer = OrtClassifier(model, learning_loss=loss, **STILL).fit(X, y)
        np.testing.assert_allclose(trainer.predict_log_proba(X), logs, atol=1e-5)


@pytest.mark.parametrize(("nodes", "axis"), LAYOUTS.items())
def test_an_embedding_is_the_mean_over_the_positions(nodes, axis):
    mean = run(model := network(nodes), X)[0].mean(3 - axis)
    trainer = OrtGradientForwardBackwardOptimizer(model, learning_loss="contrastive", **STILL)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A row of")
        trainer.fit(X, X)
    np.testing.assert_allclose(trainer.transform(X), normalize(mean), atol=1e-4)


@pytest.mark.parametrize("nodes", UNCLEAR)
def test_a_head_warns_of_a_guess(nodes):
    with pytest.warns(UserWarning, match=r"\[5, 5\].*which axis holds the features. The last"):
        OrtClassifier(network(nodes), head="append", **STILL).fit(X, LABELS[:, 0])


@pytest.mark.parametrize("nodes", UNCLEAR)
@pytest.mark.parametrize(("y", "loss"), [(LABELS, "auto"), ([[1, 2]] * 20, "ctc")])
def test_a_guess_warns_and_a_softmax_settles_it(y, loss, nodes):
    with pytest.warns(UserWarning, match=r"\[5, 5\].*which axis holds the classes. The last"):
        OrtClassifier(network(nodes), learning_loss=loss, **STILL).fit(X, y)
    model = network(nodes.replace("z =", "s =") + " z = Softmax<axis=1>(s)")
    trainer = OrtClassifier(model, learning_loss=loss, **STILL).fit(X, y)
    np.testing.assert_allclose(trainer.predict_proba(X), run(model, X)[0].swapaxes(1, 2), atol=1e-5)


def test_new_labels_may_make_the_classes_as_many_as_the_positions():
    text = "net (float[N, 5, 5, 3] x) => (float[N, 5, 5, 4] z) { z = MatMul(x, w) }"
    model = parse(text, w=normal(3, 4))
    x, y = normal(4, 5, 5, 3), LABELS.reshape(4, 5, 5) + 2
    trainer = OrtClassifier(model, head="extend", **STILL).fit(x, y)
    (scores,) = run(trainer.get_trained_onnx(), x)
    np.testing.assert_array_equal(trainer.predict(x), scores.argmax(-1))


def test_columns_whose_names_are_not_the_classes_warn():
    x = normal(30, 3)
    with pytest.warns(UserWarning, match=r"'dog', 'cat', 'ant'.* by position"):
        OrtClassifier(max_iter=1).fit(x, pd.DataFrame(softmax(x, 1), columns=["dog", "cat", "ant"]))


def test_one_hot_columns_that_name_the_classes_are_never_taken_by_position():
    x = normal(90, 3)
    y = np.array(["low", "mid", "high"])[x.argmax(1)]
    hot = pd.get_dummies(y)[["low", "mid", "high"]]
    trainer = OrtClassifier(LogisticRegression().fit(x, y), learning_rate=0.5).fit(x, hot)
    assert trainer.score(x, y) > 0.9
    with pytest.raises(ValueError, match=r"the model's are \['high', 'low', 'mid'\]"):
        OrtClassifier(trainer.get_trained_onnx()).fit(x, hot)
