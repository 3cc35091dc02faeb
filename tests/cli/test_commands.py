from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import log_loss, r2_score

from onnxtrain import LearningRateAdam, OrtClassifier
from onnxtrain.model.metadata import read_entry
from tests.cli import samples
from tests.cli.samples import CLASSES, LABELS, QUICK, X, columns_of, metrics_of, weights_of
from tests.support import normal, parse, run

pytest.importorskip("pyarrow")
FIT = f"fit model.onnx data.csv --target y -o out.onnx {QUICK}"


def predictions(outcome):
    return columns_of(outcome.out)["prediction"]


def test_plain_logits_keep_the_labels_and_columns_they_were_trained_on(succeed):
    samples.linear()
    samples.table(y=LABELS)
    fit = succeed(FIT)
    before, after = metrics_of(fit.out)["loss"]
    assert after < before / 2
    assert "on 54 rows" in fit.out
    assert "6 held-out rows" in fit.out
    assert "taking them as 'ant', 'bee', 'cat'" in fit.err

    (logits,) = run(onnx.load("out.onnx"), X)
    samples.write_csv("new.csv", {"C": X[:, 2], "id": range(60), "a": X[:, 0], "b": X[:, 1]})
    predict = succeed("predict out.onnx new.csv --probabilities")
    assert "left out 'id'" in predict.err
    assert predictions(predict) == CLASSES[logits.argmax(1)].tolist()
    chances = np.array([columns_of(predict.out)[f"probability_{c}"] for c in CLASSES], float).T
    np.testing.assert_allclose(chances, softmax(logits, 1), atol=1e-6)
    assert metrics_of(succeed("score out.onnx data.csv").out) == {
        "accuracy": [pytest.approx(np.mean(CLASSES[logits.argmax(1)] == LABELS), 1e-5)],
        "loss": [pytest.approx(log_loss(LABELS, softmax(logits, 1)), 1e-4)],
    }
    assert "labels    'ant', 'bee', 'cat'" in succeed("inspect out.onnx").out


def test_labels_stay_on_their_scores_when_some_are_absent_or_new(succeed, fail):
    samples.linear(W=5 * np.eye(3))
    samples.table(y=LABELS)
    succeed(FIT)
    samples.table("some.csv", LABELS != "ant", y=LABELS)
    assert metrics_of(succeed("score out.onnx some.csv").out)["accuracy"][0] > 0.9
    succeed("fit out.onnx some.csv --target y -o again.onnx --learning-rate 1e-6 --max-iter 1")
    assert np.mean(predictions(succeed("predict again.onnx data.csv")) == LABELS) > 0.9
    samples.table("new.csv", y=[*LABELS[:-1], "dog"])
    assert "new.csv, line 61, column 'y': 'dog' is not one of" in fail("score out.onnx new.csv")


def test_fit_gives_the_weights_of_the_estimator(succeed):
    model = samples.linear(ending="Softmax")
    weights = np.arange(60) % 3
    samples.table(y=LABELS, w=weights)
    flags = "--batch-size 16 --random-state 3 --weights-to-train W --class-weight balanced"
    outcome = succeed(f"{FIT} {flags} --sample-weight w --validation-fraction 0 --verbose")
    assert "40/40" in outcome.err
    expected = OrtClassifier(
        model,
        "W",
        learning_rate=LearningRateAdam(0.1),
        max_iter=40,
        tol=None,
        batch_size=16,
        random_state=3,
        class_weight="balanced",
    ).fit(X, LABELS, weights)
    saved = onnx.load("out.onnx")
    assert [entry.key for entry in saved.metadata_props] == ["onnxtrain"]
    from_python = expected.get_trained_onnx()
    for each in (saved, from_python):
        assert read_entry(each)["labels"] == sorted(set(LABELS))
        each.ClearField("metadata_props")
    assert saved == from_python


def test_scoring_and_accumulation_are_those_of_the_estimator(succeed):
    model = samples.linear(ending="Softmax")
    samples.table(y=LABELS)
    flags = "--batch-size 8 --accumulate-steps 3 --random-state 3 --early-stopping"
    succeed(f"{FIT} {flags} --validation-data data.csv --scoring f1_macro")
    by_loss = OrtClassifier(model, learning_rate=LearningRateAdam(0.1), max_iter=40, tol=None)
    by_loss.set_params(batch_size=8, accumulate_steps=3, random_state=3, early_stopping=True)
    by_score = clone(by_loss).set_params(scoring="f1_macro")
    for trainer in (by_score, by_loss):
        trainer.fit(X, LABELS, X_val=X, y_val=LABELS)
    expected, other = by_score.trained_coef_["W"], by_loss.trained_coef_["W"]
    np.testing.assert_array_equal(weights_of("out.onnx")["W"], expected)
    assert abs(expected - other).max() > 0.01


