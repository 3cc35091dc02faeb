"""A saved file records its loss and its columns, and training it again follows them."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn import linear_model as lm
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC, LinearSVR

import onnxtrain
from onnxtrain import OrtClassifier, OrtRegressor, QuantileLearningLoss, compat
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.cli import main
from tests.estimator.samples import CODES, TARGETS, X, network
from tests.support import require_extra

STILL = {"learning_rate": 1e-30, "max_iter": 1}
QUICK = {"learning_rate": 0.1, "max_iter": 3, "random_state": 0}
Y = TARGETS["single"]
UPPER = QuantileLearningLoss(np.float32(0.75))


def entry(model):
    return json.loads({item.key: item.value for item in model.metadata_props}["onnxtrain"])


def upper_quantile(**options):
    return OrtRegressor(network(width=1), learning_loss=UPPER, **QUICK, **options).fit(X, Y)


def pinball(trainer):
    residual = Y - trainer.predict(X)
    return np.maximum(0.75 * residual, -0.25 * residual)


def squares(trainer):
    return (Y - trainer.predict(X)) ** 2 / 2


@pytest.mark.parametrize(
    ("model", "loss", "y"),
    [
        (lm.QuantileRegressor(quantile=0.9, alpha=0), "auto", Y),
        (lm.HuberRegressor(), "auto", Y),
        (LinearSVR(epsilon=0.5), "auto", Y),
        (lm.PoissonRegressor(), "auto", TARGETS["counts"]),
        (lm.GammaRegressor(), "auto", TARGETS["counts"] + 1),
        (LinearSVC(), "auto", TARGETS["binary"]),
        (lm.SGDClassifier(), "auto", TARGETS["multiclass"]),
        (lm.RidgeClassifier(), "auto", TARGETS["binary"]),
        (lm.RidgeClassifier(), "auto", TARGETS["multiclass"]),
        (network(), "hinge", CODES),
        (network(), onnxtrain.NegLogLearningLoss("ovr"), CODES),
        (network("y = Exp(z)", width=1), "tweedie", TARGETS["counts"]),
    ],
)
def test_a_saved_file_trains_on_with_its_loss(model, loss, y):
    first = trainer = Trainer(model, learning_loss=loss, **QUICK).fit(X, y)
    for _ in range(2):
        trainer = Trainer(trainer.get_trained_onnx(), **STILL)
        assert is_classifier(trainer) == is_classifier(first)
        trainer.fit(X, y).partial_fit(X, y)
        np.testing.assert_allclose(trainer.losses(X, y), first.losses(X, y), atol=1e-5)
        assert hasattr(trainer, "predict_proba") == hasattr(first, "predict_proba")


@pytest.mark.parametrize("model", [None, network(width=1)])
def test_a_whole_pipeline_records_its_loss(model):
    trainer = OrtRegressor(model, learning_loss=UPPER, **QUICK)
    saved = onnxtrain.to_onnx(make_pipeline(StandardScaler(), trainer).fit(X, Y), X)
    again = Trainer(saved, **STILL).fit(X, Y)
    np.testing.assert_allclose(again.losses(X, Y), pinball(again), atol=1e-5)


def test_a_file_with_nothing_to_record_gets_no_entry():
    assert not OrtClassifier(network(), **QUICK).fit(X, CODES).get_trained_onnx().metadata_props


def test_another_name_for_the_same_scores_keeps_the_record():
    again = Trainer(upper_quantile(output="z").get_trained_onnx(), **STILL).fit(X, Y)
    np.testing.assert_allclose(again.losses(X, Y), pinball(again), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"learning_loss": "squared_error"}, {"head": "replace"}, {"output": "other"}]
)
def test_the_record_gives_way(options):
    saved = upper_quantile().get_trained_onnx()
    saved.graph.node.append(onnx.helper.make_node("Neg", ["z"], ["other"]))
    trainer = OrtRegressor(saved, **STILL, **options).fit(X, Y).partial_fit(X, Y)
    np.testing.assert_allclose(trainer.losses(X, Y), squares(trainer), atol=1e-4)
    assert "learning_loss" not in entry(trainer.get_trained_onnx())


def test_a_users_own_loss_is_named():
    class Cubic(onnxtrain.BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return abs(predicted - expected) ** 3

    saved = OrtRegressor(learning_loss=Cubic(), **STILL).fit(X, Y).get_trained_onnx()
    with pytest.warns(UserWarning, match="trained with Cubic"):
        Trainer(saved, **STILL).fit(X, Y)


def test_a_loss_that_release_0_1_0_recorded_is_named_but_not_followed():
    saved = upper_quantile().get_trained_onnx()
    older = {"format": 1, "task": "regression", "learning_loss": ["HuberLearningLoss", {}]}
    onnx.helper.set_model_props(saved, {"onnxtrain": json.dumps(older)})
    with pytest.warns(UserWarning, match="recorded HuberLearningLoss"):
        trainer = Trainer(saved, **STILL).fit(X, Y)
    np.testing.assert_allclose(trainer.losses(X, Y), squares(trainer), atol=1e-4)


def test_a_loss_that_cannot_be_rebuilt_is_refused():
    saved = upper_quantile().get_trained_onnx()
    changed = entry(saved) | {"learning_loss": ["FutureLearningLoss", {}]}
    onnx.helper.set_model_props(saved, {"onnxtrain": json.dumps(changed)})
    with pytest.raises(ValueError, match=r"set learning_loss.*FutureLearningLoss"):
        Trainer(saved, **STILL).fit(X, Y)


def test_the_command_line_follows_a_fit_in_python(tmp_path, capsys):
    require_extra("cli")
    frame = pd.DataFrame(X, columns=list("abcd"))
    trainer = OrtRegressor(network(width=1), learning_loss=UPPER, **QUICK).fit(frame, Y)
    model, data, again = (str(tmp_path / name) for name in ("m.onnx", "rows.csv", "again.onnx"))
    onnx.save(trainer.get_trained_onnx(), model)
    frame.assign(y=Y)[list("dcyab")].to_csv(data, index=False)

    assert main(["score", model, data, "--target", "y"]) == 0
    printed = capsys.readouterr()
    scores = {name: float(x) for name, x in map(str.split, printed.out.splitlines())}
    wanted = {"r2": trainer.score(frame, Y), "loss": trainer.losses(frame, Y).mean()}
    assert scores == pytest.approx(wanted, rel=1e-4)
    assert not printed.err

    assert main(["fit", model, data, "--target", "y", "--max-iter", "1", "-o", again]) == 0
    assert entry(onnx.load(again))["learning_loss"] == ["QuantileLearningLoss", {"quantile": 0.75}]
    with pytest.raises(ValueError, match="where the model was trained on 'a'"):
        Trainer(model, **STILL).fit(frame[list("bacd")], Y)


def test_labels_that_the_graph_lacks_stay_on_their_scores():
    names = np.array(["ant", "bee", "cow"])[CODES]
    first = OrtClassifier(network(), **QUICK).fit(X, names)
    saved, some = first.get_trained_onnx(), names != "ant"
    again = OrtClassifier(saved, **STILL).fit(X[some], names[some])
    np.testing.assert_array_equal(again.predict(X), first.predict(X))

    later = np.where(some, names, "bat")
    with pytest.raises(ValueError, match="head='extend'"):
        OrtClassifier(saved, **STILL).fit(X, later)
    wider = OrtClassifier(saved, head="extend", **STILL).fit(X, later)
    np.testing.assert_array_equal(wider.predict(X), first.predict(X))
    assert entry(wider.get_trained_onnx())["labels"] == ["ant", "bat", "bee", "cow"]


@pytest.mark.parametrize("y", [CODES, np.array(["x", "y", "z"])[CODES]])
def test_column_numbers_and_wholly_other_labels_replace_the_recorded_ones(y):
    saved = OrtClassifier(network(), **QUICK).fit(X, CODES + 1).get_trained_onnx()
    again = OrtClassifier(saved, **STILL).fit(X, y)
    np.testing.assert_array_equal(again.classes_, np.unique(y))
    assert entry(again.get_trained_onnx()).get("labels") in (None, ["x", "y", "z"])


def test_a_fit_in_compat_leaves_no_record_of_an_earlier_loss():
    front = compat.OrtGradientForwardBackwardOptimizer(
        upper_quantile().get_trained_onnx(), max_iter=1, warm_start=True
    )
    again = Trainer(front.fit(X, Y).get_trained_onnx(), **STILL).fit(X, Y)
    np.testing.assert_allclose(again.losses(X, Y), squares(again), atol=1e-4)
