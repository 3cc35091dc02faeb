"""`fit` on a table alone."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_gamma_deviance, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.cli import samples
from tests.cli.samples import LABELS, QUICK, X, columns_of, metrics_of, weights_of
from tests.support import normal, run

pytest.importorskip("pyarrow")
pytest.importorskip("openpyxl")
pd = pytest.importorskip("pandas")
slow = pytest.mark.slow

FIT = f"fit data.csv --target y -o out.onnx {QUICK}"
ROWS = np.arange(60)
CITY = np.array(["Oslo", "São Paulo", "Rome", None] * 15)
FEATURES = pd.DataFrame(
    {
        "income": np.where(ROWS % 7 == 3, np.nan, 50_000 + 9_000 * X[:, 0].astype(float)).round(),
        "city": CITY,
        "dose": (X[:, 1].astype(float) / 1000).round(6),
        "member": ROWS % 3 == 0,
        "store_id": np.where(ROWS % 11 == 0, np.nan, ROWS % 5),
    }
)
USELESS = {
    "n": (ROWS + 100, "numbers the rows"),
    "CustomerID": (ROWS * 37 % 1009, "has 60 values in 60 rows"),
    "name": ([f"person {n % 50}" for n in ROWS], "has 50 values in 60 rows"),
    "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS % 4, "D"), "holds"),
    "unit": ("kg", "has only one value"),
    "comment": (None, "is empty"),
}
SIGNAL = X[:, 0] * (ROWS % 7 != 3) - X[:, 1] + 2 * (CITY == "Rome")
CHOICE = np.where(SIGNAL + normal(60, seed=5) / 2 > 0.5, "yes", "no")


def everyday(y):
    return FEATURES.assign(y=y, **{name: values for name, (values, _) in USELESS.items()})


def predictions(outcome):
    return np.array(columns_of(outcome.out)["prediction"])


def on_onnxruntime(path):
    feeds = {name: FEATURES[[name]].to_numpy(np.float32) for name in ("income", "dose", "member")}
    feeds["city"] = FEATURES[["city"]].fillna("nan").to_numpy(object)
    feeds["store_id"] = np.array([[f"{x:.0f}"] for x in FEATURES["store_id"]], object)
    return onnxruntime.InferenceSession(path).run(None, feeds)


def test_a_linear_model_is_that_of_the_usual_pipeline(succeed):
    everyday(CHOICE).to_parquet("data.parquet")
    rate = "--learning-rate nesterov:eta0=0.5,learning_rate=constant --max-iter 300 --tol none"
    fit = succeed(f"fit data.parquet --target y -o out.onnx --validation-fraction 0 {rate}")
    for name, (_, reason) in USELESS.items():
        assert f"left out {name!r}, which {reason}" in fit.err
    assert "taking 'city', 'store_id' as categories" in fit.err
    assert "missing values in 'income' are taken as the column's median" in fit.err

    scaled = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), ["city", "store_id"]), remainder=scaled)
    expected = make_pipeline(columns, LogisticRegression(tol=1e-8)).fit(FEATURES, CHOICE)
    labels, chances = on_onnxruntime("out.onnx")
    np.testing.assert_allclose(chances, expected.predict_proba(FEATURES), atol=1e-3)
    assert predictions(succeed("predict out.onnx data.parquet")).tolist() == labels.tolist()
    scored = metrics_of(succeed("score out.onnx data.parquet").out)
    assert scored == {name: pytest.approx(x, 1e-4) for name, x in metrics_of(fit.out).items()}
    assert "The model can be trained" in succeed("inspect out.onnx").out


def test_an_mlp_regresses_large_numbers_and_trains_further(succeed):
    y = 200_000 + 30_000.5 * SIGNAL
    everyday(y).to_excel("data.xlsx", index=False, engine="openpyxl")
    fit = succeed("fit data.xlsx --target y -o out.onnx --hidden-layer-sizes 16,8")
    assert "an MLP regressor with 2 hidden layers of 16, 8 units" in fit.err
    assert (16, 8) in [array.shape for array in weights_of("out.onnx").values()]
    assert r2_score(y, on_onnxruntime("out.onnx")[0]) > 0.8
    again = succeed("fit out.onnx data.xlsx -o again.onnx --max-iter 2")
    assert metrics_of(again.out)["r2"][0] == pytest.approx(metrics_of(fit.out)["r2"][0], 1e-3)


@slow
def test_each_format_gives_the_same_model(succeed):
    data = everyday(CHOICE).astype({"store_id": "Int64"})
    data.to_csv("data.csv")
    data.to_excel("data.xlsx", engine="openpyxl")
    data.to_feather("data.feather")
    found = []
    for name in ("data.csv", "data.xlsx", "data.feather"):
        succeed(FIT.replace("data.csv", name))
        found.append(Path("out.onnx").read_bytes())
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("y", "flags"),
    [
        ((X[:, 0] > 0) * 1, ""),
        pytest.param(X[:, 0] > 0, "", marks=slow),
        pytest.param(X[:, 0] > 0, "--architecture mlp", marks=slow),
        pytest.param(LABELS, "--architecture mlp --dtype float64", marks=slow),
        pytest.param(LABELS, "--dtype float64 --categorical few", marks=slow),
        pytest.param(LABELS, "--learning-loss hinge", marks=slow),
        pytest.param(X.argmax(1) * 10 - 3, "--task classification", marks=slow),
        pytest.param(X.argmax(1) + 2**40, "--task classification", marks=slow),
    ],
)
@pytest.mark.parametrize("name", ["data.parquet", pytest.param("data.csv", marks=slow)])
def test_labels_come_back_as_they_were_given(succeed, name, y, flags):
    data = pd.DataFrame(X, columns=list("abc")).assign(y=y, few=ROWS % 2)
    data.to_csv(name, index=False) if name.endswith("csv") else data.to_parquet(name)
    succeed(f"{FIT.replace('data.csv', name)} {flags}")
    succeed(f"fit out.onnx {name} -o again.onnx --max-iter 1 --learning-rate 1e-9")
    found = predictions(succeed(f"predict again.onnx {name}"))
    right = np.mean(np.strings.lower(found) == np.strings.lower(y.astype(str)))
    assert right > 0.85
    scored = metrics_of(succeed(f"score out.onnx {name}").out)
    assert scored["accuracy"] == [pytest.approx(right, 1e-4)]


@slow
@pytest.mark.parametrize("architecture", ["linear", "mlp"])
@pytest.mark.parametrize("y", [X, (X > 0) * 1], ids=["numbers", "labels"])
def test_several_targets(succeed, architecture, y):
    samples.table(y=y[:, 0], z1=y[:, 1], z2=y[:, 2])
    fit = succeed(f"{FIT} --target z* --architecture {architecture} --validation-fraction 0")
    found = columns_of(succeed("predict out.onnx data.csv").out)
    assert list(found) == ["prediction_y", "prediction_z1", "prediction_z2"]
    assert np.abs(np.float32(list(found.values())).T - y).mean() < 0.2
    loss = metrics_of(succeed("score out.onnx data.csv").out)["loss"]
    assert loss == pytest.approx(metrics_of(fit.out)["loss"], 1e-3)


@pytest.mark.parametrize("architecture", ["linear", pytest.param("mlp", marks=slow)])
def test_a_loss_of_the_logarithm_gets_a_model_that_ends_in_exp(succeed, architecture):
    samples.table(y=(y := np.exp(X[:, 0] + normal(60, seed=2) / 5)))
    succeed(f"{FIT} --learning-loss gamma --architecture {architecture}")
    loss = mean_gamma_deviance(y, run(onnx.load("out.onnx"), X)[0][:, 0]) / 2
    assert loss < 0.1
    assert metrics_of(succeed("score out.onnx data.csv").out)["loss"] == [pytest.approx(loss, 1e-3)]


@slow
def test_any_names_of_columns_will_do(succeed):
    names = ["a b", "a_b", "label", "1", "größe", "年齢", "X", "probabilities", "coef", "%"]
    columns = dict(zip(names, normal(10, 60, seed=4), strict=True)) | {"a-b": CITY.astype(str)}
    samples.write_csv("data.csv", columns | {"y": np.where(columns["a_b"] > 0, "up", "down")})
    fit = succeed(f"{FIT} --validation-fraction 0")
    loss = metrics_of(succeed("score out.onnx data.csv").out)["loss"]
    assert loss == pytest.approx(metrics_of(fit.out)["loss"], 1e-3)
    succeed("fit out.onnx data.csv -o again.onnx --max-iter 1")


@slow
def test_arrays_are_numbers(succeed):
    np.savez("data.npz", image=X.reshape(60, 3, 1), extra=normal(60, seed=1), y=LABELS)
    succeed(FIT.replace(".csv", ".npz"))
    assert np.mean(predictions(succeed("predict out.onnx data.npz")) == LABELS) > 0.85


def test_flags_overrule_what_would_be_left_out_and_unknown_categories_are_told(succeed):
    samples.table(n=ROWS, few=ROWS % 3, y=ROWS / 7)
    fit = succeed(f"{FIT} --features n --features few --categorical few")
    assert "Features: 'n', 'few'" in fit.out
    samples.table(n=ROWS, few=ROWS % 4)
    assert "in 15 rows, 'few' has a category that" in succeed("predict out.onnx data.csv").err


@slow
def test_rare_categories_count_as_unknown(succeed):
    word = [f"w{n}" for n in [*range(100)] * 3 + [*range(100, 120)]]
    samples.write_csv("data.csv", {"word": word, "y": [len(w) + 0.5 for w in word]})
    assert "only the 100 commonest" in succeed(f"{FIT} --validation-fraction 0").err
    found = predictions(succeed("predict out.onnx data.csv"))
    assert len(set(found[300:])) == 1
    assert np.abs(np.float32(found[:10]) - 2.5).max() < 0.4


@slow
def test_held_out_rows_weights_checkpoints_and_new_labels(succeed):
    data = everyday(CHOICE).assign(w=ROWS % 3)
    data[:40].to_csv("data.csv", index=False)
    data[40:].to_csv("held.csv", index=False)
    flags = "--validation-data held.csv --early-stopping --sample-weight w --checkpoint saved"
    fit = succeed(f"{FIT} {flags} --architecture mlp --class-weight balanced")
    assert "'w'" not in fit.out
    loss = metrics_of(succeed("score out.onnx held.csv").out)["loss"]
    assert loss == pytest.approx(metrics_of(fit.out)["loss"], 1e-3)
    data.assign(y=np.where(CITY == "Oslo", "maybe", CHOICE)).to_csv("more.csv", index=False)
    succeed(f"fit out.onnx more.csv -o again.onnx --head extend {QUICK}")
    found = predictions(succeed("predict again.onnx more.csv"))
    assert np.mean((found == "maybe") == (CITY == "Oslo")) > 0.9


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"y": ROWS % 5}, "", "holds 5 whole numbers, which may be labels or amounts. Pass --task"),
        ({"y": [f"{n} kg" for n in ROWS]}, "", "holds text that hardly repeats"),
        ({"y": ["", *LABELS[1:]]}, "", "line 2, column 'y': the label is missing"),
        ({"y": "ant"}, "", "needs two classes or more"),
        ({"d": ["few", *ROWS[1:]]}, "", "'few' is not a number.*--categorical or --ignore"),
        ({"d": [f"${n},000" for n in ROWS]}, "", "line 2, column 'd': .* is a number with a unit"),
        ({}, "--ignore [abc]", "has no column to learn from"),
        ({}, "--head replace", "--head needs a MODEL"),
        ({}, "--architecture linear --hidden-layer-sizes 4", "no --hidden-layer-sizes"),
    ],
)
def test_what_is_unclear_is_asked(fail, columns, flags, message):
    pd.DataFrame(X, columns=list("abc")).assign(**{"y": LABELS} | columns).to_csv("data.csv")
    assert re.search(message, fail(f"{FIT} {flags}"))


def test_a_model_and_a_table_may_have_flags_between_them(succeed, fail):
    samples.linear()
    samples.table(y=LABELS)
    succeed(f"fit model.onnx --target y data.csv -o out.onnx {QUICK}")
    assert "Name the table to train model.onnx on" in fail("fit model.onnx --target y -o out.onnx")
    assert "--target COLUMN" in fail("fit data.csv -o out.onnx")
    assert "is for a new model" in fail("fit model.onnx data.csv -o out.onnx --architecture mlp")


def test_a_whole_number_is_one_category_with_or_without_a_decimal_point(succeed):
    table = pd.DataFrame({"store_id": ROWS % 3, "y": X[:, 0] + ROWS % 3})
    table.astype(float).to_csv("data.csv", index=False)
    table.to_csv("whole.csv", index=False)
    table.to_parquet("whole.parquet")
    succeed(FIT)
    names = ("data.csv", "whole.csv", "whole.parquet")
    assert len({succeed(f"predict out.onnx {name}").out for name in names}) == 1


def test_a_column_that_float32_flattens_gets_a_warning(succeed):
    pd.DataFrame({"time": 1.7e9 + 50.0 * X[:, 0].astype(float), "y": X[:, 0]}).to_csv("data.csv")
    assert "'time' are too close for float32" in succeed(FIT).err
    assert "too close" not in succeed(f"{FIT} --dtype float64").err
