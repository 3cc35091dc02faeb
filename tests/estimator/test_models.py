"""Each scikit-learn model, given as itself and as an ONNX file."""

import copy
import itertools
import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import skl2onnx
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVR, LinearSVC, LinearSVR
from sklearn.tree import DecisionTreeRegressor

import onnxtrain
from onnxtrain import LearningRateSGD, OrtClassifier, OrtRegressor, UnsupportedModelError
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.graph.importer.domains.ml import lower_linear_models
from tests.estimator.samples import CODES, TARGETS, X, network, without_weights
from tests.support import normal, parse, run

# The same models go to scikit-learn's solvers, which need their settings.
pytestmark = pytest.mark.filterwarnings("ignore:.*solver does not run")

SMALL = {"hidden_layer_sizes": (6,), "max_iter": 5, "random_state": 0}
MODELS = [
    (lm.LinearRegression(), "single"),
    (lm.LinearRegression(), "multi"),
    (lm.Ridge(fit_intercept=False), "multi"),
    (lm.Lasso(0.01), "single"),
    (lm.ElasticNet(0.01), "single"),
    (lm.HuberRegressor(), "single"),
    (lm.PoissonRegressor(alpha=0.01), "counts"),
    (lm.SGDRegressor(), "single"),
    (LinearSVR(), "single"),
    (MLPRegressor(**SMALL), "single"),
    (MLPRegressor(activation="tanh", **SMALL), "multi"),
    *(
        (model, target)
        for target in ("binary", "multiclass")
        for model in (
            lm.LogisticRegression(),
            *(
                lm.SGDClassifier(loss, alpha=0.05, random_state=0)
                for loss in ("hinge", "log_loss", "modified_huber")
            ),
            lm.RidgeClassifier(),
            LinearSVC(),
            lm.Perceptron(),
            MLPClassifier(**SMALL),
        )
    ),
    (MLPClassifier(**SMALL), "multilabel"),
]
each_model = pytest.mark.parametrize(
    ("model", "target"),
    MODELS,
    ids=[f"{type(m).__name__}-{getattr(m, 'loss', '')}-{t}" for m, t in MODELS],
)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_predicts_alike(trainer, predicted, rows=X):
    mine = trainer.predict(rows)
    if is_classifier(trainer):
        np.testing.assert_array_equal(np.reshape(predicted, mine.shape), mine)
    else:
        np.testing.assert_allclose(np.reshape(predicted, mine.shape), mine, atol=1e-4)


@each_model
@each_dtype
def test_an_unfitted_model_learns_and_exports(model, target, dtype):
    y = TARGETS[target]
    trainer = Trainer(model, dtype=dtype, batch_size=32, max_iter=25, random_state=0).fit(X, y)
    assert trainer.score(X, y) > (0.4 if target == "counts" else 0.65)
    assert {weight.dtype.name for weight in trainer.trained_coef_.values()} == {dtype}
    assert not hasattr(model, "n_features_in_")

    twin = trainer.get_trained_sklearn()
    assert twin.get_params() == model.get_params()
    assert twin.predict(X).shape == trainer.predict(X).shape == y.shape
    assert_predicts_alike(trainer, twin.predict(X))
    for method in ("predict_proba", "decision_function"):
        if hasattr(model, method):
            np.testing.assert_allclose(
                getattr(trainer, method)(X), getattr(twin, method)(X), atol=1e-4
            )

    exported = trainer.get_trained_onnx()
    onnx.checker.check_model(exported, full_check=True)
    predicted = run(exported, X.astype(dtype))[0]
    assert len(predicted) == len(X)
    assert_predicts_alike(trainer, predicted)


@each_model
def test_a_fitted_model_is_the_starting_point(model, target):
    start = clone(model).fit(X, TARGETS[target])
    before = pickle.dumps(start)
    trainer = Trainer(start, learning_rate=LearningRateSGD(1e-12), max_iter=1).fit(
        X, TARGETS[target]
    )
    assert_predicts_alike(trainer, start.predict(X))
    assert pickle.dumps(start) == before


def to_file(model, rows):
    """skl2onnx's usual output, with ZipMap where it can."""
    options = None
    if is_classifier(model) and rows.dtype == np.float64:
        scores_only = isinstance(model, LinearSVC | lm.RidgeClassifier)
        options = {"raw_scores": True} if scores_only else {"zipmap": False}
    if np.ndim(getattr(model, "intercept_", [])) == 0 and np.ndim(model.coef_) == 2:
        model.intercept_ = np.zeros(len(model.coef_))
    return skl2onnx.to_onnx(model, rows[:1], options=options, target_opset=17)


