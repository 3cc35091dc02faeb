"""Train a network on the digits that ship with scikit-learn, and run it on plain onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from onnxtrain import OrtGradientForwardBackwardOptimizer

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

trainer = OrtGradientForwardBackwardOptimizer(MLPClassifier((100,)), random_state=0, verbose=1)
trainer.fit(X_train, y_train)
print(f"Test accuracy: {trainer.score(X_test, y_test):.1%}")

onnx.save(trainer.get_trained_onnx(), "digits.onnx")
session = onnxruntime.InferenceSession("digits.onnx")
labels, probabilities = session.run(None, {"X": X_test.astype(np.float32)})
print(f"digits.onnx on plain onnxruntime: {np.mean(labels == y_test):.1%}")
