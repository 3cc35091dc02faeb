"""`predict` and `predict_proba` are the saved file, however it ends and whatever it stores."""

import pickle

import numpy as np
import pytest
from scipy.special import expit
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from onnxtrain import (
    LearningRateAdam,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
    inspect_model,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.utils import add_loss_output
from tests.estimator.samples import CODES
from tests.estimator.samples import X as X64
from tests.support import normal, parse, run

X = X64.astype(np.float32)
STEPS = {"learning_rate": 0.3, "max_iter": 3, "tol": None}
NUMBERS = {"low": 0.02, "high": 0.9, "half": 0.5, "unit": 1, "most": 0.7, "ten": 10}
CONSTANTS = {name: np.float32(x) for name, x in NUMBERS.items()} | {
    "a0": [0], "a1": [1], "a2": [2], "a3": [3], "second": np.int64(1), "turned": [2, 0, 1],
    "prior": np.float32([0.2, 0.5, 0.9]), "confusion": np.float32(0.7 * np.eye(3) + 0.1),
}  # fmt: skip


def classifier(ending, width=3, outputs="y", opset=21):
    used = {name: x for name, x in CONSTANTS.items() if name in ending}
    text = f"g (float[N, 4] x) => ({outputs}) {{ z = MatMul(x, w) {ending} }}"
    return parse(text, opset, w=normal(4, width), **used)


def separate(p, hot):
    return -np.log(np.where(hot, p, 1 - p)).sum(1).mean()


def rival(p, hot):
    return -np.log((p * hot).sum(1) / p.sum(1)).mean()


SPLIT = "a = Slice(z, a0, a1, a1) b = Slice(z, a1, a3, a1) "
WRAPPED = {
    SPLIT + "p = Sigmoid(a) q = Sigmoid(b) y = Concat<axis=1>(p, q)": separate,
    "y = Sigmoid(z)": separate,
    "s = Sigmoid(z) y = Clip(s, low, high)": separate,
    "t = Tanh(z) u = Add(t, unit) y = Mul(u, half)": separate,
    "s = Sigmoid(z) y = Mul(s, prior)": separate,
    "s = Sigmoid(z) y = Sub(unit, s)": separate,
    "y = Softmax<axis=0>(z)": separate,
    "s = Softmax(z) y = Gather<axis=1>(s, turned)": rival,
    "s = Softmax(z) y = ai.onnx.ml.ArrayFeatureExtractor(s, turned)": rival,
    "s = Softmax(z) y = Clip(s, low, high)": rival,
    "s = Softmax(z) h = Mul(z, half) t = Softmax(h) y = Mean(s, t)": rival,
    "s = LogSoftmax(z) y = Exp(s)": rival,
    "t = ReduceLogSumExp(z, a1) s = Sub(z, t) y = Exp(s)": rival,
    "e = Exp(z) t = ReduceSum(e, a1) r = Reciprocal(t) y = Mul(e, r)": rival,
    "e = Exp(z) t = Add(e, unit) y = Div(e, t)": separate,
    "a = Abs(z) n = Neg(a) y = Exp(n)": separate,
    "s = Softmax(z) y = MatMul(s, confusion)": rival,
    """s = Softmax(z) h = Mul(z, half) t = Softmax(h) u = Unsqueeze(s, a0) v = Unsqueeze(t, a0)
    c = Concat<axis=0>(u, v) y = ReduceMean<keepdims=0>(c, a0)""": rival,
    "s = Softplus(z) t = ReduceSum(s, a1) y = Div(s, t)": rival,
    # Only the values show that a mixture of experts sums to 1.
    """s = Softmax(z) n = Neg(z) t = Softmax(n) a = Slice(z, a0, a1, a1) g = Sigmoid(a)
    h = Sub(unit, g) u = Mul(g, s) v = Mul(h, t) y = Add(u, v)""": rival,
}


@pytest.mark.parametrize(("ending", "loss"), WRAPPED.items())
@pytest.mark.filterwarnings("error")
def test_probabilities_are_not_squashed_again(ending, loss):
    model = classifier(ending)
    trainer = OrtClassifier(model, **STEPS | {"learning_rate": 0.02}).fit(X, CODES)
    expected = loss(run(model, X)[0].astype(float), np.eye(3, dtype=bool)[CODES])
    assert trainer.train_losses_[0] == pytest.approx(expected, rel=1e-3)
    assert trainer.train_losses_[-1] < trainer.train_losses_[0]
    assert list(trainer.trained_coef_) == ["w"]
    (saved,) = run(trainer.get_trained_onnx(), X)
    reloaded = pickle.loads(pickle.dumps(trainer))
    np.testing.assert_allclose(reloaded.predict_proba(X), saved, atol=1e-5)
    np.testing.assert_array_equal(reloaded.predict(X), saved.argmax(1))


@pytest.mark.parametrize(
    ("ending", "width"),
    [
        ("s = Sigmoid(z) y = Clip(s, low, high)", 1),
        ("s = Softmax(z) y = Gather<axis=1>(s, second)", 2),
        ("s = Sigmoid(z) l = Log(s) y = Exp(l)", 1),
    ],
)
def test_the_chance_of_one_class(ending, width):
    model, y = classifier(ending, width), (CODES == 0).astype(int)
    trainer = Trainer(model, **STEPS).fit(X, y)
    first = run(model, X)[0].reshape(-1, 1)
    assert trainer.train_losses_[0] == pytest.approx(separate(first, y[:, None]), rel=1e-4)
    saved = run(trainer.get_trained_onnx(), X)[0].ravel()
    np.testing.assert_allclose(trainer.predict_proba(X), np.c_[1 - saved, saved], atol=1e-6)
    assert inspect_model(model).classifies


def test_a_bounded_prediction_still_regresses():
    y = expit(X[:, 0])
    trainer = Trainer(classifier("s = Sigmoid(z) y = Clip(s, low, high)", 1), **STEPS).fit(X, y)
    saved = run(trainer.get_trained_onnx(), X)[0].ravel()
    np.testing.assert_allclose(trainer.predict(X), saved, atol=1e-6)


def test_a_saturated_sigmoid_still_learns():
    model = classifier(SPLIT + "p = Sigmoid(a) q = Sigmoid(b) y = Concat<axis=1>(p, q)")
    plain = classifier("y = Sigmoid(z)")
    mine, theirs = (
        OrtClassifier(m, **STEPS, shuffle=False).fit(50 * X, CODES) for m in (model, plain)
    )
    np.testing.assert_allclose(mine.trained_coef_["w"], theirs.trained_coef_["w"], rtol=1e-4)


@pytest.mark.parametrize("zipmap", [False, True])
def test_one_against_the_rest(zipmap):
    fitted = OneVsRestClassifier(LogisticRegression()).fit(X, CODES)
    model = to_onnx(fitted, X[:1], target_opset=18, options={id(fitted): {"zipmap": zipmap}})
    trainer = Trainer(model, learning_rate=0.01, max_iter=2, tol=None).fit(X, CODES)
    hot = np.eye(3, dtype=bool)[CODES]
    expected = separate(expit(fitted.decision_function(X)), hot)
    assert trainer.train_losses_[0] == pytest.approx(expected, rel=1e-4)
    labels, chances = run(trainer.get_trained_onnx(), X)
    chances = [list(row.values()) for row in chances] if zipmap else chances
    np.testing.assert_array_equal(trainer.predict(X), labels)
    np.testing.assert_allclose(trainer.predict_proba(X), chances, atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "width"),
    [
        ("y = Sigmoid(z) label = Greater(y, most)", 1),
        ("y = Sigmoid(z) label = Greater(z, half)", 1),
        ("y = Sigmoid(z) label = ai.onnx.ml.Binarizer<threshold=0.2>(y)", 1),
        ("y = Sigmoid(z) g = Greater(y, most) label = Where(g, a1, a0)", 1),
        ("s = Sigmoid(z) y = Clip(s, low, half) label = ArgMax<axis=1>(z)", 3),
        ("s = Sigmoid(z) y = Clip(s, low, half) label = ArgMax<axis=1, select_last_index=1>(y)", 3),
    ],
)
def test_predict_gives_the_files_own_label(ending, width):
    y = CODES if width == 3 else (CODES == 0).astype(int)
    trainer = OrtClassifier(classifier(ending, width, "label, y"), **STEPS).fit(X, y)
    labels, chances = run(trainer.get_trained_onnx(), X)
    best = chances.argmax(1) if width == 3 else chances.ravel() > 0.5
    assert (best != labels.ravel()).any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(trainer)).predict(X), labels.ravel())
    np.testing.assert_allclose(trainer.predict_proba(X)[:, -width:], chances, atol=1e-6)