def test_a_table_from_a_spreadsheet_gives_the_same_model(succeed):
    samples.linear()
    samples.table(y=LABELS)
    succeed(FIT)
    clean = Path("out.onnx").read_bytes()
    lines = Path("data.csv").read_text().replace(",", " ;").replace(".", ",").splitlines()
    rows = [f"{n or ''};{line}" for n, line in enumerate(lines)]
    Path("data.csv").write_bytes("\r\n".join(["Insects;;;;", "", *rows, ";;;;"]).encode("utf-16"))
    notes = succeed(FIT).err
    assert Path("out.onnx").read_bytes() == clean
    assert "skipped 1 row above the header" in notes
    assert "left out the saved index" in notes


def test_metrics_are_those_of_the_validation_data(succeed):
    model = samples.linear(width=2, rows=4)
    y = X @ normal(3, 2, seed=1)
    samples.table("data.csv", slice(40), y1=y[:, 0], y2=y[:, 1])
    samples.table("held.csv", slice(40, None), y1=y[:, 0], y2=y[:, 1])
    fit = succeed(f"{FIT.replace('target y', 'target y*')} --validation-data held.csv")
    outputs = [
        np.vstack([run(m, part)[0] for part in np.split(X[40:], 5)])
        for m in (model, onnx.load("out.onnx"))
    ]
    expected = [r2_score(y[40:], output) for output in outputs]
    assert metrics_of(fit.out)["r2"] == pytest.approx(expected, 1e-4)
    predicted = columns_of(succeed("predict out.onnx held.csv").out)
    assert list(predicted) == ["prediction_y1", "prediction_y2"]
    np.testing.assert_allclose(np.float32(list(predicted.values())).T, outputs[1], atol=1e-5)


def test_a_class_with_one_row_is_not_held_out(succeed):
    samples.linear()
    samples.table(rows=slice(12), y=["ant"] * 5 + ["bee"] + ["cat"] * 54)
    assert "Classes: 'ant', 'bee', 'cat'" in succeed(f"{FIT} --validation-fraction 0.9").out


def test_an_unclear_task_asks_for_the_flag(succeed, fail):
    samples.linear()
    samples.table(y=X.argmax(1))
    assert "--task classification or --task regression" in fail(FIT)
    succeed(f"{FIT} --task classification")
    assert set(predictions(succeed("predict out.onnx data.csv"))) == {"0", "1", "2"}


def test_a_new_head_takes_new_labels(succeed, fail):
    samples.linear(width=5, ending="Softmax")
    samples.table(y=LABELS)
    assert "--head replace" in fail(FIT)
    succeed(f"{FIT} --head replace")
    assert predictions(succeed("predict out.onnx data.csv")) == list(
        run(onnx.load("out.onnx"), X)[0]
    )


def test_the_loss_of_the_fit_is_used_later(succeed, fail):
    samples.linear()
    samples.table(y=X.argmax(1))
    fit = succeed(f"{FIT} --learning-loss hinge --validation-fraction 0")
    score = succeed("score out.onnx data.csv")
    assert metrics_of(score.out)["loss"] == metrics_of(fit.out)["loss"][1:]
    assert "gives no probabilities" in fail("predict out.onnx data.csv --probabilities")


def test_several_labels_for_each_row(succeed):
    samples.linear(width=2)
    samples.table(y=X[:, 0] > 0, z=(X[:, 1] > 0) * 1)
    succeed(f"{FIT} --target z --task classification")
    predicted = columns_of(succeed("predict out.onnx data.csv").out)
    assert list(predicted) == ["prediction_y", "prediction_z"]
    np.testing.assert_array_equal(
        np.int64(list(predicted.values())).T, run(onnx.load("out.onnx"), X)[0] > 0
    )


@pytest.mark.parametrize(
    ("width", "ending", "expected"),
    [
        (3, "Softmax", lambda output: output.argmax(1)),
        (1, "Sigmoid", lambda output: output[:, 0] > 0.5),
        (2, "Sigmoid", lambda output: output > 0.5),
        (1, "Identity", lambda output: output[:, 0]),
    ],
)
def test_a_model_that_was_never_fitted_predicts_as_it_is(succeed, width, ending, expected):
    model = samples.linear(width=width, ending=ending)
    np.savez("data.npz", X=X, name=LABELS)
    succeed("predict model.onnx data.npz --keep name -o out.npz")
    with np.load("out.npz") as result:
        np.testing.assert_allclose(result["prediction"], expected(run(model, X)[0]), atol=1e-6)
        assert result["name"].tolist() == LABELS.tolist()


