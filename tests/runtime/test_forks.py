"""A forked child fits, predicts and exits, whatever its parent's threads were doing."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from onnxtrain import OrtRegressor
from tests.runtime.test_devices import need
from tests.support import normal

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# A process of its own, since each child must go through the interpreter's whole exit.
PRELUDE = """
import gc, os, signal, sys, threading
import numpy as np
from onnxtrain import DeviceError, OrtRegressor
from tests.support import normal, parse, run

X, y = normal(64, 64), normal(64)
text = "g (float[N,64] X) => (y) { h = MatMul(X, a) r = Tanh(h) y = MatMul(r, b) }"
model = parse(text, a=normal(64, 256) / 8, b=normal(256, 1) / 8)

def fit(**options):
    settings = {"learning_rate": 0.01, "max_iter": 1, "n_threads": 2, "random_state": 0}
    settings["jit"] = False  # A compiled step has no threads to lose.
    return OrtRegressor(model, **settings | options).fit(X, y)

def check(estimator):
    (expected,) = run(estimator.get_trained_onnx(), X)
    np.testing.assert_allclose(estimator.predict(X), expected[:, 0], atol=1e-4)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0, work
"""


def succeeds(code):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_child_fits_again_after_a_fit_with_two_threads(engine):
    X, y = normal(32, 4), normal(32)
    estimator = OrtRegressor(learning_rate=0.1, max_iter=1, n_threads=2, random_state=0)
    expected = estimator.fit(X, y).predict(X)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(int((estimator.fit(X, y).predict(X) != expected).any()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_child_goes_on_with_the_estimators_of_a_parent_with_threads():
    succeeds("""
        first, second, untouched = fit(), fit(), fit()
        expected = fit().partial_fit(X, y).predict(X)
        check(first), check(untouched)

        def work():
            check(first)
            np.testing.assert_array_equal(first.partial_fit(X, y).predict(X), expected)
            np.testing.assert_array_equal(second.fit(X, y).predict(X), fit().predict(X))
            gc.collect()

        in_child(work)
        work()
    """)


@pytest.mark.slow
def test_a_child_of_a_child():
    succeeds("""
        check(estimator := fit())
        in_child(lambda: (check(estimator), in_child(lambda: check(estimator.partial_fit(X, y)))))
    """)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["Backend.compile", "PreparedModel.trace_declared"])
def test_a_fork_while_another_thread_is_held_up(place):
    succeeds(f"""
        from onnxtrain.model.onnx.prepared import PreparedModel
        from onnxtrain.runtime import Backend

        estimator, inside, go_on = fit(), threading.Event(), threading.Event()
        original = {place}

        def held_up(*args, **kwargs):
            if threading.current_thread() is thread:
                inside.set()
                go_on.wait()
            return original(*args, **kwargs)

        {place} = held_up
        thread = threading.Thread(target=lambda: (check(estimator), fit()), daemon=True)
        thread.start()
        assert inside.wait(60)
        in_child(lambda: (check(estimator), check(fit())))
        go_on.set()
        thread.join()
    """)


@pytest.mark.slow
def test_forks_while_other_threads_fit_and_predict():
    succeeds("""
        shared, done = fit(), threading.Event()

        def repeat(work):
            while not done.is_set():
                work()

        jobs = (lambda: shared.predict(X), lambda: (fit().predict(X), fit(jit="auto")))
        jobs[1]()
        threads = [threading.Thread(target=repeat, args=[job], daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        for _ in range(10):
            in_child(lambda: (check(shared.partial_fit(X, y)), check(fit(jit="auto"))))
        done.set()
        for thread in threads:
            thread.join()
    """)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["webgpu", "cuda"])
def test_a_child_is_refused_its_parents_gpu_and_can_use_the_cpu(device):
    succeeds(f"""
        check(estimator := fit(device={need(device)!r}))

        def work():
            for call in (estimator.predict, lambda X: estimator.partial_fit(X, y)):
                np.testing.assert_raises_regex(DeviceError, "forked.*spawn", call, X)
            check(estimator.set_params(device="cpu").partial_fit(X, y))
            gc.collect()

        in_child(work)
    """)