def test_a_threshold_for_each_label():
    model, y = classifier("y = Sigmoid(z) label = Greater(y, prior)", 3, "label, y"), X[:, :3] > 0
    trainer = OrtClassifier(model, **STEPS).fit(X, y)
    np.testing.assert_array_equal(trainer.predict(X), run(trainer.get_trained_onnx(), X)[0])


def test_a_label_from_two_columns_that_cross_at_a_half():
    ending = "r = Sub(unit, z) c = Concat<axis=1>(r, z) label = ArgMax<axis=1, keepdims=0>(c)"
    trainer = OrtClassifier(classifier(ending, 1, "label"), **STEPS).fit(X, (CODES == 0) * 1)
    np.testing.assert_array_equal(trainer.predict(X), run(trainer.get_trained_onnx(), X)[0])


def test_the_chance_of_the_best_class_is_not_what_is_trained():
    ending = "s = Softmax(z) best = ReduceMax(s, a1) label = ArgMax<axis=1>(s)"
    trainer = OrtClassifier(classifier(ending, 3, "best, label"), **STEPS).fit(X, CODES)
    best, _ = run(trainer.get_trained_onnx(), X)
    np.testing.assert_allclose(trainer.predict_proba(X).max(1), best.ravel(), atol=1e-6)


@pytest.mark.parametrize(
    ("ending", "outputs", "message"),
    [
        ("s = Softmax(z) y = Mul(s, ten)", "y", "'y' is made from probabilities.*output="),
        ("y = Identity(z) label = ArgMin<axis=1>(z)", "label, y", r"computes \['label'\] in some"),
    ],
)
def test_a_doubtful_ending_gives_a_warning(ending, outputs, message):
    with pytest.warns(UserWarning, match=message):
        OrtClassifier(classifier(ending, 3, outputs), **STEPS).fit(X, CODES)


