"""The loss of embeddings that come in pairs."""

from onnxtrain.graph import Builder, Value
from onnxtrain.learning.base import check_number
from onnxtrain.learning.losses import NAMES, BaseLearningLoss


class ContrastiveLearningLoss(BaseLearningLoss):
    """Draws each row toward its partner, and away from the other partners in its batch.

    `y` is a second `X`, and the model embeds both. With ``s[i, j]`` the cosine of row ``i`` and
    partner ``j``, over the temperature, a row's loss is ``log Σ_j exp(s[i, j]) − s[i, i]``. A
    subclass may write another `loss` of the two embeddings.

    Parameters
    ----------
    temperature : float, default=0.05
        The lower it is, the more the nearest wrong partners count.
    """

    def __init__(self, temperature: float = 0.05) -> None:
        self.temperature = temperature

    def check(self) -> None:
        check_number(self, "temperature", above=True)

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        rows, partners = _unit(g, predicted) / self.temperature, _unit(g, expected)
        similarities = g.MatMul(rows, g.Transpose(partners, perm=[1, 0]))
        return g.ReduceLogSumExp(similarities, [1]) - g.sum(rows * partners, [1], keepdims=True)


def _unit(g: Builder, x: Value) -> Value:
    return x / g.Sqrt(g.Max(g.sum(x * x, [1], keepdims=True), 1e-24))


NAMES["contrastive"] = ContrastiveLearningLoss
