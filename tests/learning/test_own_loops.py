"""The methods for hand-written loops, against formulas in NumPy."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax
from sklearn.base import clone

from onnxtrain import (
    BaseLearningLoss,
    BaseLearningPenalty,
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    NegLogLearningLoss,
    NoLearningPenalty,
    SquareLearningLoss,
)
from onnxtrain.learning.manual_loop import Workspace
from onnxtrain.utils import get_ort_device
from onnxtrain.utils import numpy_to_ort_value as held
from tests.support import normal

W, B, Z = normal(4, 3), normal(3), normal(4, 3, seed=1)
HOT = np.eye(3)[[0, 2, 1, 2]]
SHARES = np.array([0.5, 0, 2, 1])


class Quartic(BaseLearningPenalty):
    def penalty(self, g, weight):
        return weight**4


@pytest.mark.parametrize(
    ("penalty", "value", "stepped"),
    [
        (NoLearningPenalty(), lambda w: 0, W),
        (Quartic(), lambda w: (w**4).sum(), W - 0.1 * 4 * W**3),
        (
            ElasticLearningPenalty(l1=5, l2=2),
            lambda w: 5 * abs(w).sum() + 2 * (w * w).sum(),
            np.sign(W) * np.maximum(0.6 * abs(W) - 0.5, 0),
        ),
    ],
)
def test_penalties(penalty, value, stepped):
    device, weight = get_ort_device("cpu"), held(W)
    penalty.build_onnx_function(15, device, 2)
    total = penalty.penalty_loss(device, held(np.float32([[3]])), weight, held(B))
    assert_allclose(total.numpy(), [[3 + value(W) + value(B)]], rtol=1e-6)
    address = weight.data_ptr()
    penalty.update_weights(0, device, weight, eta=0.1)
    assert weight.data_ptr() == address
    assert_allclose(weight.numpy(), stepped, atol=1e-6)
    assert_array_equal(weight.numpy() == 0, stepped == 0)


@pytest.mark.parametrize(
    ("loss", "expected", "predicted", "rows", "slope"),
    [
        (SquareLearningLoss(), W, Z, ((Z - W) ** 2).sum(1) / 2, Z - W),
        (SquareLearningLoss(), W[:, 0], Z[:, :1], (Z - W)[:, 0] ** 2 / 2, (Z - W)[:, :1]),
        (NegLogLearningLoss(), HOT, Z, -(HOT * log_softmax(Z, 1)).sum(1), softmax(Z, 1) - HOT),
        (
            NegLogLearningLoss(),
            np.ones(4, int),
            Z[:, 0],
            -np.log(expit(Z[:, 0])),
            expit(Z[:, 0]) - 1,
        ),
    ],
)
@pytest.mark.parametrize("shares", [None, SHARES])
def test_losses(loss, expected, predicted, rows, slope, shares):
    factor = 1 if shares is None else shares
    total, gradient = loss.loss_gradient("cpu", expected, held(predicted), shares)
    assert_allclose(total.numpy(), (factor * rows).sum(), rtol=1e-5)
    assert_allclose(gradient.numpy(), (factor * slope.T).T, atol=1e-6)
    scores = loss.loss_scores("cpu", expected, predicted, shares)
    assert_allclose(scores.numpy(), factor * rows, atol=1e-6)


def sgd(slopes):
    return -sum(0.1 * min(t / 2, 1) / t**0.25 * g for t, g in enumerate(slopes, 1))


def nesterov(slopes):
    velocity = moved = 0
    for g in slopes:
        velocity = 0.9 * velocity - 0.1 * g
        moved += 0.9 * velocity - 0.1 * g
    return moved


def adam(slopes):
    m = v = moved = 0
    for t, g in enumerate(slopes, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        moved -= 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return moved


@pytest.mark.parametrize(
    ("rule", "oracle"),
    [
        (LearningRateSGD(0.1, warmup_steps=2), sgd),
        (LearningRateSGDNesterov(0.1, learning_rate="constant"), nesterov),
        (LearningRateAdam(0.1), adam),
    ],
)
def test_rules_remember_each_tensor_until_restarted(rule, oracle):
    slopes = normal(2, 3, *W.shape)
    for _ in range(2):
        rule.build_onnx_function(21, "cpu", 2)
        weights = [held(W), held(W)]
        for epoch in range(3):
            for i, weight in enumerate(weights):
                rule.update_weights(i, "cpu", weight, held(4 * slopes[i, epoch]), 4, epoch=epoch)
        for i, weight in enumerate(weights):
            assert_allclose(weight.numpy(), W + oracle(slopes[i]), atol=1e-5)


def test_gradients_are_clipped_together():
    rule, weights = LearningRateSGD(1, clip_norm=0.5), {"w": held(W), "b": held(B)}
    rule.update_all_weights("cpu", weights, {"b": B, "w": Z})
    scale = 0.5 / np.sqrt((Z * Z).sum() + B @ B)
    assert_allclose(weights["w"].numpy(), W - scale * Z, atol=1e-6)
    assert_allclose(weights["b"].numpy(), B - scale * B, atol=1e-6)
    with pytest.raises(ValueError, match="update_all_weights"):
        rule.update_weights(0, "cpu", weights["w"], Z)


def test_sessions_stay_out_of_copies_and_follow_the_parameters():
    penalty = ElasticLearningPenalty(0, 1)
    assert_allclose(penalty.penalty_loss("cpu", 0, B).numpy(), B @ B, rtol=1e-6)
    for twin in (
        penalty,
        clone(penalty),
        copy.deepcopy(penalty),
        pickle.loads(pickle.dumps(penalty)),
    ):
        assert vars(twin) == {"l1": 0, "l2": 1}
        assert_allclose(
            twin.set_params(l2=3).penalty_loss("cpu", 0, B).numpy(), 3 * B @ B, rtol=1e-6
        )
        twin.set_params(l2=1)


def test_sessions_are_freed_with_their_owner():
    rule = LearningRateAdam()
    rule.update_weights(0, "cpu", held(W), Z)
    workspace = weakref.ref(Workspace.of(rule))
    assert workspace().sessions
    del rule
    gc.collect(0)
    assert workspace() is None


def test_bad_arguments():
    loss, penalty, rule = SquareLearningLoss(), ElasticLearningPenalty(), LearningRateAdam()
    penalty.build_onnx_function(21, "cpu", 1)
    rule.update_weights(0, "cpu", held(W), Z)
    for message, method, *arguments in [
        ("expected must have shape", loss.loss_gradient, "cpu", B, Z),
        ("weight must have shape", loss.loss_scores, "cpu", W, Z, B),
        ("must be float32", loss.loss_gradient, "cpu", held(HOT), Z),
        ("must be an OrtValue", penalty.update_weights, 0, "cpu", W),
        ("no tensor 1", penalty.update_weights, 1, "cpu", held(W)),
        ("l1 of", ElasticLearningPenalty(-1).penalty_loss, "cpu", 0, W),
        ("its gradient has shape", rule.update_weights, 0, "cpu", held(W), B),
        ("its own number", rule.update_weights, 0, "cpu", held(B), B),
        ("batch_size", rule.update_weights, 0, "cpu", held(W), Z, 0),
        ("a gradient for each", rule.update_all_weights, "cpu", {"w": held(W)}, {"v": Z}),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            method(*arguments)


def test_memory_follows_the_names_of_the_weights():
    rule = LearningRateSGDNesterov()
    moving, resting = (held(np.zeros(1)) for _ in range(2))
    slopes = {"moving": np.ones(1), "resting": np.zeros(1)}
    rule.update_all_weights("cpu", {"moving": moving, "resting": resting}, slopes)
    rule.update_all_weights("cpu", {"resting": resting, "moving": moving}, slopes)
    assert resting.numpy() == 0


@pytest.mark.parametrize("name", ["hinge", "log"])
@pytest.mark.parametrize("labels", [[-1, 1], [1, 2]])
def test_labels_are_not_taken_for_one_hot_classes(name, labels):
    with pytest.raises(ValueError, match="1 at the true classes and 0 elsewhere"):
        BaseLearningLoss.select(name).loss_gradient("cpu", np.array(labels), np.zeros(2))


def test_an_unknown_parameter_is_answered_with_the_known_ones():
    with pytest.raises(TypeError, match=r"'huber' takes \['delta'\], not \['epsilon'\]"):
        BaseLearningLoss.select("huber", epsilon=1)


def test_a_masked_class_takes_no_part_in_the_log_loss():
    scores, hot = np.float32([[0, 0, -np.inf]]), np.float32([[1, 0, 0]])
    total, gradient = NegLogLearningLoss().loss_gradient("cpu", hot, scores)
    assert total.numpy() == pytest.approx(np.log(2))
    np.testing.assert_array_equal(gradient.numpy(), [[-0.5, 0.5, 0]])