@pytest.mark.parametrize(("opset", "axis", "one_hot"), [(11, 1, False), (21, 1, True)])
def test_a_softmax_that_is_not_over_the_classes_of_y(opset, axis, one_hot):
    text = f"g (float[N, 3, 4] x) => (y) {{ z = MatMul(x, w) y = Softmax<axis={axis}>(z) }}"
    x, y = X.reshape(30, 3, 4), CODES.reshape(30, 3)
    y = np.eye(3)[y].swapaxes(1, 2) if one_hot else y
    trainer = OrtClassifier(parse(text, opset, w=normal(4, 3)), **STEPS).fit(x, y)
    (saved,) = run(trainer.get_trained_onnx(), x)
    np.testing.assert_allclose(trainer.predict_proba(x), saved, atol=1e-6)


def test_the_loss_output_reads_wrapped_probabilities():
    model = classifier("s = Sigmoid(z) y = Clip(s, low, high)", 1, "float[N, 1] y")
    y = (CODES == 0).astype(int)[:, None]
    total, chances = run(add_loss_output(model, "log"), X, y)
    assert total.item() == pytest.approx(separate(chances, y) * len(y), rel=1e-4)


def test_a_sampled_output_names_the_tensor_to_train_on():
    model = parse(
        """g (float[N, 4] x) => (int32[N, 1] action, float[1] version, float[1] size) {
            scores = MatMul(x, w) action = Multinomial(scores)
            version = Identity(three) size = Constant<value=float[1] {0}>() }""",
        w=normal(4, 3),
        three=np.float32([3]),
    )
    for attempt in (OrtClassifier(model).fit, lambda *_: inspect_model(model)):
        with pytest.raises(UnsupportedModelError, match=r"\['action'\].*output=, such as 'scores'"):
            attempt(X, CODES)
    assert OrtClassifier(model, output="scores", **STEPS).fit(X, CODES).predict(X).shape == (90,)


