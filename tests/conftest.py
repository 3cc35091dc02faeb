import os

import numpy as np
import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def _seeded():
    """A fit without `random_state` draws from this generator, and an unlucky order may diverge."""
    np.random.seed(0)  # noqa: NPY002
