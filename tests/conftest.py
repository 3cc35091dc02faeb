import math
import os

import numpy as np
import pytest

import onnxtrain  # noqa: F401  On scikit-learn 1.10, skl2onnx can only be imported after it.

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def _seeded():
    """A fit without `random_state` draws from this generator, and an unlucky order may diverge."""
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(params=["onnxruntime", "compiled", "in place", "in place, pinned on disk"])
def engine(request, monkeypatch):
    """Has ``jit="auto"`` run even a small step in each of its ways."""
    from tests.support import require_extra  # It imports onnxruntime, so telemetry is off first.

    if request.param != "onnxruntime":
        require_extra("jit")
    if request.param != "compiled":
        least = math.inf if request.param == "onnxruntime" else 0
        monkeypatch.setattr("onnxtrain.runtime.jit.program._MOST_PRODUCTS", -1)
        monkeypatch.setattr("onnxtrain.runtime.jit.program._LEAST_IN_PLACE", least)
    if request.param.endswith("disk"):
        monkeypatch.setattr("onnxtrain.runtime.backup._MOST_BYTES_IN_MEMORY", 0)
