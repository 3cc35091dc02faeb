"""Meta-estimators around our estimators give scikit-learn's results on plain onnxruntime."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import skl2onnx
from sklearn import ensemble, linear_model, multiclass, multioutput, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import onnxtrain
from onnxtrain import OrtClassifier, OrtRegressor, UnsupportedModelError, to_onnx
from tests.export.running import QUICK, STILL, assert_same, outputs_of
from tests.support import normal, parse

slow = pytest.mark.slow
X, NEW = normal(60, 3), normal(40, 3)
SCORES = X @ normal(3, 3) + normal(60, 3, seed=1)
Y = {
    "two": np.array(["no", "yes"])[(SCORES[:, 0] > 0).astype(int)],
    "three": np.array([3, 10, 20])[SCORES.argmax(1)],
    "codes": SCORES.argmax(1),
    "labels": (SCORES > 0).astype(int),
    "value": np.exp(SCORES[:, 0] / 3).astype(float),
    "values": SCORES[:, :2].astype(float),
}


def classifier(model=None, **params):
    return OrtClassifier(model, **QUICK | params)


def regressor(model=None, **params):
    return OrtRegressor(model, **QUICK | params)


def scaled(last):
    return make_pipeline(preprocessing.StandardScaler(), last)


def hinge():
    return classifier(LinearSVC())


def mlp():
    return classifier(scaled(MLPClassifier((4,))))


def file(width, ending="Softmax", scale=1):
    text = f"""g (float[N,3] X) => (float[N,{width}] Y) {{
        h = Clip(X, , top) z = MatMul(h, W) Y = {ending}(z) }}"""
    return parse(text, 17, W=scale * normal(3, width), top=np.float32(1))


def voters():
    return [("a", classifier()), ("b", mlp()), ("c", GaussianNB())]


def regressors():
    held = regressor(file(1, "Identity"))
    return [("a", regressor(scaled(MLPRegressor(hidden_layer_sizes=4)))), ("b", held)]


def calibrated(inner, method="sigmoid"):
    return CalibratedClassifierCV(inner, method=method, cv=2)


def stacked(members, **params):
    return ensemble.StackingClassifier(members, classifier(), cv=2, **params)


def target(transformer=None, **params):
    return TransformedTargetRegressor(regressor(), transformer=transformer, **params)


QUICK_CASES = {
    "calibrated": (lambda: calibrated(scaled(classifier())), "two"),
    "stacking": (lambda: stacked(voters(), passthrough=True), "two"),
    "voting": (
        lambda: ensemble.VotingClassifier(voters(), voting="soft"),
        "three",
    ),
    "one-vs-rest": (
        lambda: multiclass.OneVsRestClassifier(classifier(file(1, "Sigmoid"))),
        "three",
    ),
    "several labels": (lambda: multioutput.MultiOutputClassifier(classifier()), "labels"),
    "several values": (lambda: multioutput.MultiOutputRegressor(regressor()), "values"),
    "log target": (lambda: target(func=np.log, inverse_func=np.exp), "value"),
    "isotonic": (lambda: calibrated(classifier(), "isotonic"), "three"),
    "one-vs-one": (lambda: scaled(multiclass.OneVsOneClassifier(classifier())), "three"),
}
SLOW_CASES = {
    "calibrated file": (lambda: calibrated(classifier(file(3))), "three"),
    "calibrated hinge": (lambda: calibrated(hinge()), "two"),
    "stacking three": (lambda: stacked([("a", hinge()), ("b", mlp())]), "three"),
    "stacking values": (
        lambda: ensemble.StackingRegressor(regressors(), regressor(), cv=2),
        "value",
    ),
    "voting values": (lambda: ensemble.VotingRegressor(regressors()), "value"),
    "one-vs-rest labels": (lambda: multiclass.OneVsRestClassifier(mlp()), "labels"),
    "one-vs-rest two": (lambda: multiclass.OneVsRestClassifier(classifier()), "two"),
    "bagging": (lambda: ensemble.BaggingClassifier(classifier(), 2, random_state=0), "three"),
    "search": (
        lambda: GridSearchCV(scaled(classifier()), {"ortclassifier__max_iter": [2]}, cv=2),
        "two",
    ),
    "multilabel": (classifier, "labels"),
    "hinge": (hinge, "three"),
    "modified Huber": (lambda: classifier(linear_model.SGDClassifier("modified_huber")), "three"),
    "sigmoids": (lambda: classifier(linear_model.SGDClassifier("log_loss")), "three"),
    "Poisson": (lambda: regressor(linear_model.PoissonRegressor()), "value"),
    "base class": (
        lambda: onnxtrain.OrtGradientForwardBackwardOptimizer(file(3), **QUICK),
        "three",
    ),
    "confident": (lambda: calibrated(classifier(file(3, scale=8), **STILL)), "three"),
    "threshold": (lambda: TunedThresholdClassifierCV(classifier(), cv=2), "two"),
    "threshold of the first": (
        lambda: TunedThresholdClassifierCV(
            hinge(), scoring=make_scorer(f1_score, pos_label="no"), cv=2
        ),
        "two",
    ),
    "isotonic two": (lambda: calibrated(mlp(), "isotonic"), "two"),
    # scikit-learn takes these labels as column numbers, and reads stray memory for any others.
    "temperature": (lambda: calibrated(classifier(), "temperature"), "codes"),
    "temperature two": (lambda: calibrated(classifier(), "temperature"), "two"),
    "frozen": (lambda: calibrated(FrozenEstimator(classifier().fit(X, Y["two"]))), "two"),
    "one-vs-one two": (lambda: multiclass.OneVsOneClassifier(hinge()), "two"),
    "one-vs-rest hinge": (lambda: multiclass.OneVsRestClassifier(hinge()), "three"),
    "hard voting": (
        lambda: ensemble.VotingClassifier(
            [*voters(), ("d", "drop"), ("e", LinearSVC())], weights=[0.1, 0.2, 0.3, 9, 0.1]
        ),
        "three",
    ),
    "stacking scores": (
        lambda: stacked([("a", hinge()), ("b", LinearSVC()), ("c", DecisionTreeClassifier())]),
        "two",
    ),
    "voting with a tree": (
        lambda: ensemble.VotingRegressor(
            [("a", regressor()), ("b", scaled(DecisionTreeRegressor(max_depth=2)))], weights=[1, 3]
        ),
        "value",
    ),
    "calibrated voting": (
        lambda: calibrated(ensemble.VotingClassifier(voters(), voting="soft")),
        "three",
    ),
    "float64": (lambda: calibrated(classifier(scaled(MLPClassifier(4)), dtype="float64")), "two"),
    "scaled targets": (lambda: target(scaled(preprocessing.MinMaxScaler())), "values"),
    "Yeo-Johnson": (lambda: target(preprocessing.PowerTransformer()), "values"),
    "Box-Cox": (lambda: target(preprocessing.PowerTransformer("box-cox")), "value"),
    "quantiles": (
        lambda: target(
            preprocessing.QuantileTransformer(n_quantiles=9, output_distribution="normal")
        ),
        "values",
    ),
}
CASES = [
    pytest.param(*case, id=name, marks=() if name in QUICK_CASES else slow)
    for name, case in (QUICK_CASES | SLOW_CASES).items()
]


def through_skl2onnx(model, rows=X, opset=21, **options):
    options = {"zipmap": False} | options if hasattr(model, "classes_") else None
    return skl2onnx.to_onnx(model, rows[:1], options=options, target_opset=opset)


@pytest.mark.parametrize(("make", "task"), CASES)
def test_both_exporters_give_the_results_of_the_model(make, task):
    model = make().fit(X, Y[task])
    exports = [through_skl2onnx(model)]
    if not isinstance(model, onnxtrain.OrtGradientForwardBackwardOptimizer):
        exports.append(to_onnx(model, X[:1]))
    for exported in exports:
        onnx.checker.check_model(exported)
        assert_same(exported, model, NEW, atol=1e-4)


@slow
def test_a_selector_around_a_classifier_exports_as_a_step_and_alone():
    selector = RFE(classifier(), n_features_to_select=2)
    for model in (make_pipeline(selector, classifier()), selector):
        assert_same(to_onnx(model.fit(X, Y["two"]), X), model, NEW)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("model", [MLPClassifier(4), linear_model.RidgeClassifier()])
def test_two_labels_are_not_taken_for_two_classes(model, dtype):
    y = Y["labels"][:, :2]
    fitted = classifier(model, dtype=dtype).fit(X, y)
    assert_same(exported := fitted.get_trained_onnx(), fitted, NEW)
    again = OrtClassifier(exported, **STILL).fit(X, y)
    np.testing.assert_array_equal(again.predict(NEW), fitted.predict(NEW))


def test_a_meta_estimator_without_ours_is_left_to_skl2onnx():
    model = multiclass.OneVsRestClassifier(linear_model.LogisticRegression()).fit(X, Y["three"])
    exported = through_skl2onnx(model)
    assert [node.op_type for node in exported.graph.node].count("LinearClassifier") == 3
    assert_same(exported, model, NEW)


def test_joined_quantiles_stay_quantiles_when_the_file_is_trained():
    quantile = regressor(linear_model.QuantileRegressor(quantile=0.9, alpha=0))
    model = multioutput.MultiOutputRegressor(quantile).fit(X, Y["values"])
    again = OrtRegressor(to_onnx(model, X), **STILL).fit(X, Y["values"])
    pairs = zip(model.estimators_, Y["values"].T, strict=True)
    expected = sum(each.losses(X, y) for each, y in pairs)
    np.testing.assert_allclose(again.losses(X, Y["values"]), expected, atol=1e-5)


def test_a_loss_behind_a_transformed_target_is_named_when_the_file_is_trained():
    quantile, y = regressor(linear_model.QuantileRegressor(quantile=0.9)), Y["values"][:, 0]
    scaler = preprocessing.StandardScaler()
    model = TransformedTargetRegressor(quantile, transformer=scaler).fit(X, y)
    with pytest.warns(UserWarning, match=r"quantile=0.9\) inside a TransformedTargetRegressor"):
        OrtRegressor(to_onnx(model, X), **STILL).fit(X, y)


def test_options_and_opsets_of_skl2onnx():
    class Own(OrtClassifier):
        pass

    model = Own(MLPClassifier(4), **QUICK).fit(X, Y["two"])
    labels, maps = outputs_of(skl2onnx.to_onnx(model, X[:1], target_opset=21), NEW)
    np.testing.assert_array_equal(labels, model.predict(NEW))
    found = [[row["no"], row["yes"]] for row in maps]
    np.testing.assert_allclose(found, model.predict_proba(NEW), atol=1e-6)
    _, scores = outputs_of(through_skl2onnx(model, raw_scores=True), NEW)
    np.testing.assert_allclose(scores, np.outer(model.decision_function(NEW), [-1, 1]), atol=1e-6)
    assert outputs_of(through_skl2onnx(model, output_class_labels=True), NEW)[2].tolist() == [
        "no",
        "yes",
    ]
    pipeline = scaled(classifier()).fit(X, Y["three"])
    _, scores = outputs_of(through_skl2onnx(pipeline, ortclassifier__raw_scores=True), NEW)
    np.testing.assert_allclose(scores, pipeline.decision_function(NEW), atol=1e-5)
    assert_same(through_skl2onnx(model, X.astype(float)), model, NEW)
    for opset in (14, 17):
        old = through_skl2onnx(model, opset=opset)
        assert {entry.domain: entry.version for entry in old.opset_import}[""] == opset
        assert_same(old, model, NEW)


def test_a_file_keeps_its_own_order_of_labels():
    text = """g (float[N,3] X) => (string[N] L, float[N,3] P) <string[3] names = {"c", "a", "b"}> {
        z = MatMul(X, W) P = Softmax(z) i = ArgMax<axis=1, keepdims=0>(P) L = Gather(names, i) }"""
    model = classifier(parse(text, W=normal(3, 3))).fit(X, np.array(list("abc"))[SCORES.argmax(1)])
    assert_same(through_skl2onnx(model), model, NEW)


def test_members_pick_their_own_columns_of_a_frame():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "size": np.arange(60) % 3, "id": "x"})
    frame["colour"] = np.array(["red", "blue"])[(X[:, 2] > 0).astype(int)]
    encoded = make_column_transformer((preprocessing.OneHotEncoder(), ["colour", "size"]))
    text = """g (float[N,1] a, float[N,1] b) => (float[N,1] Y) {
        x = Concat<axis=1>(a, b) Y = MatMul(x, W) }"""
    members = [
        ("a", regressor(make_pipeline(encoded, linear_model.Ridge()))),
        ("b", regressor(parse(text, W=normal(2, 1)))),
    ]
    model = ensemble.VotingRegressor(members).fit(frame, Y["value"])
    exported = to_onnx(model, frame)
    assert_same(exported, model, frame)
    np.testing.assert_array_equal(
        *(outputs_of(exported, f)[0] for f in (frame, frame.drop(columns="id")))
    )


def test_a_part_that_skl2onnx_converts_wrongly_is_noticed():
    model = ensemble.VotingRegressor([("a", regressor()), ("b", linear_model.Ridge())])
    wrong = model.fit(X, Y["value"]).estimators_[1]
    wrong.predict = lambda X: linear_model.Ridge.predict(wrong, X) + 0.1
    with pytest.raises(UnsupportedModelError, match="differs from the VotingRegressor on 60 of"):
        to_onnx(model, X)


def test_what_cannot_be_exported_is_named():
    model = target(func=np.cbrt, inverse_func=lambda y: y**3).fit(X, Y["value"])
    with pytest.raises(UnsupportedModelError, match="inverse_func cannot be written in ONNX"):
        to_onnx(model, X)
    with pytest.raises(NotFittedError):
        to_onnx(calibrated(classifier()), X)
    with pytest.raises(TypeError, match="Convert it with skl2onnx"):
        to_onnx(calibrated(GaussianNB()).fit(X, Y["two"]), X)


@slow
@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda: calibrated(classifier()), "three"),
        (lambda: stacked([("a", classifier()), ("b", mlp())]), "two"),
        (lambda: calibrated(linear_model.LogisticRegression()), "two"),
        (lambda: ensemble.StackingClassifier([("a", linear_model.LogisticRegression())]), "two"),
    ],
)
def test_an_exported_wrapper_trains_further(make, task):
    model = make().fit(X, Y[task])
    exported = through_skl2onnx(model)
    still = OrtClassifier(exported, **STILL).fit(X, Y[task])
    np.testing.assert_allclose(still.predict_proba(NEW), model.predict_proba(NEW), atol=1e-5)
    trained = classifier(exported, max_iter=20).fit(X, Y[task])
    assert trained.train_losses_[-1] < trained.train_losses_[0]
    assert_same(trained.get_trained_onnx(), trained, NEW)


@slow
@pytest.mark.parametrize("skl2onnx_first", [True, False])
def test_an_unpickled_model_is_known_to_skl2onnx_in_any_order_of_imports(skl2onnx_first, tmp_path):
    model = calibrated(classifier()).fit(X, Y["two"])
    (tmp_path / "model.pickle").write_bytes(pickle.dumps((model, X)))
    load = "model, X = pickle.loads((folder / 'model.pickle').read_bytes())"
    lazy = "assert 'skl2onnx' not in sys.modules"
    # On scikit-learn 1.10, skl2onnx alone cannot be imported.
    first = (
        "import skl2onnx"
        if hasattr(linear_model, "PassiveAggressiveRegressor")
        else "import onnxtrain, skl2onnx"
    )
    script = [
        "import pathlib, pickle, sys",
        "folder = pathlib.Path(sys.argv[1])",
        *([first, load] if skl2onnx_first else [load, lazy, "import skl2onnx"]),
        "file = skl2onnx.to_onnx(model, X[:1], options={'zipmap': False}, target_opset=21)",
        "(folder / 'model.onnx').write_bytes(file.SerializeToString())",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(script), tmp_path], check=True)
    assert_same(onnx.load(tmp_path / "model.onnx"), model, NEW)
