"""What converting the user's data to an array must not lose."""

from collections import deque
from decimal import Decimal

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import OrtClassifier, OrtRegressor
from tests.support import normal, parse, run

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

QUICK = {"learning_rate": 0.01, "max_iter": 2, "random_state": 0}
X, Y = normal(12, 2), normal(12)
IDS = 2**62 + np.arange(24).reshape(12, 2)
SMALL = np.arange(12)
TWO_INPUTS = "g (float[N,2] a, float[N,2] b) => (float[N,1] y) { s = Add(a, b) y = MatMul(s, W) }"


def hashed(inputs="int64[N,2] ids", first="Identity(ids)"):
    text = f"""g ({inputs}) => (float[N,1] y) {{
        all = {first}
        buckets = Mod(all, seven)
        picked = Gather(E, buckets)
        flat = Flatten(picked)
        y = MatMul(flat, W)
    }}"""
    return parse(text, seven=np.int64(7), E=normal(7, 2), W=normal(4, 1))


@pytest.fixture(scope="module")
def on_ids():
    return OrtRegressor(hashed(), **QUICK).fit(IDS, Y)


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: pd.DataFrame({"a": a, "b": b}, dtype="Int64"),
        lambda a, b: pd.DataFrame({"a": a, "b": b}, dtype="int64[pyarrow]"),
        lambda a, b: pd.DataFrame({"a": a, "b": b}, dtype="category"),
        lambda a, b: pd.DataFrame({"a": a, "b": b}, dtype=object),
        lambda a, b: pd.DataFrame({"a": a.astype(np.uint64), "b": b}),
        lambda a, b: pd.DataFrame({"a": a, "b": b.astype(float)}),
        lambda a, b: pl.DataFrame({"a": a, "b": b.astype(float)}),
        lambda a, b: [[int(i), float(j)] for i, j in zip(a, b, strict=True)],
        lambda a, b: {"ids": np.array([a, b], object).T},
        lambda a, b: {"ids": [[Decimal(int(i)), int(j)] for i, j in zip(a, b, strict=True)]},
    ],
)
def test_large_ids_are_exact(on_ids, make):
    (expected,) = run(on_ids.get_trained_onnx(), np.c_[IDS[:, 0], SMALL])
    np.testing.assert_allclose(on_ids.predict(make(IDS[:, 0], SMALL)), expected[:, 0], atol=1e-6)


def test_large_ids_train_exactly_in_one_input_or_several(on_ids):
    frame = pd.DataFrame(IDS, columns=["a", "b"], dtype="Int64")
    several = hashed("int64[N,1] a, int64[N,1] b", "Concat<axis = 1>(a, b)")
    for model, data in [(hashed(), frame), (several, frame.astype({"b": object}))]:
        trained = OrtRegressor(model, **QUICK).fit(data, Y).trained_coef_
        np.testing.assert_allclose(trained["E"], on_ids.trained_coef_["E"], atol=1e-6)


@pytest.mark.parametrize(
    "data",
    [
        np.full((1, 2), 2**63, np.uint64),
        np.full((1, 2), 2.0**63),
        [[2**63, -1]],
        [[2**62, 0.5]],
        pd.DataFrame([[2**62, None]], dtype="Int64"),
    ],
)
def test_an_id_that_does_not_fit_is_refused(on_ids, data):
    with pytest.raises(ValueError, match=r"does not fit int64|NaN"):
        on_ids.predict(data)


def test_large_labels_stay_apart():
    labels = 2**62 + SMALL % 3
    estimator = OrtClassifier(**QUICK).fit(X, pd.Series(labels, dtype="Int64"))
    assert estimator.classes_.tolist() == np.unique(labels).tolist()


def masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == 3)


@pytest.mark.parametrize("name", ["X", "y", "sample_weight", "X_val", "y_val"])
def test_masked_values_do_not_train(name):
    given = {"X": X, "y": Y, "sample_weight": np.ones(12), "X_val": X, "y_val": Y}
    with pytest.raises(ValueError, match=f"^{name} has masked values"):
        OrtRegressor(**QUICK).fit(**given | {name: masked(given[name])})


@pytest.mark.parametrize("model", [None, make_pipeline(StandardScaler(), Ridge())])
def test_masked_values_are_not_predicted_or_scored(model):
    estimator = OrtRegressor(model, **QUICK).fit(X, Y)
    calls = [
        lambda: estimator.predict(masked(X)),
        lambda: estimator.predict(list(masked(X))),
        lambda: estimator.losses(X, masked(Y)),
        lambda: estimator.score(X, Y, masked(np.ones(12))),
        lambda: estimator.partial_fit(masked(X), Y),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="has masked values"):
            call()
    np.testing.assert_array_equal(estimator.predict(np.ma.array(X)), estimator.predict(X))


def test_a_masked_member_is_refused():
    estimator = OrtRegressor(parse(TWO_INPUTS, W=normal(2, 1)), **QUICK)
    records = np.ma.zeros(12, [("a", "f4", 2), ("b", "f4", 2)])
    estimator.fit(records, Y)
    records["b"][3] = np.ma.masked
    for data in ({"a": X, "b": masked(X)}, {"a": X, "b": pd.Series(list(masked(X)))}, records):
        for call in (estimator.predict, lambda data: estimator.fit(data, Y)):
            with pytest.raises(ValueError, match="has masked values"):
                call(data)


class Rows:
    """A dataset in PyTorch's manner, which flips a share of the rows as it gives them out."""

    def __init__(self, share):
        self.share, self.rng = share, np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index][..., :: -1 if self.rng.random() < self.share else 1]


class Stored(Rows):
    """Like a dataset of h5py, it can also be read whole."""

    def __array__(self, dtype=None, copy=None):
        return X


class Noisy(np.ndarray):
    def __getitem__(self, index):
        return np.asarray(self)[index] + np.random.default_rng().normal()


@pytest.mark.parametrize(
    "data", [Rows(0.5), Rows(0.1), Stored(0.5), X.view(Noisy), {"X": Rows(0.5)}]
)
def test_rows_that_change_are_not_read_once_for_all_epochs(data):
    with pytest.raises(ValueError, match=r"gives other values each time.*fit_batches"):
        OrtRegressor(**QUICK).fit(data, Y)


def test_one_epoch_may_read_rows_that_change():
    assert OrtRegressor(**QUICK).partial_fit(Rows(0.5), Y).n_iter_ == 1
    assert OrtRegressor(**QUICK | {"max_iter": 1}).fit(Rows(0.5), Y).n_iter_ == 1


@pytest.mark.parametrize("data", [Rows(0), Stored(0), deque(X), tuple(X), X.tolist()])
def test_rows_that_stay_train_as_an_array_does(data):
    expected = OrtRegressor(**QUICK).fit(X, Y).predict(X)
    np.testing.assert_array_equal(OrtRegressor(**QUICK).fit(data, Y).predict(X), expected)
