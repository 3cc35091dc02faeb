"""scikit-learn's callbacks, and the progress bars."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import OrtClassifier
from onnxtrain.training import callbacks, checkpoint
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.sparse import samples as sparse

try:
    from sklearn import callback
    from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
except ImportError:
    callback = ProgressBar = ScoringMonitor = None
    FitCallback = object

needs_callbacks = pytest.mark.skipif(ScoringMonitor is None, reason="needs scikit-learn 1.9")
#: From scikit-learn 1.10, callbacks take part in metadata routing, and have other arguments.
ROUTED = hasattr(callback, "AutoPropagatedCallbackMixin")
EXACT = {"learning_rate": 0.1, "batch_size": 16, "max_iter": 3, "tol": None, "random_state": 0}


class Recorder(FitCallback):
    """Lists the hooks that are called. It stops the fit, or raises `error`, after epoch `last`."""

    def __init__(self, last=None, error=None):
        self.last, self.error, self.calls, self.seen = last, error, [], []

    def setup(self, estimator, context):
        self.calls.append("setup")

    def teardown(self, estimator, context):
        self.calls.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.calls.append(f"{context.task_name} {context.task_id}")

    def _accept_sample_weight(self, hook_name):
        return hook_name == "on_fit_task_end"

    def on_fit_task_end(self, estimator, context, *, X, y, fitted_estimator, metadata=None, **more):
        self.calls.append("end")
        self.seen.append((fitted_estimator, X, y, metadata or more or None))
        stops = (context.task_name, context.task_id) == ("epoch", self.last)
        if stops and self.error:
            raise self.error
        return stops


class Propagated(Recorder, *([callback.AutoPropagatedCallbackMixin] if ROUTED else [])):
    max_propagation_depth = None


def monitor_of(scoring):
    return ScoringMonitor(**{"scoring_train" if ROUTED else "scoring": scoring})


def scores_by_epoch(monitor, name, log="train_scores" if ROUTED else "data"):
    return [row[name] for row in getattr(monitor.get_logs(), log) if row["task_name"] == "epoch"]


@needs_callbacks
def test_a_fit_is_a_task_whose_subtasks_are_its_epochs():
    estimator = OrtClassifier(**EXACT | {"max_iter": 2}).set_callbacks(recorder := Recorder())
    estimator.fit(X, CODES).partial_fit(X, CODES)
    assert recorder.calls == [
        *["setup", "fit 0", "epoch 0", "end", "epoch 1", "end", "end", "teardown"],
        *["setup", "partial_fit 0", "epoch 0", "end", "end", "teardown"],
    ]
    assert [fitted.n_iter_ for fitted, *_ in recorder.seen] == [1, 2, 2, 3, 3]
    assert_same_weights(estimator, OrtClassifier(**EXACT).fit(X, CODES))
    assert not any("ctx" in name for name in vars(estimator))


@needs_callbacks
@pytest.mark.parametrize(("rows", "y"), [(X, CODES), (sparse.X, sparse.CODES)])
def test_a_scoring_monitor_logs_what_shorter_fits_score(rows, y):
    monitor, weights = monitor_of("neg_log_loss"), np.arange(len(y))
    OrtClassifier(**EXACT).set_callbacks(monitor).fit(rows, y, weights)
    shorter = (OrtClassifier(**EXACT | {"max_iter": n}).fit(rows, y, weights) for n in (1, 2, 3))
    expected = [get_scorer("neg_log_loss")(x, rows, y, sample_weight=weights) for x in shorter]
    np.testing.assert_allclose(scores_by_epoch(monitor, "neg_log_loss"), expected, rtol=1e-5)


@pytest.mark.skipif(not ROUTED, reason="needs scikit-learn 1.10")
@pytest.mark.parametrize("rows", ["held out", "given", "batches"])
def test_a_scoring_monitor_is_routed_weights_and_validation_rows(rows):
    name, weights = "neg_log_loss", np.arange(len(X))
    estimator = OrtClassifier(scoring=name, early_stopping=True, **EXACT | {"batch_size": "auto"})
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer(name).set_score_request(sample_weight=True)
        monitor = ScoringMonitor(scoring_train=scorer, scoring_val=name)
        estimator.set_callbacks(monitor)
        if rows == "batches":
            estimator.fit_batches([(X, CODES, weights)], [(X[:5], CODES[:5]), (X[50:], CODES[50:])])
        else:
            given = {"X_val": X[50:], "y_val": CODES[50:]} if rows == "given" else {}
            estimator.fit(X, CODES, weights, **given)
    found = scores_by_epoch(monitor, name, "val_scores")
    np.testing.assert_allclose(found, estimator.validation_scores_, rtol=1e-5)
    expected = -log_loss(CODES, estimator.predict_proba(X), sample_weight=weights)
    assert monitor.get_logs().train_scores[0]["score"] == pytest.approx(expected, rel=1e-5)


@needs_callbacks
def test_an_epoch_shows_only_the_rows_that_it_trained_on():
    estimator = OrtClassifier(early_stopping=True, **EXACT).set_callbacks(recorder := Recorder())
    estimator.fit(X, CODES, np.arange(len(X)))
    _, rows, y, metadata = recorder.seen[0]
    numbers = metadata["sample_weight"]
    assert len(numbers) == 81
    np.testing.assert_array_equal(rows, X[numbers])
    np.testing.assert_array_equal(y, CODES[numbers])


@needs_callbacks
@pytest.mark.parametrize("rate", [0.1, "auto"])
@pytest.mark.parametrize(("rows", "y"), [(X, CODES), (sparse.X, sparse.CODES)])
def test_a_callback_stops_the_fit_with_the_weights_so_far(rate, rows, y, tmp_path):
    estimator = OrtClassifier(LogisticRegression(), learning_rate=rate, checkpoint=tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        estimator.set_callbacks(recorder := Recorder(last=1)).fit(rows, y)
    assert estimator.n_iter_ == 2
    assert recorder.calls[-4:] == ["epoch 1", "end", "end", "teardown"]
    assert not list(tmp_path.iterdir())
    shown = recorder.seen[1][0]
    assert_same_weights(estimator, shown)
    assert_same_weights(estimator.set_callbacks().partial_fit(rows, y), shown.partial_fit(rows, y))
    assert estimator.n_iter_ == 3


@needs_callbacks
def test_a_shown_estimator_is_a_fit_of_its_own(engine):
    frame = pd.DataFrame(X, columns=list("abcd"))
    estimator = OrtClassifier(network("y = Softmax(z)"), **EXACT).fit(frame, CODES)
    estimator.set_callbacks(recorder := Recorder()).fit(X, CODES)
    first = pickle.loads(pickle.dumps(recorder.seen[0][0]))
    assert not hasattr(first, "feature_names_in_")
    assert_same_weights(first.partial_fit(X, CODES).partial_fit(X, CODES), estimator)


@needs_callbacks
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_broken_fit_is_torn_down_and_resumes_at_its_epoch(error, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", -1)
    estimator = OrtClassifier(checkpoint=tmp_path, **EXACT)
    with pytest.raises(error):
        estimator.set_callbacks(recorder := Recorder(1, error)).fit(X, CODES)
    assert recorder.calls[-3:] == ["epoch 1", "end", "teardown"]
    assert getattr(estimator, "n_iter_", None) == (2 if error is KeyboardInterrupt else None)
    estimator.set_callbacks(recorder := Recorder()).fit(X, CODES)
    assert recorder.calls[2] == ("epoch 2" if error is KeyboardInterrupt else "epoch 1")
    assert_same_weights(estimator, OrtClassifier(**EXACT).fit(X, CODES))


@needs_callbacks
@pytest.mark.parametrize(
    "duplicate", [clone, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.slow
def test_copies_treat_callbacks_as_those_of_scikit_learn_do(duplicate):
    found = []
    for estimator in (LogisticRegression(), OrtClassifier(**EXACT)):
        estimator.set_callbacks(recorder := Recorder()).fit(X, CODES)
        twin = duplicate(estimator).fit(X, CODES)
        (kept,) = twin._skl_callbacks
        found.append((kept is recorder, kept.calls.count("setup"), recorder.calls.count("setup")))
    assert found[0] == found[1]


@needs_callbacks
def test_a_search_passes_its_callbacks_through_a_pipeline():
    monitor, recorder = monitor_of("accuracy"), Propagated(last=1)
    pipeline = make_pipeline(StandardScaler(), OrtClassifier(**EXACT).set_callbacks(monitor))
    search = GridSearchCV(pipeline, {"ortclassifier__batch_size": [8]}, cv=2)
    search.set_callbacks(recorder).fit(X, CODES)
    assert [recorder.calls.count(x) for x in ("setup", "epoch 1", "epoch 2")] == [1, 3, 0]
    assert len(scores := scores_by_epoch(monitor, "accuracy")) == 6
    assert search.score(X, CODES) in scores
    assert search.best_estimator_[-1]._skl_callbacks == [monitor]


@needs_callbacks
@pytest.mark.slow
def test_callbacks_hear_from_other_processes(capsys):
    pytest.importorskip("rich")
    estimator = OrtClassifier(**EXACT).set_callbacks(monitor := monitor_of("accuracy"))
    search = GridSearchCV(estimator, {"batch_size": [8, 16]}, cv=2, n_jobs=2, error_score="raise")
    search.set_callbacks(ProgressBar()).fit(X, CODES)
    assert len(scores_by_epoch(monitor, "accuracy")) == 5 * 3
    assert capsys.readouterr().out.count("OrtClassifier") == 5


@needs_callbacks
@pytest.mark.parametrize("long", [False, True])
def test_the_bar_of_scikit_learn_moves_within_a_long_epoch(long, monkeypatch, capsys):
    pytest.importorskip("rich")
    from rich.progress import Progress

    def update(progress, task, **changes):
        done.append(changes["completed"] if task == 0 else 0)
        original(progress, task, **changes)

    done, original = [], Progress.update
    monkeypatch.setattr(Progress, "update", update)
    monkeypatch.setattr(callbacks, "LONG_EPOCH", 0 if long else 1e9)
    estimator = OrtClassifier(**EXACT).set_callbacks(ProgressBar(), recorder := Recorder())
    estimator.fit(X, CODES)
    assert any(0 < share < 1 for share in done) == long
    assert {1, 2, 3} <= set(np.round(done, 6))
    assert ("epoch #2" in capsys.readouterr().out) == long
    assert recorder.calls.count("end") == 4


def test_the_verbose_bar_moves_within_a_long_epoch(monkeypatch):
    def update(bar, n=1):
        bar.n += n
        shown.append((bar.n, bar.postfix))

    shown = []
    monkeypatch.setattr(callbacks.tqdm, "update", update)
    monkeypatch.setattr(callbacks, "LONG_EPOCH", 0)
    options = EXACT | {"batch_size": 1, "max_iter": 2, "verbose": 1, "jit": False}
    OrtClassifier(**options).fit(np.tile(X, (4, 1)), np.tile(CODES, 4))
    places = [place for place, _ in shown]
    assert places == sorted(places)
    assert places[-1] == 2
    assert any(1 < place < 1.9 and "/360" in text and "loss=" in text for place, text in shown)


@pytest.mark.slow
def test_before_scikit_learn_1_9_callbacks_are_an_error():
    code = """
