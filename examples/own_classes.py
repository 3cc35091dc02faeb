"""A loss, a penalty and an update rule of your own. Each is one method, and none needs calculus."""

import numpy as np

from onnxtrain import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate, OrtRegressor


class QuantileLoss(BaseLearningLoss):
    """Smallest when a share `quantile` of the targets lies below the prediction."""

    def __init__(self, quantile=0.5):
        self.quantile = quantile

    def loss(self, g, predicted, expected):
        residual = expected - predicted
        return g.Max(self.quantile * residual, (self.quantile - 1) * residual)


class CauchyPenalty(BaseLearningPenalty):
    """Shrinks small weights, and leaves large ones nearly alone."""

    def __init__(self, strength=1e-3):
        self.strength = strength

    def penalty(self, g, weight):
        return self.strength * g.Log(1 + weight**2)


class RMSProp(BaseLearningRate):
    """Inherits `eta0`, the schedules, warm-up and clipping."""

    def update(self, g, weight, gradient, step):
        step.memory["squares"] = 0.9 * step.memory["squares"] + 0.1 * gradient**2
        return weight - step.rate * gradient / (g.Sqrt(step.memory["squares"]) + 1e-8)


rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 3))
y = X @ [2, -1, 0] + rng.normal(size=2000)

trainer = OrtRegressor(
    learning_loss=QuantileLoss(0.9),
    learning_penalty=CauchyPenalty(),
    learning_rate=RMSProp(eta0=0.05, learning_rate="cosine"),
    tol=None,
    random_state=0,
).fit(X, y)
print(f"Coefficients: {trainer.trained_coef_['coef_'].round(2)}")
print(f"Targets below the prediction: {np.mean(y < trainer.predict(X)):.1%}")
