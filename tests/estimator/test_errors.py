import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import (
    HuberRegressor,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
)

from onnxtrain import (
    ConvergenceError,
    HuberLearningLoss,
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import CODES, TARGETS, X, network

Y = TARGETS["single"]
either_model = pytest.mark.parametrize(
    "model", [LinearRegression().fit(X, Y), network(width=1)], ids=["sklearn", "onnx"]
)


def spoiled(array, value):
    array = array.copy()
    array[7] = value
    return array


@either_model
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (spoiled(X, np.nan), r"X contains NaN, first at \[7, 0\]"),
        (spoiled(X, -np.inf), "X contains infinity"),
        (spoiled(X, 1e300), "does not fit float32"),
        (X[:, :3], "X has 3 features"),
    ],
)
def test_bad_features(model, rows, message):
    with pytest.raises(ValueError, match=message):
        Trainer(model).fit(rows, Y)
    with pytest.raises(ValueError, match=message):
        Trainer(model, max_iter=1).fit(X, Y).predict(rows)


@either_model
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": spoiled(Y, np.nan)}, "y contains NaN"),
        ({"y": Y[:50]}, "90 rows and y has 50"),
        ({"y": TARGETS["multi"]}, r"predicts shape \[1\], but y has shape \[3\]"),
        ({"y": Y, "sample_weight": spoiled(np.ones(90), -1)}, "must not be negative"),
        ({"y": Y, "sample_weight": np.zeros(90)}, "all zero"),
        ({"y": Y, "X_val": X}, "X_val and y_val"),
    ],
)
def test_bad_targets(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        Trainer(model).fit(X, **arguments)


@pytest.mark.parametrize(
    ("trainer", "y", "message"),
    [
        (Trainer(LogisticRegression().fit(X, CODES)), spoiled(CODES, 9), r"does not know: \[9\]"),
        (OrtClassifier(network()), spoiled(CODES, 9), "3 classes, but y has the 4 labels"),
        (Trainer(network()), CODES, "OrtClassifier or OrtRegressor"),
        (Trainer(network(width=1)), TARGETS["binary"], "OrtClassifier or OrtRegressor"),
        (Trainer(network("y = Sigmoid(z)", width=1)), Y, "continuous.*OrtRegressor"),
        (OrtRegressor(LogisticRegression()), CODES, "Use OrtClassifier"),
        (Trainer(HuberRegressor()), TARGETS["multi"], "predicts one target"),
        (Trainer(learning_loss="poisson"), Y, "needs y ≥ 0"),
        (Trainer(network(width=1), learning_loss="poisson"), abs(Y), "must end in Exp"),
        (Trainer(PoissonRegressor(), learning_loss="huber"), abs(Y), "would fit the logarithm"),
        (Trainer(), TARGETS["binary"], "holds text.*OrtClassifier"),
        (
            OrtClassifier(),
            pd.Series([pd.NA, *TARGETS["binary"][1:]], dtype="string"),
            "missing|NaN",
        ),
        (OrtRegressor(learning_loss="hinge"), Y, "is for classifiers"),
        (OrtRegressor(class_weight="balanced"), Y, "needs a classifier"),
        (OrtClassifier(network(), ["w3"]), CODES, "'w3', which matches no weight.*'w2'"),
        (OrtClassifier(network(), 3), CODES, "has 2 layers"),
        (OrtClassifier(network(), output="zz"), CODES, "no tensor 'zz'"),
        (Trainer(head="append"), Y, "ONNX models only"),
        (Trainer(learning_loss="hubber"), Y, "Unknown name 'hubber'"),
        (Trainer(learning_loss=HuberLearningLoss(-1)), Y, "delta of HuberLearningLoss"),
        (Trainer(learning_rate=LearningRateAdam(learning_rate="linear")), Y, "must be one of"),
        (Trainer(learning_rate=LearningRateSGD(learning_rate=lambda t: -1)), Y, "step size -1"),
        (Trainer(max_iter=0), Y, "max_iter"),
        (Trainer(dtype="int8"), Y, "dtype must be"),
        (Trainer(device="tpu"), Y, "device must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(trainer, y, message):
    with pytest.raises(ValueError, match=message):
        trainer.fit(X, y)
    assert not hasattr(trainer, "n_features_in_")


@pytest.mark.parametrize(
    "parameters",
    [
        {"model": LinearRegression},
        {"batch_size": 2.5},
        {"learning_rate": LearningRateAdam},
        {"shuffle": "no"},
    ],
    ids=str,
)
def test_parameters_of_the_wrong_type(parameters):
    with pytest.raises(TypeError):
        Trainer(**parameters).fit(X, Y)


def test_columns_in_another_order():
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="fitted on the columns"):
        Trainer(LinearRegression().fit(frame, Y)).fit(frame[list("dcba")], Y)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", network().SerializeToString()[:200]])
def test_a_file_that_is_not_onnx(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.onnx' is not an ONNX model"):
        Trainer(path).fit(X, Y)


@either_model
@pytest.mark.parametrize("max_iter", [1, 2, 100])
@pytest.mark.parametrize("batch_size", [10, 90])
def test_divergence_leaves_everything_whole(model, max_iter, batch_size):
    if not isinstance(model, LinearRegression):
        model = Trainer(LinearRegression(), max_iter=1).fit(X, Y).get_trained_onnx()
    before = copy.deepcopy(model)
    trainer = Trainer(model, learning_rate=0.01, max_iter=2, warm_start=True).fit(X, Y)
    predicted = trainer.predict(X)

    trainer.set_params(learning_rate=1.0, max_iter=max_iter, batch_size=batch_size)
    with pytest.raises(ConvergenceError, match=r"diverged.*Scale the features.*lower eta0"):
        trainer.fit(X + 1e6, Y)
    with pytest.raises(ValueError, match="NaN"):
        trainer.set_params(warm_start=False).fit(
            pd.DataFrame(spoiled(X, np.nan), columns=list("abcd")), Y
        )

    np.testing.assert_array_equal(trainer.predict(X), predicted)
    assert trainer.n_iter_ == 2
    assert not hasattr(trainer, "feature_names_in_")
    np.testing.assert_equal(getattr(model, "coef_", model), getattr(before, "coef_", before))
