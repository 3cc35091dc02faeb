"""What central differences cannot check: randomness, and kernels that are wrong in onnxruntime."""

import numpy as np
import pytest

from tests.backward.checking import Case, check, differentiate, positive

TRAINING = (
    "y, new_mean, new_variance = BatchNormalization<training_mode=1, momentum=0.75, epsilon=0.125>"
    "(x, scale, bias, mean, variance)"
)
OUTPUTS = ("y", "new_mean", "new_variance")


def batch_normalization(feeds):
    x, scale, bias, mean, variance = feeds.values()
    batch_mean, batch_variance = x.mean((0, 2)), x.var((0, 2))
    unit = (x - batch_mean[:, None]) / np.sqrt(batch_variance[:, None] + 0.125)
    y = unit * scale[:, None] + bias[:, None]
    return [y, 0.75 * mean + 0.25 * batch_mean, 0.75 * variance + 0.25 * batch_variance]


@pytest.mark.parametrize("symbolic", [False, True])
def test_batch_normalization_in_training(symbolic):
    inputs = {"x": (4, 3, 2), "scale": (3,), "bias": (3,), "mean": (3,), "variance": positive(3)}
    case = Case(TRAINING, inputs, outputs=OUTPUTS)
    check(*case.model(), symbolic=symbolic, oracle=batch_normalization)


def test_batch_normalization_in_training_with_equal_constants():
    fresh = {"scale": np.ones(3), "bias": np.zeros(3), "mean": np.zeros(3), "variance": np.ones(3)}
    case = Case(TRAINING, {"x": (4, 3, 2)}, outputs=OUTPUTS, constants=fresh)
    check(*case.model(), oracle=lambda feeds: batch_normalization(feeds | fresh))


def test_layer_normalization_passes_the_gradients_of_its_statistics():
    def oracle(feeds):
        x = feeds["x"]
        return [x.mean(1, keepdims=True), 1 / np.sqrt(x.var(1, keepdims=True) + 0.5)]

    nodes = "y, mean, factor = LayerNormalization<epsilon=0.5>(x, scale)"
    case = Case(nodes, {"x": (3, 4), "scale": (4,)}, outputs=("mean", "factor"))
    check(*case.model(), oracle=oracle)


@pytest.mark.parametrize("outputs", ["y", "y, mask"])
def test_dropout_uses_one_mask_in_both_directions(outputs):
    nodes = f"{outputs} = Dropout(x, ratio, training)"
    case = Case(nodes, {"x": np.ones(200), "training": True}, constants={"ratio": np.array(0.75)})
    (y,), found = differentiate(*case.model(), [np.ones(200)])
    assert set(y) == {0, 4}
    np.testing.assert_array_equal(found["x"], y)
