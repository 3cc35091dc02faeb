"""The loss of a causal language model."""

from typing import NoReturn

import numpy as np

from onnxtrain.backward import with_gradient
from onnxtrain.graph import Builder, Value
from onnxtrain.learning.losses import NAMES, BaseLearningLoss

NEXT_TOKEN = "next_token"


class NextTokenLoss(BaseLearningLoss):
    """The negative log likelihood of a row's labelled tokens. Users know it only by its name."""

    task = "classification"
    _onnxtrain_scheme = NEXT_TOKEN

    def _batch(self, *_: object) -> NoReturn:
        raise TypeError("next_token does not work in a hand-written loop. Use partial_fit.")

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        """Write the loss of scores ``[rows, positions, tokens]``, given the token after each."""
        scores, labels = g.distinct(predicted), g.Unsqueeze(g.cast(expected, np.int64), [2])
        labelled, columns = labels >= 0, g.Max(labels, 0)
        logs = g.LogSoftmax(scores, axis=-1)
        picked = g.GatherElements(logs, columns, axis=2)

        def gradient(dy: Value) -> Value:
            # Each operator here is the last to read its input, so two such tensors are alive.
            excess = g.ScatterElements(g.Exp(logs), columns, g.Exp(picked) - 1, axis=2)
            return excess * g.Where(labelled, g.Unsqueeze(dy, [1, 2]), 0)

        return with_gradient(g, g.sum(g.Where(labelled, -picked, 0), [1, 2]), scores, gradient)


NAMES[NEXT_TOKEN] = NextTokenLoss
