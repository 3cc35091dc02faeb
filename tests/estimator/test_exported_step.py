import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import (
    LearningRateAdam,
    LearningRateSGDNesterov,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
)
from tests.support import normal, parse

X = normal(21, 3)
LABELS = np.array(["cat", "ant", "bee"])[X.argmax(1)]
TOKENS = np.random.default_rng(0).integers(5, size=(21, 4))
BATCHES = [slice(0, 8), slice(8, 16), slice(16, 21)]
IN_ORDER = {"batch_size": 8, "shuffle": False, "max_iter": 2, "tol": None, "random_state": 0}
ADAM = LearningRateAdam(0.01)


def onnx_model(nodes, rows="N", **weights):
    text = f"g (float[{rows}, 3] X) => (y) {{ h = MatMul(X, w) {nodes} }}"
    return parse(text, w=normal(3, 3), **weights)


UNSORTED_CLASSES = parse(
    """g (float[N, 3] X) => (string[N] label, float[N, 3] p) {
        label, p = ai.onnx.ml.LinearClassifier<classlabels_strings=["cat", "ant", "bee"],
            coefficients=[1.0, 0, 0, 0, 1, 0, 0, 0, 1], intercepts=[0.0, 0, 0],
            post_transform="SOFTMAX">(X) }"""
)
TAGGER = parse("g (int64[N, T] X) => (y) { y = Gather(table, X) }", table=normal(5, 3))
DROPOUT = onnx_model("y = Dropout(h, ratio)", ratio=np.float32(0.5))

# Each is an estimator, X and y.
FITS = {
    "an MLP with warm-up and clipping": (
        OrtClassifier(
            MLPClassifier((4,)), learning_rate=LearningRateAdam(0.01, warmup_steps=8, clip_norm=0.1)
        ),
        X,
        LABELS,
    ),
    "two classes, with a schedule": (
        OrtClassifier(LogisticRegression(), learning_rate=LearningRateSGDNesterov(0.1)),
        X,
        X[:, 0] > 0,
    ),
    "the automatic rate on unscaled data": (OrtRegressor(Ridge()), 50 + 10 * X, 100 * X[:, 0]),
    "L1 in float64": (OrtRegressor(Lasso(0.1), learning_rate=0.1, dtype="float64"), X, X[:, 0]),
    "several targets": (OrtRegressor(MLPRegressor(hidden_layer_sizes=4), learning_rate=ADAM), X, X),
    "several labels": (OrtClassifier(MLPClassifier((4,)), learning_rate=ADAM), X, 1 * (X > 0)),
    "unsorted classes": (OrtClassifier(UNSORTED_CLASSES, learning_rate=ADAM), X, LABELS),
    "a label for each position": (
        OrtClassifier(TAGGER, learning_rate=ADAM),
        TOKENS,
        np.where(TOKENS == 4, -100, TOKENS % 3),
    ),
    "a frozen layer and a fixed batch": (
        OrtRegressor(
            onnx_model("r = Reshape(h, s) y = MatMul(r, v)", 2, s=[2, 3], v=normal(3, 1)),
            ["v"],
            learning_rate=ADAM,
        ),
        X,
        X[:, 0],
    ),
}


def fit(name, **arguments):
    estimator, features, y = FITS[name]
    return copy.deepcopy(estimator).set_params(**IN_ORDER).fit(features, y, **arguments)


