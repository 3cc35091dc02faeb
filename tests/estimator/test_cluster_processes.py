"""What takes processes of its own: real transfers, a lost worker, and no cluster at all."""

import os
import subprocess
import sys

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier

from onnxtrain import LearningRateAdam, OrtClassifier
from tests.estimator.samples import CODES, X, assert_same_weights

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address=None, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def halves(client, array):
    """One for each worker, made by tasks that can be run again."""
    client.wait_for_workers(2)
    blocks = []
    for half, worker in zip(np.array_split(array, 2), sorted(client.nthreads()), strict=True):
        place = {"workers": [worker], "allow_other_workers": True}
        future = client.submit(np.copy, half, pure=False, **place)
        blocks.append(da.from_delayed(future, half.shape, half.dtype))
    return da.concatenate(blocks)


def test_a_grid_search_under_joblibs_backend(client):
    estimator = OrtClassifier(max_iter=3, random_state=0)
    search = GridSearchCV(estimator, {"learning_rate": [1e-3, 1.0]}, cv=2, n_jobs=-1)
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        there = clone(search).fit(X, CODES)
    assert stream.data
    here = search.set_params(n_jobs=1).fit(X, CODES)
    np.testing.assert_array_equal(*(s.cv_results_["mean_test_score"] for s in (here, there)))


def test_blocks_sorted_by_class_train_as_well_and_survive_a_killed_worker(client):
    images, y = load_digits(return_X_y=True)
    order = np.argsort(y, kind="stable")
    images, y = images[order] / 16, y[order]
    estimator = OrtClassifier(MLPClassifier((32,)), batch_size=32, max_iter=10, random_state=0)
    estimator.set_params(learning_rate=LearningRateAdam(1e-2, learning_rate="cosine"))
    whole = clone(estimator).fit(halves(client, images), y)
    assert whole.score(images, y) > clone(estimator).fit(images, y).score(images, y) - 0.01

    class Killer(distributed.SchedulerPlugin):
        """Kills the worker that holds the only copy of an average, in the third epoch."""

        def __init__(self, pids):
            self.pids, self.n_averages = pids, 0

        def transition(self, key, start, finish, *args, worker=None, **kwargs):
            if finish == "memory" and str(key).startswith("average"):
                self.n_averages += 1
                if self.n_averages == 38:
                    psutil.Process(self.pids[worker]).kill()

    pids = client.run(os.getpid)
    client.register_plugin(Killer(pids))
    assert_same_weights(estimator.fit(halves(client, images), y), whole)
    assert len(set(pids.values()) & set(client.run(os.getpid).values())) == 1


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_fit_asks_for_a_cluster():
    code = "import dask.array as da, onnxtrain; onnxtrain.OrtRegressor().fit(da.eye(2), [0, 1])"
    assert "Start a dask.distributed.Client" in run(code).stderr


def test_the_package_works_without_dask():
    code = (
        "import sys; sys.modules['dask'] = sys.modules['distributed'] = None; import onnxtrain;"
        "print(onnxtrain.OrtRegressor().fit([[0], [1]], [0, 1]).predict([[1]]).shape)"
    )
    assert run(code).stdout.strip() == "(1,)"
