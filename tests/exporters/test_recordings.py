"""Real exports by tf2onnx and Paddle2ONNX train as their models do in Keras and in Paddle."""

import numpy as np
import onnx
import pytest

from onnxtrain import LearningRateSGD, OrtClassifier
from tests.exporters.recording import N_STEPS, STEP_SIZE, Recording
from tests.support import run

SHARED = ["cnn", "mobile", "unet", "lstm_tagger", "transformer"]
NAMES = [
    *(f"keras_{name}" for name in [*SHARED, "rnn", "gru", "masked_lstm"]),
    *(f"paddle_{name}" for name in [*SHARED, "gru_tagger", "normalizations"]),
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
