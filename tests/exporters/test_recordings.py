"""Real exports by tf2onnx and Paddle2ONNX train as their models do in Keras and in Paddle."""

import numpy as np
import onnx
import pytest

from onnxtrain import LearningRateSGD, OrtClassifier, inspect_model
from tests.exporters.recording import N_STEPS, STEP_SIZE, Recording
from tests.support import run

SHARED = ["cnn", "mobile", "unet", "lstm_tagger", "transformer"]
NAMES = [
    *(
        f"keras_{name}"
        for name in [*SHARED, "rnn", "gru", "masked_lstm", "masked_gru_tagger", "unrolled_lstm"]
    ),
    *(f"paddle_{name}" for name in [*SHARED, "gru_tagger", "normalizations", "constants"]),
]


@pytest.mark.parametrize("name", NAMES)
def test_training_follows_the_framework(name):
    recording = Recording.load(name)
    trainer = OrtClassifier(
        onnx.load_from_string(recording.model),
        learning_rate=LearningRateSGD(STEP_SIZE, learning_rate="constant"),
        max_iter=N_STEPS,
        tol=None,
    ).fit(recording.X, recording.y)
    np.testing.assert_allclose(trainer.train_losses_, recording.losses, rtol=1e-4)
    (outputs,) = run(trainer.get_trained_onnx(), recording.X)
    np.testing.assert_allclose(outputs, recording.outputs, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_replaced_head_runs_on_plain_onnxruntime(name):
    recording = Recording.load(name)
    model = onnx.load_from_string(recording.model)
    trainer = OrtClassifier(model, 1, head="replace", learning_rate=STEP_SIZE, max_iter=2)
    trainer.fit(recording.X, recording.y % 2)
    _, probabilities = run(trainer.get_trained_onnx(), recording.X)
    assert probabilities.shape == (*recording.y.shape, 2)
    np.testing.assert_allclose(probabilities, trainer.predict_proba(recording.X), atol=1e-5)


def test_a_recurrent_layer_written_as_a_loop_counts_as_one():
    model = onnx.load_from_string(Recording.load("keras_masked_lstm").model)
    lstm, dense = [(5, 16), (4, 16), (16,)], [(4, 3), (3,)]
    assert sorted(inspect_model(model, 2).trained.values()) == sorted([*lstm, *dense])
