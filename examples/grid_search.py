"""Search over a pipeline's architecture and step size, and export the whole pipeline."""

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import onnxtrain
from onnxtrain import ElasticLearningPenalty, LearningRateAdam, OrtGradientForwardBackwardOptimizer

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

trainer = OrtGradientForwardBackwardOptimizer(
    MLPClassifier(),
    learning_rate=LearningRateAdam(),
    learning_penalty=ElasticLearningPenalty(l1=0, l2=1e-3),
    max_iter=50,
    tol=None,
    random_state=0,
)
search = GridSearchCV(
    Pipeline([("scale", StandardScaler()), ("net", trainer)]),
    {"net__learning_rate__eta0": [1e-3, 1e-2], "net__model__hidden_layer_sizes": [(10,), (50,)]},
    cv=3,
).fit(X_train, y_train)
print(f"Best: {search.best_params_}")
print(f"Test accuracy: {search.score(X_test, y_test):.1%}")

onnx.save(onnxtrain.to_onnx(search.best_estimator_, X_train), "pipeline.onnx")
session = onnxruntime.InferenceSession("pipeline.onnx")
labels, _ = session.run(None, {"X": X_test.astype(np.float32)})
print(f"pipeline.onnx, on unscaled rows: {np.mean(labels == y_test):.1%}")
