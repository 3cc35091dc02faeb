"""Start training in Python, go on in JavaScript, and take the weights back.

Run ``npm install`` in this folder first. The script fails unless JavaScript ends with the weights
that Python reaches on the same batches.
"""

import copy
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from onnxtrain import LearningRateAdam, OrtClassifier

EPOCHS, BATCH_SIZE = 5, 64
X, y = load_digits(return_X_y=True)
X = X / 16

classifier = OrtClassifier(
    MLPClassifier(hidden_layer_sizes=(32,), activation="tanh"),
    learning_rate=LearningRateAdam(3e-3),
    batch_size=BATCH_SIZE,
    shuffle=False,
    random_state=0,
).partial_fit(X[:200], y[:200], classes=np.arange(10))
in_python = copy.deepcopy(classifier)
print(f"Accuracy at the start: {classifier.score(X, y):.3f}")

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    classifier.export_training_step(folder / "step.onnx")
    data = {"X": X.tolist(), "y": y.tolist(), "epochs": EPOCHS, "batchSize": BATCH_SIZE}
    (folder / "data.json").write_text(json.dumps(data))
    subprocess.run(["node", Path(__file__).resolve().with_name("train.js")], cwd=folder, check=True)
    classifier.load_training_state(json.loads((folder / "state.json").read_text()))
print(f"Accuracy after training in JavaScript: {classifier.score(X, y):.3f}")

for _ in range(EPOCHS):
    in_python.partial_fit(X, y)
ours, theirs = in_python.trained_coef_, classifier.trained_coef_
difference = max(np.abs(ours[name] - theirs[name]).max() for name in ours)
print(f"Largest difference from Python's weights: {difference:.1e}")
if difference > 1e-4:
    raise SystemExit("JavaScript and Python disagree.")
