"""Update a deployed .onnx file on new data, without the code that first trained it."""

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from onnxtrain import OrtGradientForwardBackwardOptimizer

# isort: split
import skl2onnx  # With scikit-learn 1.10, it can be imported only after onnxtrain.

X, y = load_digits(return_X_y=True)

# Some time ago, someone trained a model and shipped it.
old = make_pipeline(MinMaxScaler(), LogisticRegression(max_iter=500)).fit(X[:900], y[:900])
onnx.save(skl2onnx.to_onnx(old, X[:1].astype(np.float32)), "deployed.onnx")

# Since then the scanner has slipped by a pixel.
X_new, y_new = np.roll(X[900:], 1, axis=1), y[900:]
print(f"Accuracy before: {old.score(X_new[600:], y_new[600:]):.1%}")

trainer = OrtGradientForwardBackwardOptimizer("deployed.onnx", random_state=0)
trainer.fit(X_new[:600], y_new[:600])
print(f"Trained {list(trainer.trained_coef_)}")
print(f"Accuracy after: {trainer.score(X_new[600:], y_new[600:]):.1%}")

# Only those weights differ, so whatever served the old file serves this one.
onnx.save(trainer.get_trained_onnx(), "updated.onnx")