class Elsewhere:
    """Runs an exported step as the manual says to."""

    def __init__(self, estimator, folder, **options):
        estimator.export_training_step(path := folder / "step.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.outputs = [output.name for output in self.session.get_outputs()]
        types = {x.name: x.type.tensor_type for x in onnx.load(path).graph.input}
        self.dtypes = {
            k: onnx.helper.tensor_dtype_to_np_dtype(t.elem_type) for k, t in types.items()
        }
        self.state = {
            x.name: np.zeros(x.shape, self.dtypes[x.name])
            for x in self.session.get_inputs()
            if f"next.{x.name}" in self.outputs
        }

    def step(self, features, target, **more):
        batch = {"input.X": features, "target": target, **more}
        feeds = {name: np.asarray(array, self.dtypes[name]) for name, array in batch.items()}
        results = dict(zip(self.outputs, self.session.run(None, feeds | self.state), strict=True))
        self.state = {name: results[f"next.{name}"] for name in self.state}
        return results


def assert_same_weights(actual, expected):
    for name, weight in expected.trained_coef_.items():
        np.testing.assert_allclose(actual.trained_coef_[name], weight, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", FITS)
def test_an_epoch_elsewhere_is_an_epoch_of_partial_fit(name, tmp_path):
    (_, features, y), estimator = FITS[name], fit(name)
    expected = copy.deepcopy(estimator).partial_fit(features, y)
    by_index = isinstance(estimator, OrtClassifier) and y.ndim == 1
    target = np.searchsorted(estimator.classes_, y) if by_index else y
    elsewhere = Elsewhere(estimator, tmp_path)
    losses = [elsewhere.step(features[rows], target[rows])["loss"] for rows in BATCHES]
    estimator.predict(features)  # What this compiles must not outlive the old weights.
    estimator.load_training_state(elsewhere.state)
    assert_same_weights(estimator, expected)
    assert np.average(losses, weights=[8, 8, 5]) == pytest.approx(expected.train_losses_[-1], 1e-4)
    np.testing.assert_allclose(
        estimator.losses(features, y), expected.losses(features, y), 1e-3, 1e-5
    )


def test_training_goes_on_in_python_from_a_state_in_json(tmp_path):
    estimator = fit("several targets")
    expected = copy.deepcopy(estimator).partial_fit(X[:8], X[:8]).partial_fit(X, X)
    results = Elsewhere(estimator, tmp_path).step(X[:8], X[:8])
    np.testing.assert_allclose(results["scores"], estimator.predict(X[:8]), atol=1e-6)
    text = json.dumps({name: array.ravel().tolist() for name, array in results.items()})
    estimator.load_training_state(json.loads(text))
    assert_same_weights(estimator.partial_fit(X, X), expected)


def test_weights_alone_can_be_loaded_and_then_a_whole_state(tmp_path):
    estimator = fit("several targets")
    elsewhere = Elsewhere(estimator, tmp_path)
    elsewhere.step(X, X)
    weights = {key: array for key, array in elsewhere.state.items() if key.startswith("weight.")}
    for state in (weights, elsewhere.state):
        loaded = estimator.load_training_state(state).trained_coef_["coefs_[0]"]
        np.testing.assert_array_equal(loaded, state["weight.coefs_[0]"])


def test_the_step_size_in_the_state_can_be_changed(tmp_path):
    elsewhere = Elsewhere(
        fit("L1 in float64").set_params(learning_rate=ADAM).fit(X, X[:, 0]), tmp_path
    )
    before = elsewhere.step(X, X[:, 0])
    elsewhere.state["rate"] = np.zeros(())
    after = elsewhere.step(X, X[:, 0])
    np.testing.assert_array_equal(after["next.weight.coef_"], before["next.weight.coef_"])
    assert after["next.steps"] == 8


def test_rows_can_have_weights(tmp_path):
    weights = np.arange(21.0)
    estimator = fit("several targets", sample_weight=weights)
    expected = copy.deepcopy(estimator).partial_fit(X[:8], X[:8], sample_weight=weights[:8])
    elsewhere = Elsewhere(estimator, tmp_path, weighted=True)
    elsewhere.step(X[:8], X[:8], sample_weight=weights[:8])
    assert_same_weights(estimator.load_training_state(elsewhere.state), expected)


def test_running_statistics_are_part_of_the_state(tmp_path):
    ones = dict.fromkeys("sbmv", np.ones(3, np.float32))
    model = onnx_model("y = BatchNormalization(h, s, b, m, v)", **ones)
    estimator = OrtRegressor(model, learning_rate=0.1, train_mode=True, **IN_ORDER).fit(X, X)
    expected = copy.deepcopy(estimator).partial_fit(X[:8], X[:8])
    elsewhere = Elsewhere(estimator, tmp_path, batch_size=8)
    elsewhere.step(X[:8], X[:8])
    estimator.load_training_state(elsewhere.state)
    np.testing.assert_allclose(estimator.predict(X), expected.predict(X), atol=1e-5)


def test_dropout_draws_a_new_mask_at_each_step(tmp_path):
    estimator = OrtRegressor(DROPOUT, learning_rate=0.01, train_mode=True, **IN_ORDER).fit(X, X)
    elsewhere = Elsewhere(estimator, tmp_path, batch_size=21)
    first, second = (elsewhere.step(X, X)["scores"] == 0 for _ in range(2))
    assert (first != second).any()


@pytest.mark.parametrize("target", [[0, 3], [0, -1], [0]])
def test_the_step_fails_on_targets_that_do_not_fit(target, tmp_path):
    elsewhere = Elsewhere(fit("unsorted classes"), tmp_path)
    with pytest.raises(Exception, match=r"out of data bounds|cannot be reshaped"):
        elsewhere.step(X[:2], target)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (OrtClassifier(class_weight="balanced"), {}, "weighted=True"),
        (OrtClassifier(make_pipeline(StandardScaler(), LogisticRegression())), {}, "transformers"),
        (OrtClassifier(DROPOUT, train_mode=True), {}, "fixed batch_size"),
        (OrtClassifier(), {"batch_size": 0}, "from 1 up"),
    ],
)
def test_what_a_step_cannot_do_is_refused(estimator, options, message, tmp_path):
    with pytest.raises(NotFittedError):
        estimator.export_training_step(tmp_path / "step.onnx")
    estimator.set_params(learning_rate=0.1, max_iter=1).fit(X, LABELS)
    with pytest.raises(ValueError, match=message):
        estimator.export_training_step(tmp_path / "step.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_operators_that_are_not_standard_are_refused(tmp_path):
    model = parse(
        """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[N, 3] X) => (float[N, 3] y) <float[N, 3] h> {
            h = com.microsoft.Trilu(X) y = MatMul(h, w) }""",
        w=normal(3, 3),
    )
    estimator = OrtRegressor(model, learning_rate=0.1, max_iter=1).fit(X, X)
    with pytest.raises(UnsupportedModelError, match=r"com\.microsoft"):
        estimator.export_training_step(tmp_path / "step.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight.coefs_[0]": None}, r"lacks 'weight\.coefs_\[0\]'"),
        ({"steps": None}, "lacks 'steps'"),
        ({"weight.coefs_[0]": np.zeros((4, 3))}, r"must have shape \[3, 4\]"),
        ({"weight.coefs_[0]": [None] * 12}, "NaN or infinity"),
        ({"weight.other": [1]}, r"has \['weight\.other'\]"),
        ({"steps": 0}, "steps=0"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message, tmp_path):
    estimator = fit("several targets")
    before, elsewhere = copy.deepcopy(estimator), Elsewhere(estimator, tmp_path)
    elsewhere.step(X, X)
    state = {key: array for key, array in (elsewhere.state | change).items() if array is not None}
    with pytest.raises(ValueError, match=message):
        estimator.load_training_state(state)
    assert_same_weights(estimator, before)


def test_a_failed_export_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "step.onnx").write_bytes(b"earlier")
    trainer = OrtClassifier(max_iter=1).fit(X, X[:, 0] > 0)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*step\.onnx"):
        trainer.export_training_step(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"earlier"}
