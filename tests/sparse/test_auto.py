"""Under "auto", steps skip rows, and a linear model still reaches scikit-learn's minimum."""

import numpy as np
import onnx
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVC

from onnxtrain import ElasticLearningPenalty, OrtClassifier, OrtRegressor
from tests.sparse.samples import WIDTH, sparse_runs, texts
from tests.support import normal, run

X, SIGNAL = texts(600)
Y = SIGNAL[:, 0] + normal(600, seed=3)
MEASURED = sparse.hstack([X, normal(600, 2, seed=3) * [10, 1e-4] + [2000, 0]], format="csr")
slow = pytest.mark.slow


def objective(model, fitted, rows, y):
    residuals, w = y - fitted.predict(rows), fitted.coef_.astype(float)
    if isinstance(model, Lasso):
        return (residuals**2).mean() / 2 + model.alpha * np.abs(w).sum()
    return (residuals**2).sum() + model.alpha * w @ w


@pytest.mark.parametrize(
    ("model", "rows", "y", "options"),
    [
        (Ridge(10), X, Y, {}),
        pytest.param(Ridge(10), X, Y, {"shuffle": False, "batch_size": 100}, marks=slow),
        pytest.param(Ridge(10), MEASURED, 300 * Y + 1e4, {}, marks=slow),
        pytest.param(Ridge(10 * 1e6), 1e3 * X, Y, {}, marks=slow),
        pytest.param(Lasso(0.003), X, Y, {"max_iter": 40}, marks=slow),
    ],
    ids=["plain", "unshuffled", "measurements", "large entries", "L1"],
)
def test_a_linear_model_ends_near_its_minimum(model, rows, y, options):
    with sparse_runs() as runs:
        found = OrtRegressor(model, random_state=0, **options).fit(rows, y)
    assert runs
    best = objective(model, model.fit(rows.toarray(), y), rows, y)
    assert objective(model, found, rows, y) < 1.01 * best
    assert not found.coef_[rows.count_nonzero(axis=0) == 0].any()


@slow
def test_only_tol_none_takes_every_epoch():
    rows, signal = texts(2000)
    brief, whole = (
        OrtClassifier(LinearSVC(), random_state=0, max_iter=60, tol=tol).fit(rows, signal[:, 0] > 0)
        for tol in (1e-4, None)
    )
    assert brief.n_iter_ < 30 < whole.n_iter_ == 60
    np.testing.assert_allclose(brief.coef_, whole.coef_, atol=0.02)


@slow
def test_a_network_copes_with_raw_measurements_and_goes_on_with_new_columns():
    estimator = OrtRegressor(MLPRegressor(hidden_layer_sizes=(8,)), random_state=0, max_iter=30)
    dense, found = (
        estimator.fit(rows[:450], Y[:450]).score(rows[450:], Y[450:])
        for rows in (MEASURED.toarray(), MEASURED)
    )
    assert found > dense > 0.2
    new = MEASURED[:450].count_nonzero(axis=0) == 0
    assert not estimator.trained_coef_["coefs_[0]"][new].any()
    for rows in (MEASURED[450:], MEASURED[450:].toarray()):
        assert estimator.partial_fit(rows, Y[450:]).score(MEASURED, Y) > found
    assert estimator.trained_coef_["coefs_[0]"][new].any()


@slow
def test_the_exported_step_goes_on_from_the_whole_table(tmp_path):
    estimator = OrtRegressor(MLPRegressor(hidden_layer_sizes=(3,)), random_state=0, max_iter=2)
    estimator.fit(MEASURED, Y).export_training_step(tmp_path / "step.onnx")
    step, rows = onnx.load(tmp_path / "step.onnx"), MEASURED[:20].toarray().astype(np.float32)
    feeds = {"input.X": rows, "target": Y[:20].astype(np.float32)}
    for value in (x for x in step.graph.input if x.name not in feeds):
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feeds[value.name] = np.zeros([size.dim_value for size in kind.shape.dim], dtype)
    results = dict(zip((y.name for y in step.graph.output), run(step, **feeds), strict=True))
    expected = estimator.partial_fit(rows, Y[:20]).trained_coef_["coefs_[0]"]
    estimator.load_training_state({k: x for k, x in results.items() if k.startswith("next.")})
    np.testing.assert_allclose(estimator.trained_coef_["coefs_[0]"], expected, 1e-4, 1e-6)


def test_an_update_keeps_what_the_model_knew_of_other_columns():
    known = Ridge(alpha=30).fit(X[:300].toarray(), Y[:300])
    found = OrtRegressor(known, random_state=0, max_iter=5).fit(X[300:], Y[300:])
    absent = X[300:].count_nonzero(axis=0) == 0
    assert known.coef_[absent].any()
    np.testing.assert_allclose(found.coef_[absent], known.coef_[absent], rtol=1e-6)
    assert not np.allclose(found.coef_, known.coef_)
    assert found.coef_.shape == (WIDTH,)


@slow
def test_the_users_penalty_shrinks_other_columns_too():
    known = Ridge(alpha=30).fit(X[:300].toarray(), Y[:300])
    penalty = ElasticLearningPenalty(0, 0.01)
    with sparse_runs() as runs:
        found = OrtRegressor(known, learning_penalty=penalty, random_state=0).fit(X[300:], Y[300:])
    assert runs
    absent = X[300:].count_nonzero(axis=0) == 0
    assert np.abs(found.coef_[absent]).sum() < 0.5 * np.abs(known.coef_[absent]).sum()
