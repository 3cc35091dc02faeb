"""A sparse fit that is stopped keeps a whole state, and its checkpoint holds only the used rows."""

from unittest.mock import Mock

import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from onnxtrain import ElasticLearningPenalty, LearningRateAdam, OrtClassifier
from onnxtrain.training import checkpoint
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.trainer import LocalTrainer
from tests.sparse.samples import (
    CODES,
    EXACT,
    IDS,
    X,
    assert_same_fit,
    embedding,
    only_dense,
    sparse_runs,
    texts,
)

WIDE = texts(width=2**16)[0]
SGD = {"learning_rate": 0.3, "learning_penalty": ElasticLearningPenalty(1e-4, 0.03), **EXACT}
LAZY = {"model": embedding(height=2**16), "learning_rate": LearningRateAdam(lazy=True), **EXACT}


def fit_until(estimator, rows, epochs, error, kind=SparseTrainer):
    """Fit, but fail before the end of the epoch after `epochs`."""
    start = kind.start

    def started(*arguments):
        epoch = start(*arguments)

        def failing(before, rates):
            after = epoch(before, rates)
            if before.epochs_in_fit == epochs:
                raise error  # The steps have overwritten the buffers.
            return after

        return failing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "start", started)
        patch.setattr(checkpoint, "_WORK_PER_SAVE", -1)
        with pytest.raises(error):
            estimator.fit(rows, CODES)
    return estimator


@pytest.mark.parametrize(
    ("options", "rows", "epochs"),
    [
        (SGD | {"early_stopping": True}, WIDE, 2),
        (LAZY, IDS, 2),
        *(
            pytest.param(
                {"model": model, "random_state": 0, **more}, WIDE, n, marks=pytest.mark.slow
            )
            for model, more, n in [
                (MLPClassifier((3,)), {"max_iter": 4, "tol": None}, 2),
                (LogisticRegression(C=1e4), {"max_iter": 40, "batch_size": 7}, 5),
            ]
        ),
    ],
    ids=["SGD", "lazy Adam", "auto", "linear"],
)
def test_a_resumed_fit_ends_with_the_same_bits(options, rows, epochs, tmp_path):
    estimator = OrtClassifier(**options, checkpoint=tmp_path)
    whole = clone(estimator).fit(rows, CODES)
    fit_until(clone(estimator), rows, epochs, RuntimeError)
    (entry,) = tmp_path.iterdir()
    assert entry.stat().st_size < 2**15
    with sparse_runs() as runs:
        estimator.fit(rows, CODES)
    assert len(runs) == whole.n_iter_ - epochs
    assert_same_fit(estimator, whole, atol=0)


def test_ctrl_c_keeps_the_last_whole_epoch():
    stopped = fit_until(OrtClassifier(**SGD), X, 2, KeyboardInterrupt)
    assert_same_fit(stopped, OrtClassifier(**SGD | {"max_iter": 2}).fit(X, CODES), atol=0)


@pytest.mark.slow
def test_ctrl_c_in_the_final_search_keeps_the_epochs(tmp_path, monkeypatch):
    estimator = OrtClassifier(LogisticRegression(), random_state=0, checkpoint=tmp_path)
    whole = clone(estimator).fit(X, CODES)
    with monkeypatch.context() as patch:
        patch.setattr(SparseTrainer, "differentiate", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(X, CODES)
    assert estimator.n_iter_ == whole.n_iter_
    with sparse_runs() as runs:
        estimator.fit(X, CODES)
    assert not runs
    assert_same_fit(estimator, whole, atol=0)


def test_other_entries_or_a_rule_that_is_not_lazy_make_another_fit(tmp_path):
    changed, moved = X.copy(), X.copy()
    changed.data[-1] += 1
    moved.indices[-1] += 1
    for rows in (X, changed, moved):
        fit_until(OrtClassifier(**SGD, checkpoint=tmp_path), rows, 1, RuntimeError)
    lazy = OrtClassifier(**LAZY | {"model": embedding()}, checkpoint=tmp_path, jit=False)
    fit_until(clone(lazy), IDS, 1, RuntimeError)
    fit_until(clone(lazy).set_params(learning_rate__lazy=False), IDS, 1, RuntimeError, LocalTrainer)
    assert len(list(tmp_path.iterdir())) == 5


def test_the_entry_of_a_fit_that_made_its_rows_dense_is_still_found(tmp_path):
    estimator = OrtClassifier(**SGD, checkpoint=tmp_path, jit=False)
    with only_dense():
        whole = clone(estimator).fit(X, CODES)
        fit_until(clone(estimator), X, 2, RuntimeError, LocalTrainer)
    assert_same_fit(estimator.fit(X, CODES), whole, atol=0)
    assert not list(tmp_path.iterdir())
