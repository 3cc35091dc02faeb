"""Soft labels, a user's own targets and CTC on a cluster."""

import numpy as np
import pytest
from sklearn.base import clone

from onnxtrain import OrtClassifier, OrtRegressor
from tests.estimator.samples import assert_same_weights
from tests.estimator.test_cluster import EXACT, client, da  # noqa: F401
from tests.jobs import test_ctc
from tests.jobs.against_torch import two_layers
from tests.jobs.test_own_targets import Gaussian, Y
from tests.jobs.test_soft_labels import HARD, P, X

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("client")]


def blocks(*arrays):
    return [da.from_array(array, chunks=(10, *array.shape[1:])) for array in arrays]


@pytest.mark.parametrize(
    ("trainer", "y"),
    [
        (OrtClassifier(**EXACT), np.r_[np.eye(4)[HARD[:10]], P[10:]]),
        (OrtRegressor(learning_loss=Gaussian(), **EXACT), Y),
    ],
    ids=["soft labels", "own targets"],
)
def test_a_cluster_takes_the_same_steps(trainer, y):
    local = clone(trainer).fit(X, y)
    assert_same_weights(trainer.fit(*blocks(X, y)), local, atol=1e-5)
    assert trainer.score(*blocks(X, y)) == pytest.approx(local.score(X, y), rel=1e-4)


def test_what_a_cluster_cannot_do_is_refused():
    with pytest.raises(ValueError, match="class_weight needs hard labels"):
        OrtClassifier(class_weight="balanced", **EXACT).fit(*blocks(X, P))
    trainer = OrtClassifier(two_layers(), learning_loss="ctc", **EXACT)
    with pytest.raises(ValueError, match="does not train with CTC"):
        trainer.fit(*blocks(test_ctc.X, test_ctc.Y))
    expected = trainer.fit(test_ctc.X, test_ctc.Y).predict(test_ctc.X)
    np.testing.assert_array_equal(trainer.predict(*blocks(test_ctc.X)).compute(), expected)