@each_model
@each_dtype
def test_a_converted_model_trains_and_differs_only_in_weights(model, target, dtype):
    y, rows = TARGETS[target], X.astype(dtype)
    # Fitted on shuffled targets, so that there is much left to learn.
    start = clone(model).fit(X, np.roll(y, 1, axis=0))
    proto = to_file(start, rows)
    before = copy.deepcopy(proto)
    if (target, dtype) == ("multilabel", "float64"):  # onnxruntime cannot run that file at all.
        with pytest.raises(UnsupportedModelError, match="Binarizer"):
            Trainer(proto).fit(X, y)
        return
    trainer = Trainer(proto, batch_size=32, max_iter=25, random_state=0).fit(X, y)

    assert is_classifier(trainer) == is_classifier(model)
    assert trainer.score(X, y) > (0.4 if target == "counts" else 0.6)
    exported = trainer.get_trained_onnx()
    assert proto == before != exported
    assert without_weights(exported) == without_weights(proto)
    onnx.checker.check_model(exported)
    outputs = run(exported, rows)
    assert_predicts_alike(trainer, outputs[0])
    if hasattr(model, "predict_proba"):
        chances = pd.DataFrame(outputs[1]).to_numpy()
        np.testing.assert_allclose(trainer.predict_proba(X), chances, atol=1e-4)


@each_dtype
def test_mirrored_rows_are_one_weight(dtype):
    y = TARGETS["binary"]
    start = lm.LogisticRegression(C=0.01).fit(X, y)
    options = {"learning_rate": 0.5, "learning_penalty": None, "max_iter": 5, "shuffle": False}
    direct = Trainer(start, **options).fit(X, y)
    from_file = Trainer(to_file(start, X.astype(dtype)), **options).fit(X, y)
    kernel, _ = from_file.trained_coef_.values()
    np.testing.assert_allclose(kernel.ravel(), direct.trained_coef_["coef_"].ravel(), atol=1e-5)
    np.testing.assert_allclose(from_file.train_losses_, direct.train_losses_, atol=1e-5)


def test_a_poisson_mlp_exports_its_exp():
    trainer = Trainer(MLPRegressor(loss="poisson", **SMALL), max_iter=5).fit(X, TARGETS["counts"])
    assert_predicts_alike(trainer, run(trainer.get_trained_onnx(), X.astype("float32"))[0])
    assert_predicts_alike(trainer, trainer.get_trained_sklearn().predict(X))


FRAME = pd.DataFrame(
    {
        "size": np.where(np.arange(90) % 9, X[:, 0], np.nan) * 50 + 200,
        "unit price": X[:, 1],
        "colour": np.array(["red", "green", "blue"])[CODES],
        "floor": np.arange(90) % 3,
    }
)


def preprocessing():
    numbers = make_pipeline(SimpleImputer(), StandardScaler(), PCA(2), MinMaxScaler())
    return ColumnTransformer(
        [
            ("n", numbers, ["size", "unit price"]),
            ("s", OneHotEncoder(), ["colour"]),
            ("i", OneHotEncoder(), ["floor"]),
        ]
    )


def run_on_frame(model):
    types = {1: np.float32, 7: np.int64, 8: object}
    feeds = zip(model.graph.input, FRAME, strict=True)
    return run(model, *(FRAME[[c]].to_numpy(types[i.type.tensor_type.elem_type]) for i, c in feeds))


@pytest.mark.parametrize(
    "model", [lm.LogisticRegression(), MLPClassifier(**SMALL)], ids=["linear", "mlp"]
)
def test_a_pipeline_with_strings_and_missing_values(model):
    y = TARGETS["multiclass"]
    trainer = Trainer(make_pipeline(preprocessing(), model), max_iter=40, random_state=0).fit(
        FRAME, y
    )
    assert trainer.score(FRAME, y) == 1
    assert list(trainer.feature_names_in_) == list(FRAME)
    assert_predicts_alike(trainer, trainer.get_trained_sklearn().predict(FRAME), FRAME)
    exported = trainer.get_trained_onnx()
    assert_predicts_alike(trainer, run_on_frame(exported)[0], FRAME)

    # As a file, only the predictor trains.
    again = Trainer(exported, max_iter=60, random_state=0).fit(FRAME, np.roll([3, 5, 8], 1)[CODES])
    assert len(again.trained_coef_) == len(trainer.trained_coef_)
    assert (again.predict(FRAME) != y).all()
    assert_predicts_alike(again, run_on_frame(again.get_trained_onnx())[0], FRAME)


def test_to_onnx_of_a_pipeline_around_the_estimator():
    y = TARGETS["multiclass"]
    pipeline = make_pipeline(preprocessing(), OrtClassifier(max_iter=5)).fit(FRAME, y)
    labels, chances = run_on_frame(onnxtrain.to_onnx(pipeline, FRAME))
    np.testing.assert_array_equal(labels, pipeline.predict(FRAME))
    np.testing.assert_allclose(chances, pipeline.predict_proba(FRAME), atol=1e-4)


