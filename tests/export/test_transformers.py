"""Exported transformers give scikit-learn's results on plain onnxruntime."""

import numpy as np
import onnx
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from onnxtrain import OrtRegressor, UnsupportedModelError, to_onnx
from onnxtrain.cli import main
from tests.export.running import QUICK, STILL, assert_same, outputs_of
from tests.support import normal, parse, require_extra

pd = pytest.importorskip("pandas")
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:The exported")
Y = normal(12)


def frame(missing):
    columns = {
        "colour": [missing, "red", "red", "blue", "red", "green"] * 2,
        "size": ["S", missing, missing, "L"] * 3,
    }
    numbers = {"floor": [1, 2, np.nan] * 4, "dose": [0.5, 0.5, 1.5, np.nan] * 3, "a": normal(12)}
    return pd.DataFrame(columns, dtype=object).assign(**numbers)


def fitted(*steps, X, **params):
    return make_pipeline(*steps, OrtRegressor(**QUICK | params)).fit(X, Y)


def lenient(**params):
    return OneHotEncoder(handle_unknown="ignore", **params)


FREQUENT, TEXT = {"strategy": "most_frequent"}, ["colour", "size"]


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    ("missing", "imputing", "encoder", "columns"),
    [
        (np.nan, FREQUENT, lenient(), [*TEXT, "floor", "dose"]),
        (None, FREQUENT, lenient(), TEXT),
        (None, FREQUENT | {"missing_values": None}, lenient(min_frequency=3), TEXT),
        (np.nan, {"strategy": "constant", "fill_value": "none"}, lenient(drop="first"), TEXT),
        (None, {"strategy": "constant"}, lenient(), ["size"]),
        (
            np.nan,
            FREQUENT,
            OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=2),
            TEXT,
        ),
        (
            np.nan,
            FREQUENT,
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
            TEXT,
        ),
    ],
)
@pytest.mark.parametrize("picked", [True, pytest.param(False, marks=slow)])
def test_imputed_categories(missing, imputing, encoder, columns, picked):
    X, steps = frame(missing), [SimpleImputer(**imputing), encoder]
    if picked:
        steps = [make_column_transformer((make_pipeline(*steps), columns))]
    else:
        X = X[columns]
    pipeline = fitted(*steps, X=X)
    exported = to_onnx(pipeline, X)
    X.loc[3, ["colour", "size"][-len(columns) :]] = "new"
    assert_same(exported, pipeline, X)
    again = OrtRegressor(exported, **STILL).fit(X, Y)
    np.testing.assert_allclose(again.predict(X), pipeline.predict(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_missing_numbers(dtype):
    X = frame(np.nan).assign(empty=np.nan)
    steps = make_column_transformer(
        (SimpleImputer(), ["empty", "floor", "dose"]), (lenient(), ["floor", "dose"])
    )
    pipeline = fitted(steps, X=X, dtype=dtype)
    assert_same(to_onnx(pipeline, X), pipeline, X)


@pytest.mark.parametrize("kept", [["a"], ["a", "dose"]])
@pytest.mark.parametrize("held", [False, True], ids=["scikit-learn", "ONNX"])
def test_a_dropped_column_may_be_given_or_left_out(kept, held):
    X, width = frame("x").fillna(0), len(kept)
    text = f"g (float[N,{width}] X) => (float[N,1] Y) {{ Y = MatMul(X, W) }}"
    model = parse(text, W=normal(width, 1)) if held else None
    pipeline = fitted(make_column_transformer((StandardScaler(), kept)), X=X, model=model)
    onnx.checker.check_model(exported := to_onnx(pipeline, X))
    expected, again = pipeline.predict(X), OrtRegressor(exported, **STILL).fit(X, Y)
    for given in (X, X[kept], X[["size", *kept]]):
        np.testing.assert_allclose(again.predict(given), expected, atol=1e-5)
        for file in (exported, again.get_trained_onnx()):
            np.testing.assert_allclose(outputs_of(file, given)[0][:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("kept", [["a"], ["a", "dose"]])
def test_the_command_line_needs_no_dropped_column(kept, tmp_path):
    require_extra("cli")
    X = frame("x").fillna(0)
    pipeline = fitted(make_column_transformer((StandardScaler(), kept)), X=X)
    model, table, out = (str(tmp_path / name) for name in ("model.onnx", "in.csv", "out.csv"))
    onnx.save(to_onnx(pipeline, X), model)
    for given in (X, X[kept]):
        given.to_csv(table, index=False)
        assert not main(["predict", model, table, "-o", out])
        np.testing.assert_allclose(pd.read_csv(out)["prediction"], pipeline.predict(X), atol=1e-5)


def test_the_pipeline_within_an_estimator_needs_no_dropped_column():
    X = frame("x")
    model = make_pipeline(make_column_transformer((lenient(), TEXT)), Ridge())
    estimator = OrtRegressor(model, **QUICK).fit(X, Y)
    np.testing.assert_array_equal(estimator.predict(X[TEXT]), estimator.predict(X))
    with pytest.raises(ValueError, match="size"):
        estimator.predict(X[["colour", "a"]])


ENGLISH = [
    "The cat sat on a mat, the CAT did.",
    "A dog, and the other dog; dog's b day 42",
    "",
    "I",
    "of the",
    "Mat_cat #1 sat\non THE  mat",
]
FOREIGN = [
    "Élan élan vital",
    "ПРИВЕТ, мир и Мир",
    "naïve café à Köln",
    "東京 x²",
    "the Straße",
    "?",
]


@pytest.mark.parametrize(
    "texts",
    [pytest.param(ENGLISH * 2, id="ASCII", marks=slow), pytest.param(ENGLISH + FOREIGN, id="any")],
)
@pytest.mark.parametrize(
    "steps",
    [
        [TfidfVectorizer()],
        [TfidfVectorizer(ngram_range=(1, 3), stop_words="english", sublinear_tf=True, norm="l1")],
        [CountVectorizer(ngram_range=(2, 2), binary=True, lowercase=False)],
        [CountVectorizer(token_pattern=r"(?u)\b\w+\b"), TfidfTransformer(sublinear_tf=True)],
        [CountVectorizer(token_pattern=r"[\w']+|\S", max_df=0.3)],
        [TfidfVectorizer(analyzer="char", ngram_range=(1, 2))],
        [CountVectorizer(vocabulary=["the", "cat", "cat sat"], stop_words=["the"])],
    ],
)
def test_a_text_vectorizer(steps, texts):
    pipeline = fitted(*steps, X=texts)
    exported = to_onnx(pipeline, texts)
    locales = {a.s for node in exported.graph.node for a in node.attribute if a.name == "locale"}
    assert locales <= ({b"C"} if texts == ENGLISH * 2 else {b"C", b"C.UTF-8"})
    for given in (ENGLISH + FOREIGN, ["", "!"], ["the"]):
        assert_same(exported, pipeline, given)
    again = OrtRegressor(exported, **STILL).fit(texts, Y)
    np.testing.assert_allclose(again.predict(texts), pipeline.predict(texts), atol=1e-5)


def test_a_vectorizer_that_onnx_cannot_express_is_refused():
    pipeline = fitted(TfidfVectorizer(strip_accents="ascii"), X=ENGLISH * 2)
    with pytest.raises(UnsupportedModelError, match="strip_accents of a TfidfVectorizer"):
        to_onnx(pipeline, ENGLISH)


def test_transformers_that_are_exported_wrongly_give_a_warning():
    X = 1.7e9 + np.arange(12.0)[:, None]
    with pytest.warns(UserWarning, match="transformers differ .* float32 may be too coarse"):
        to_onnx(fitted(StandardScaler(), X=X), X)


@pytest.mark.parametrize("encoder", [lenient(), OrdinalEncoder()])
def test_ids_that_float32_rounds_are_matched_or_refused(encoder):
    X = pd.DataFrame({"store": [20_000_001.0, 20_000_011, 20_000_021] * 4})
    model = fitted(make_column_transformer((encoder, ["store"])), X=X)
    assert_same(to_onnx(model, X), model, X)
    X.loc[0, "store"] = 20_000_000
    with pytest.raises(UnsupportedModelError, match="categories that are equal in float32"):
        to_onnx(model.fit(X, Y), X)