def test_a_label_for_each_token(succeed):
    text = "g (int64[N, T] ids) => (float[N, T, 3] logits) { logits = Gather(E, ids) }"
    onnx.save(parse(text, E=normal(6, 3)), "model.onnx")
    ids = np.arange(120).reshape(24, 5) % 6
    tags = np.array([10, 20, 30])[ids % 3]
    np.savez("data.npz", ids=ids, y=np.where(np.arange(5) == 4, -100, tags))
    succeed(f"{FIT.replace('.csv', '.npz')} --task classification")
    assert metrics_of(succeed("score out.onnx data.npz").out)["accuracy"] == [1]
    np.savez("short.npz", ids=ids[:, :2])
    succeed("predict out.onnx short.npz -o out.npz")
    with np.load("out.npz") as result:
        np.testing.assert_array_equal(result["prediction"], tags[:, :2])


def test_inputs_find_their_columns_by_name_and_keep_their_types(succeed, fail):
    text = """g (float[N, 1] unit_price, string[N, 1] zip) => (float[N, 1] Y) {
        filled = ai.onnx.ml.Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(unit_price)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["007", "7"], zeros = 0>(zip)
        flat = Flatten(hot)
        both = Concat<axis = 1>(filled, flat)
        Y = MatMul(both, W)
    }"""  # noqa: E501
    onnx.save(parse(text, W=np.float32([[1], [10], [20]])), "model.onnx")
    Path("data.csv").write_text("zip,Unit price\n007,1.5\n7,\n")
    assert predictions(succeed("predict model.onnx data.csv")) == ["11.5", "20"]
    Path("data.csv").write_text("zip,Unit price\n007,1.5\n07,2\n")
    assert "line 3, column 'zip': '07' is not one of" in fail("predict model.onnx data.csv")


def test_features_choose_and_order_the_columns(succeed, fail):
    samples.linear(W=np.eye(3), ending="Softmax")
    samples.table(id=range(60))
    assert "takes 3 values for each row, but data.csv gives 4" in fail(
        "predict model.onnx data.csv"
    )
    plain = succeed("predict model.onnx data.csv --ignore id")
    turned = succeed("predict model.onnx data.csv --features c --features [ab]")
    assert np.int64(predictions(plain)).tolist() == X.argmax(1).tolist()
    assert np.int64(predictions(turned)).tolist() == X[:, [2, 0, 1]].argmax(1).tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target z", "data.csv has no column 'z' for the target. It has 'a', 'b', 'c', 'y'."),
        ("--max-iter 0", "--max-iter must be an integer"),
        ("--learning-rate fast", "--learning-rate: Unknown name 'fast'"),
        ("--learning-loss huber:width=2", "--learning-loss: "),
        ("--weights-to-train V", "--weights-to-train has 'V', which matches no weight"),
        ("--output-tensor logit", "The model has no tensor 'logit'"),
        ("--validation-fraction 0 --early-stopping", "--early-stopping needs held-out rows"),
        ("--scoring r2", "--scoring needs --early-stopping"),
        ("--early-stopping --scoring nearness", "nearness"),
        ("--early-stopping --scoring accuracy", "This came from scoring"),
        ("--validation-data none.csv", "none.csv: No such file or directory."),
        ("--sample-weight a", "column 'a': the weight '-"),
        ("--learning-rate 1e9", "Training diverged"),
    ],
)
def test_an_error_is_one_message_and_leaves_no_file(fail, flags, message):
    samples.linear(width=1)
    samples.table(y=X[:, 0])
    assert message in fail(f"{FIT} {flags}")
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "model.onnx"]


@pytest.mark.parametrize(("entry", "message"), [("[", "damaged"), ('{"format": 2}', "newer")])
def test_a_record_that_cannot_be_read_is_refused(fail, entry, message):
    model = samples.linear()
    onnx.helper.set_model_props(model, {"onnxtrain": entry})
    onnx.save(model, "model.onnx")
    assert message in fail("inspect model.onnx")


def test_only_the_last_layers_train(succeed):
    text = "g (float[N, 3] X) => (float[N, 1] Y) { h = MatMul(X, A) Y = MatMul(h, B) }"
    onnx.save(parse(text, A=normal(3, 2), B=normal(2, 1)), "model.onnx")
    samples.table(y=X[:, 0])
    succeed(f"{FIT} --weights-to-train 1")
    before, after = weights_of("model.onnx"), weights_of("out.onnx")
    assert [name for name in before if (before[name] != after[name]).any()] == ["B"]
