"""The automatic rule for the rows of a table, which most steps skip."""

from onnxtrain.graph import Builder, Value
from onnxtrain.learning import BaseLearningRate, Step

_DECAY, _EPSILON = 0.999, 1e-8


class RowRate(BaseLearningRate):
    """Adam without momentum, which would push a rare row by what it saw epochs ago."""

    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value:
        squares = step.memory["squares"] = _DECAY * step.memory["squares"] + gradient * gradient
        norm = g.Sqrt((1 - g.constant(_DECAY, weight.dtype) ** step.count) / (1 - _DECAY))
        step.effective_rate = step.rate * norm / (g.Sqrt(squares) + _EPSILON * norm)
        return weight - gradient * step.effective_rate