import sys, onnxtrain, sklearn.linear_model, sklearn.pipeline, sklearn.model_selection, skl2onnx
sys.modules["sklearn.callback"] = None
from onnxtrain import OrtRegressor
OrtRegressor(max_iter=1).set_callbacks().fit([[0], [1]], [0, 1]).set_callbacks(object())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: Callbacks need scikit-learn 1.9" in result.stderr


@needs_callbacks
@pytest.mark.slow
def test_callbacks_watch_and_stop_a_fit_on_a_cluster():
    distributed, da = (pytest.importorskip(name) for name in ("distributed", "dask.array"))
    monitor, rows = monitor_of("accuracy"), da.from_array(X, chunks=(45, 4))
    estimator = OrtClassifier(**EXACT).set_callbacks(monitor, Recorder(last=1))
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(processes=False, n_workers=1, **options):
        estimator.fit(rows, da.from_array(CODES, chunks=45))
    assert estimator.n_iter_ == 2
    assert scores_by_epoch(monitor, "accuracy")[1] == estimator.score(X, CODES)


@needs_callbacks
@pytest.mark.parametrize("from_loader", [False, True])
def test_callbacks_do_not_keep_a_dropped_estimator_alive(from_loader):
    trainer = OrtClassifier(**EXACT).set_callbacks(Recorder())
    gc.disable()
    try:
        trainer.fit_batches([(X, CODES)]) if from_loader else trainer.fit(X, CODES)
        alive = weakref.ref(trainer)
        del trainer
        assert alive() is None
    finally:
        gc.enable()
