"""An exported pipeline gives the pipeline's result, from a frame and from each kind of file."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

from onnxtrain import OrtClassifier, OrtRegressor, UnsupportedModelError, to_onnx
from tests.cli import samples
from tests.cli.samples import X, columns_of, metrics_of
from tests.support import normal, parse

pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

QUICK = {"learning_rate": 0.1, "max_iter": 5, "random_state": 0}
#: Steps too small to move a weight.
STILL = {"learning_rate": 1e-30, "max_iter": 1}
NUMBERS, TARGET = pd.DataFrame(X, columns=["a", "b", "c"]), X @ [1.0, -2, 3]
CLASSES = (np.arange(60) % 4 == 0) | (X[:, 0] > 1)


def frame(missing=np.nan, colours=("red", "blue", "green")):
    colour = pd.Series([missing, *colours] * 15, dtype=object)
    size = pd.Series(["S", "L", missing] * 20, dtype=object)
    return pd.DataFrame({"colour": colour, "size": size, "a": X[:, 0]})


def fitted(data, *steps):
    encoded = make_column_transformer(
        (make_pipeline(*steps), ["colour", "size"]), remainder="passthrough"
    )
    estimator = OrtClassifier(make_pipeline(encoded, LogisticRegression()), **QUICK)
    estimator.fit(data, CLASSES.astype(int))
    onnx.save(estimator.get_trained_onnx(), "model.onnx")
    return estimator.get_trained_sklearn()


def chances(outcome):
    return np.array(columns_of(outcome.out)["probability_1"], float)


def lenient():
    return OneHotEncoder(handle_unknown="ignore")


def imputer(**parameters):
    return SimpleImputer(strategy="most_frequent", **parameters)


slow = pytest.mark.slow
CASES = [
    pytest.param(np.nan, np.nan, [lenient()], id="a category"),
    pytest.param(None, None, [OneHotEncoder()], id="None as a category"),
    pytest.param("other", np.nan, [lenient()], id="never seen"),
    pytest.param(np.nan, np.nan, [imputer(), OneHotEncoder()], id="imputed"),
    pytest.param(np.nan, np.nan, [OrdinalEncoder(encoded_missing_value=-3)], id="ordinal"),
    pytest.param(np.nan, np.nan, [TargetEncoder()], id="target", marks=slow),
    pytest.param(None, None, [imputer(missing_values=None), lenient()], id="None", marks=slow),
    pytest.param(
        np.nan, np.nan, [SimpleImputer(strategy="constant"), lenient()], id="constant", marks=slow
    ),
    pytest.param(
        "other",
        np.nan,
        [OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)],
        id="ordinal, never seen",
        marks=slow,
    ),
]


@pytest.mark.parametrize(("in_fit", "later", "steps"), CASES)
def test_missing_text_gives_the_result_of_the_pipeline(succeed, in_fit, later, steps):
    pipeline, data = fitted(frame(in_fit), *steps), frame(later)
    expected = pipeline.predict_proba(data)[:, 1]
    data.to_csv("empty.csv", index=False)
    data.to_csv("named.csv", index=False, na_rep="NA")
    data.to_parquet("data.parquet")
    for name in ("empty.csv", "named.csv", "data.parquet"):
        found = chances(succeed(f"predict model.onnx {name} --probabilities"))
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)

    estimator = OrtClassifier("model.onnx", **STILL).fit(data, CLASSES.astype(int))
    estimator = pickle.loads(pickle.dumps(estimator))
    typed = [data.astype({"colour": kind}) for kind in ("str", "string", "category")]
    for given in (data, *typed, pl.read_parquet("data.parquet")):
        np.testing.assert_allclose(estimator.predict_proba(given)[:, 1], expected, atol=1e-5)
    pd.testing.assert_frame_equal(data, frame(later))


@slow
def test_none_gets_past_an_imputer_of_nan_as_it_does_in_the_pipeline(succeed):
    pipeline = fitted(frame(None), SimpleImputer(strategy="constant"), lenient())
    frame(None).to_parquet("data.parquet")
    found = chances(succeed("predict model.onnx data.parquet --probabilities"))
    np.testing.assert_allclose(found, pipeline.predict_proba(frame(None))[:, 1], atol=1e-5)
    estimator = OrtClassifier("model.onnx", **STILL).fit(frame(None), CLASSES.astype(int))
    for data in (frame(None), frame(np.nan)):
        expected = pipeline.predict_proba(data)
        np.testing.assert_allclose(estimator.predict_proba(data), expected, atol=1e-5)


def test_each_column_of_a_text_matrix_has_its_own_missing_value(succeed):
    data = np.array([[None, "S"], ["red", np.nan], [None, np.nan], ["blue", "L"]] * 15, object)
    pipeline = make_pipeline(lenient(), OrtClassifier(**QUICK)).fit(data, CLASSES.astype(int))
    onnx.save(to_onnx(pipeline, data), "model.onnx")
    pd.DataFrame(data).to_csv("data.csv", index=False)
    found = chances(succeed("predict model.onnx data.csv --probabilities"))
    np.testing.assert_allclose(found, pipeline.predict_proba(data)[:, 1], atol=1e-5)


def test_missing_text_may_be_frequent_or_in_a_column_that_is_dropped(succeed):
    data = frame().assign(colour=[np.nan] * 30 + ["red"] * 26 + ["blue", "green"] * 2)
    data["kind"] = ["x", "y"] * 30
    encoded = make_column_transformer((OneHotEncoder(min_frequency=5), ["colour", "kind"]))
    pipeline = make_pipeline(encoded, OrtClassifier(**QUICK)).fit(data, CLASSES.astype(int))
    onnx.save(to_onnx(pipeline, data[:1]), "model.onnx")
    data.to_parquet("data.parquet")
    found = chances(succeed("predict model.onnx data.parquet --probabilities"))
    np.testing.assert_allclose(found, pipeline.predict_proba(data)[:, 1], atol=1e-5)


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
def test_missing_text_is_refused_where_the_pipeline_refuses_it(fail, encoder):
    fitted(frame("other"), encoder)
    frame().to_parquet("data.parquet")
    assert "row 1, column 'colour': the value is missing" in fail("predict model.onnx data.parquet")
    with pytest.raises(ValueError, match="no category for a missing value"):
        OrtClassifier("model.onnx").fit(frame(), CLASSES.astype(int))


def test_a_step_that_would_be_exported_wrongly_is_refused():
    with pytest.raises(UnsupportedModelError, match="encoded_missing_value"):
        fitted(frame(), OrdinalEncoder(), SimpleImputer())
    with pytest.raises(UnsupportedModelError, match="add_indicator"):
        fitted(frame(), imputer(add_indicator=True), lenient())


@pytest.mark.filterwarnings("default:.*unknown category")
def test_categories_are_matched_as_they_are_written(succeed):
    data = frame(colours=("NA", " blue", "green"))
    pipeline = fitted(data, lenient())
    data.loc[3, "colour"] = "Green"
    data.to_csv("data.csv", index=False)
    outcome = succeed("predict model.onnx data.csv --probabilities")
    np.testing.assert_allclose(chances(outcome), pipeline.predict_proba(data)[:, 1], atol=1e-5)
    assert "has 'Green', which the model takes for an unknown category" in outcome.err
    with pytest.warns(UserWarning, match="'Green'.*knows 'green'"):
        OrtClassifier("model.onnx", **STILL).fit(data, CLASSES.astype(int))


@pytest.mark.parametrize(
    ("inputs", "first", "constants"),
    [("float[N,3] X, float k", "Mul(X, k)", {"k": 2}), ("float[3,N] X", "Transpose(X)", None)],
)
def test_a_pipeline_is_not_joined_to_a_model_that_it_cannot_feed(inputs, first, constants):
    text = f"g ({inputs}) => (float[N,1] Y) {{ x = {first} Y = MatMul(x, W) }}"
    estimator = OrtRegressor(parse(text, W=normal(3, 1)), constant_inputs=constants, **STILL)
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, TARGET)
    with pytest.raises(UnsupportedModelError, match="Save the model alone"):
        to_onnx(pipeline, X)


def exports():
    """Each way to export gives a fitted estimator and its file."""

    def own(estimator, data=NUMBERS):
        return estimator.fit(data, TARGET), estimator.get_trained_onnx()

    def ahead(model):
        pipeline = make_pipeline(StandardScaler(), OrtRegressor(model, **QUICK))
        return pipeline.fit(NUMBERS, TARGET), to_onnx(pipeline, NUMBERS)

    return {
        "plain": lambda: own(OrtRegressor(**QUICK)),
        "pipeline": lambda: own(OrtRegressor(make_pipeline(StandardScaler(), Ridge()), **QUICK)),
        "ahead": lambda: ahead(None),
        "ahead of ONNX": lambda: ahead(samples.linear(width=1)),
    }


@pytest.mark.parametrize("way", exports())
def test_an_exported_model_finds_its_columns_by_name(succeed, way):
    estimator, model = exports()[way]()
    onnx.save(model, "model.onnx")
    NUMBERS.assign(y=TARGET)[["c", "y", "a", "b"]].to_csv("data.csv", index=False)
    outcome = succeed("score model.onnx data.csv --target y")
    assert metrics_of(outcome.out)["r2"] == [pytest.approx(estimator.score(NUMBERS, TARGET), 1e-4)]
    assert not outcome.err


def test_an_exported_model_takes_no_other_names_in_silence(succeed, fail):
    estimator, model = exports()["plain"]()
    onnx.save(model, "model.onnx")
    assert "features  'a', 'b', 'c'" in succeed("inspect model.onnx").out
    np.savez("data.npz", X=X)
    outcome = succeed("predict model.onnx data.npz")
    assert "has none of the model's columns" in outcome.err
    predicted = np.array(columns_of(outcome.out)["prediction"], float)
    np.testing.assert_allclose(predicted, estimator.predict(NUMBERS), atol=1e-5)
    Path("data.csv").write_text("b,a,z\n1,2,3")
    assert "has no column 'c'" in fail("predict model.onnx data.csv")
    with pytest.raises(ValueError, match="column 'c' where the model was trained on 'a'"):
        OrtRegressor(model).fit(NUMBERS[["c", "b", "a"]], TARGET)