@pytest.mark.parametrize("opset", [11, 21])
def test_to_onnx_of_a_pipeline_around_a_file(opset):
    wide = np.c_[X, X**2] * 30
    pipeline = make_pipeline(
        StandardScaler(), PCA(4), OrtRegressor(network(opset=opset), max_iter=3)
    )
    exported = onnxtrain.to_onnx(pipeline.fit(wide, TARGETS["multi"]), wide)
    onnx.checker.check_model(exported, full_check=True)
    np.testing.assert_allclose(
        run(exported, wide.astype("float32"))[0], pipeline.predict(wide), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (DecisionTreeRegressor(), "piecewise constant"),
        (RandomForestRegressor(2), "tree"),
        (KNeighborsRegressor(), "stored rows"),
        (SVR(), "kernel model"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_models_without_gradients_say_why(model, why):
    y = TARGETS["single"]
    pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
    for form in (model, pipeline, skl2onnx.to_onnx(pipeline, X[:1].astype("float32"))):
        with pytest.raises(UnsupportedModelError, match=why):
            Trainer(form).fit(X, y)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (KernelRidge(), "kernel model"),
        (lm.Ridge(positive=True), "positive=True"),
        (lm.BayesianRidge(), "does not know its objective"),
        (LinearSVC(multi_class="crammer_singer"), "crammer_singer"),
    ],
)
def test_objectives_that_cannot_be_kept_are_refused(model, why):
    with pytest.raises(UnsupportedModelError, match=why):
        Trainer(model).fit(X, CODES)


@each_dtype
def test_a_multilabel_ridge_exports_its_labels(dtype):
    trainer = Trainer(lm.RidgeClassifier(), max_iter=5, dtype=dtype).fit(X, TARGETS["multilabel"])
    onnx.checker.check_model(exported := trainer.get_trained_onnx(), full_check=True)
    np.testing.assert_array_equal(run(exported, X.astype(dtype))[0], trainer.predict(X))


def test_labels_that_skl2onnx_would_cut_are_refused():
    with pytest.raises(UnsupportedModelError, match="32 bits"):
        Trainer(MLPClassifier(**SMALL), max_iter=1).fit(X, CODES + 2**40).get_trained_onnx()


@pytest.mark.parametrize(
    "model",
    [
        lm.LogisticRegression(l1_ratio=1),
        lm.LogisticRegression(solver="liblinear"),
        LinearSVC(penalty="l1", loss="hinge"),
    ],
    ids=str,
)
def test_settings_that_only_a_solver_would_refuse(model):
    trainer = Trainer(model, max_iter=5).fit(X, CODES)
    assert_predicts_alike(trainer, run(trainer.get_trained_onnx(), X.astype("f"))[0])


def test_the_returned_model_reports_this_training_and_can_go_on():
    trainer = Trainer(MLPClassifier(early_stopping=True, warm_start=True, **SMALL), max_iter=7)
    mlp = trainer.fit(X, CODES).get_trained_sklearn()
    assert (mlp.n_iter_, mlp.loss_curve_) == (7, trainer.train_losses_.tolist())
    assert len(mlp.fit(X, CODES).loss_curve_) == 12
    averaged = Trainer(lm.SGDRegressor(average=True), random_state=0).fit(X, y := TARGETS["single"])
    assert averaged.get_trained_sklearn().partial_fit(X, y).score(X, y) > 0.9
    assert not hasattr(Trainer(lm.HuberRegressor()).fit(X, y).get_trained_sklearn(), "scale_")


def test_frozen_nested_and_empty_steps_export():
    frame, y = FRAME[["unit price", "floor"]], TARGETS["single"]
    picked = make_pipeline(ColumnTransformer([("n", StandardScaler(), list(frame))]))
    scaler = FrozenEstimator(MinMaxScaler().fit(X[:, :2]))
    trainer = Trainer(make_pipeline("passthrough", picked, scaler, lm.Ridge()), max_iter=3).fit(
        frame, y
    )
    (predicted,) = run(trainer.get_trained_onnx(), *(frame[[c]].to_numpy("f") for c in frame))
    assert_predicts_alike(trainer, predicted, frame)

    with pytest.raises(ValueError, match="fitted on the columns"):
        onnxtrain.to_onnx(
            make_pipeline(picked, OrtRegressor(max_iter=1)).fit(frame, y), frame.iloc[:, ::-1]
        )
    with pytest.raises(ValueError, match="fitted on the columns"):
        Trainer(make_pipeline("passthrough", lm.Ridge().fit(frame, y))).fit(frame.iloc[:, ::-1], y)