@pytest.mark.parametrize("flag", ["stored", "input"])
def test_the_saved_file_does_not_drop(flag):
    given, stored = (", bool training", {}) if flag == "input" else ("", {"training": True})
    nodes = "d = Dropout(x, ratio, training) y = MatMul(d, w)"
    model = parse(
        f"g (float[N, 4] x{given}) => (y) {{ {nodes} }}",
        w=normal(4, 1),
        ratio=np.float32(0.5),
        **stored,
    )
    constants = {"training": np.array(True)} if given else {}
    trainer = OrtRegressor(model, constant_inputs=constants, **STEPS).fit(X, X[:, :1])
    (saved,) = run(trainer.get_trained_onnx(), X, **constants)
    np.testing.assert_allclose(saved, X @ trainer.trained_coef_["w"], atol=1e-6)
    np.testing.assert_allclose(trainer.predict(X), saved, atol=1e-6)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (21, "n, m, v = BatchNormalization<training_mode=1>"),
        (12, "n, m, v, sm, sv = BatchNormalization"),
    ],
)
def test_the_saved_file_uses_its_running_statistics(opset, node):
    statistics = {
        name: 1 + abs(normal(4, seed=i)) for i, name in enumerate(["s", "b", "mu", "var"])
    }
    text = f"g (float[N, 4] x) => (y) {{ {node}(x, s, b, mu, var) y = MatMul(n, w) }}"
    trainer = OrtRegressor(
        parse(text, opset, w=normal(4, 1), **statistics), learning_rate=0.01, max_iter=1, tol=None
    )
    with pytest.warns(UserWarning, match="training mode.*train_mode=True"):
        trainer.fit(X, X[:, :1])
    np.testing.assert_allclose(trainer.predict(X), run(trainer.get_trained_onnx(), X)[0], atol=1e-5)


def halves(w):
    return parse("g (float16[N, 4] x) => (y) { y = MatMul(x, w) }", w=w.astype(np.float16))


def test_predict_uses_the_weights_as_they_are_stored():
    options = {"learning_rate": LearningRateAdam(1e-5), "max_iter": 10, "tol": None}
    with pytest.warns(UserWarning, match="Rounding to the file's float16 loses most"):
        trainer = OrtRegressor(halves(1 + abs(normal(4, 1))), **options).fit(X, X[:, :1])
    (stored,) = trainer.get_trained_onnx().graph.initializer
    np.testing.assert_allclose(
        trainer.predict(X), X @ np.frombuffer(stored.raw_data, "f2")[:, None], atol=1e-6
    )


@pytest.mark.parametrize(
    ("scale", "message"), [(1e3, "overflows"), (1e-3, "too large for the file")]
)
def test_a_file_that_overflows_gives_a_warning(scale, message):
    trainer = OrtRegressor(
        halves(normal(4, 1)), learning_rate=0.5 / scale**2, max_iter=20, tol=None
    )
    with pytest.warns(UserWarning, match=message):
        trainer.fit(scale * X, 1e5 * X[:, :1])


def test_a_partial_fit_on_rows_that_weigh_nothing():
    trainer = OrtRegressor(learning_rate=LearningRateAdam(0.1)).partial_fit(X, X[:, 0])
    before = trainer.predict(X)
    with pytest.raises(ValueError, match="all zero"):
        trainer.partial_fit(X, X[:, 0], sample_weight=np.zeros(len(X)))
    np.testing.assert_array_equal(trainer.predict(X), before)
