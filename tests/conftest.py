import os

import numpy as np
import pytest

import onnxtrain  # noqa: F401  On scikit-learn 1.10, skl2onnx can only be imported after it.

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def _seeded():
    """A fit without `random_state` draws from this generator, and an unlucky order may diverge."""
    np.random.seed(0)  # noqa: NPY002