def test_a_file_with_a_zipmap_of_scores_trains_in_float64():
    proto = to_file(lm.SGDClassifier(random_state=0).fit(X, CODES), X.astype("f"))
    assert Trainer(proto, dtype="float64", random_state=0).fit(X, CODES).score(X, CODES) > 0.8


TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]


def linear_node(rows, transform, labels=None, extra=""):
    """A LinearClassifier with this attribute of `labels`, or a LinearRegressor if that is None."""
    attributes = (
        f"coefficients={normal(rows * 4).tolist()}, intercepts={normal(rows).tolist()}, "
        f'post_transform="{transform}"{extra}'
    )
    if labels is None:
        node = f"p = ai.onnx.ml.LinearRegressor<targets={rows}, {attributes}>(x)"
        return parse(f"g (float[N, 4] x) => (float[N, C] p) {{ {node} }}")
    kind = "string" if "strings" in labels else "int64"
    node = f"label, p = ai.onnx.ml.LinearClassifier<{labels} {attributes}>(x)"
    return parse(f"g (float[N, 4] x) => ({kind}[N] label, float[N, C] p) {{ {node} }}")


#: onnxruntime-training's last build leaves LOGISTIC out on a classifier of one row.
IGNORES_LOGISTIC = onnxruntime.__version__.startswith("1.19.")
LINEAR_NODES = [
    (1, None), (2, None), (1, ""), (1, "classlabels_ints=[7, 5],"),
    (1, 'classlabels_strings=["b", "a"],'), (2, "classlabels_ints=[7, 5],"),
    (3, 'classlabels_strings=["b", "a", "c"],'),
]  # fmt: skip


@pytest.mark.parametrize(("rows", "labels"), LINEAR_NODES)
def test_a_linear_node_is_read_as_onnxruntime_runs_it_or_is_refused(rows, labels):
    data = np.float32(X)
    extras = [""] if labels is None else [", multi_class=0", ", multi_class=1"]
    for transform, extra in itertools.product(TRANSFORMS, extras):
        model = linear_node(rows, transform, labels, extra)
        if transform == "PROBIT" or (transform == "SOFTMAX_ZERO" and rows > 1):
            with pytest.raises(UnsupportedModelError, match=f"post_transform {transform} is not"):
                lower_linear_models(model)
            continue
        if IGNORES_LOGISTIC and transform == "LOGISTIC" and rows == 1 and labels:
            with pytest.raises(UnsupportedModelError, match="it gives other values for"):
                OrtClassifier(model).fit(data, run(model, data)[0])
            continue
        *found_labels, found = run(lower_linear_models(model)[0], data)
        *expected_labels, expected = run(model, data)
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True, err_msg=transform)
        np.testing.assert_array_equal(found_labels, expected_labels)


@pytest.mark.skipif(IGNORES_LOGISTIC, reason="this build computes it otherwise, so it is refused")
def test_a_logistic_classifier_of_one_row_trains_on_the_files_probabilities():
    model, data = linear_node(1, "LOGISTIC", "classlabels_ints=[0, 1],"), np.float32(X)
    y = (TARGETS["binary"] == "yes").astype(int)
    trainer = OrtClassifier(model, learning_rate=0.1, max_iter=1).fit(data, y)
    first_loss = -np.log(run(model, data)[1][np.arange(len(y)), y]).mean()
    assert trainer.train_losses_[0] == pytest.approx(first_loss, rel=1e-5)
    labels, probabilities = run(trainer.get_trained_onnx(), data)
    np.testing.assert_array_equal(trainer.predict(data), labels)
    np.testing.assert_allclose(trainer.predict_proba(data), probabilities, atol=1e-5)


@pytest.mark.parametrize("transform", ["LOGISTIC", "SOFTMAX"])
def test_a_regressor_of_one_target_trains_without_its_transform(transform):
    model, data, y = linear_node(1, transform), np.float32(X), TARGETS["single"]
    trainer = Trainer(model, learning_rate=0.1, max_iter=1).fit(data, y)
    first_loss = 0.5 * ((run(model, data)[0].ravel() - y) ** 2).mean()
    assert trainer.train_losses_[0] == pytest.approx(first_loss, rel=1e-5)
    (saved,) = run(trainer.get_trained_onnx(), data)
    np.testing.assert_allclose(trainer.predict(data), saved.ravel(), atol=1e-5)


def test_a_regressor_ignores_intercepts_that_are_not_one_for_each_target():
    node = "p = ai.onnx.ml.LinearRegressor<targets=2, coefficients=[1.0, 2.0], intercepts=[3.0]>(x)"
    model, data = parse(f"g (float[N, 1] x) => (float[N, 2] p) {{ {node} }}"), normal(5, 1)
    np.testing.assert_allclose(run(lower_linear_models(model)[0], data), run(model, data))
