"""The pluggable losses, penalties and learning rates. Each writes a piece of the step's graph."""

from onnxtrain.learning import next_token as next_token  # It adds its name to the known ones.
from onnxtrain.learning.contrastive import ContrastiveLearningLoss
from onnxtrain.learning.ctc import CTCLearningLoss
from onnxtrain.learning.losses import (
    AbsoluteLearningLoss,
    BaseLearningLoss,
    ElasticLearningLoss,
    EpsilonInsensitiveLearningLoss,
    HingeLearningLoss,
    HuberLearningLoss,
    NegLogLearningLoss,
    PoissonLearningLoss,
    QuantileLearningLoss,
    SquareLearningLoss,
    TweedieLearningLoss,
)
from onnxtrain.learning.penalties import (
    BaseLearningPenalty,
    ElasticLearningPenalty,
    GroupLearningPenalty,
    NoLearningPenalty,
)
from onnxtrain.learning.rates import (
    BaseLearningRate,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
)
from onnxtrain.learning.step import Step

__all__ = [
    "AbsoluteLearningLoss",
    "BaseLearningLoss",
    "BaseLearningPenalty",
    "BaseLearningRate",
    "CTCLearningLoss",
    "ContrastiveLearningLoss",
    "ElasticLearningLoss",
    "ElasticLearningPenalty",
    "EpsilonInsensitiveLearningLoss",
    "GroupLearningPenalty",
    "HingeLearningLoss",
    "HuberLearningLoss",
    "LearningRateAdam",
    "LearningRateSGD",
    "LearningRateSGDNesterov",
    "NegLogLearningLoss",
    "NoLearningPenalty",
    "PoissonLearningLoss",
    "QuantileLearningLoss",
    "SquareLearningLoss",
    "Step",
    "TweedieLearningLoss",
]
