"""Resolve the loss and the penalty of a fit, and check that they suit its model."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxtrain import learning
from onnxtrain.errors import warn
from onnxtrain.estimator.parameters import explicit_penalty
from onnxtrain.estimator.targets import Coding
from onnxtrain.estimator.tasks import explicit_loss, is_onnx
from onnxtrain.model.network import Link
from onnxtrain.model.sklearn import objectives as sklearn_objectives
from onnxtrain.model.sklearn.objectives import DataScale

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator


def predictor_of(estimator: Estimator) -> Any:
    """The scikit-learn model whose objective is followed, if there is one."""
    model = estimator.model
    return None if is_onnx(model) else sklearn_objectives.split_pipeline(model)[2]


def resolve_loss(
    estimator: Estimator, link: Link, coding: Coding, scale: DataScale
) -> learning.BaseLearningLoss:
    classifies, predictor = coding.labels is not None, predictor_of(estimator)
    loss = copy.deepcopy(explicit_loss(estimator.learning_loss))
    if loss is None and predictor is not None:
        loss = sklearn_objectives.loss_of(predictor, scale)
    if loss is None:
        usual = "log_loss" if classifies else "squared_error"
        by_link = {"clipped": "modified_huber", "exp": "poisson"}
        loss = learning.BaseLearningLoss.select(by_link.get(link, usual))
    if isinstance(loss, learning.NegLogLearningLoss) and loss.multi_class == "auto":
        by_label = link == "logistic" or (coding.indicators and link != "softmax")
        loss.multi_class = "ovr" if by_label else "softmax"
    _check_loss(loss, link, coding)
    return loss


def _check_loss(loss: learning.BaseLearningLoss, link: Link, coding: Coding) -> None:
    name = type(loss).__name__
    if loss.task == "classification" and coding.labels is None:
        raise ValueError(f"{name} is for classifiers, but this is a regressor.")
    if isinstance(loss, learning.PoissonLearningLoss) and link != "exp":
        raise ValueError(f"{name} needs a model that ends in Exp, such as PoissonRegressor.")
    if not isinstance(loss, learning.PoissonLearningLoss) and link == "exp":
        raise ValueError(
            f"{name} would fit the logarithm of this model's prediction to y. Use the Poisson "
            "loss, or a subclass of PoissonLearningLoss."
        )
    if coding.labels is None or link == "identity" or loss.task is None:
        return
    if isinstance(loss, learning.NegLogLearningLoss):
        one_column = len(coding.labels) == 2 and link == "logistic"
        suits = one_column or link == {"ovr": "logistic", "softmax": "softmax"}[loss.multi_class]
    else:
        suits = link == "clipped" and getattr(loss, "kind", None) == "modified_huber"
    if not suits:
        warn(
            f"The model makes its probabilities by a {link} function of the scores, which {loss!r} "
            "does not fit. Its labels will be sound, but its probabilities will not."
        )


def resolve_penalty(estimator: Estimator, scale: DataScale) -> learning.BaseLearningPenalty:
    if (penalty := explicit_penalty(estimator)) is not None:
        return copy.deepcopy(penalty)
    if (predictor := predictor_of(estimator)) is None:
        return learning.NoLearningPenalty()
    return sklearn_objectives.penalty_of(predictor, scale)


def warn_of_a_small_first_batch(estimator: Estimator, scale: DataScale, automatic: bool) -> None:
    """What "auto" takes from the first `partial_fit` stays, however much data follows."""
    more = replace(scale, n_rows=2 * scale.n_rows)
    by_rows = scale.n_rows < 200 and explicit_penalty(estimator) is None
    if by_rows and vars(resolve_penalty(estimator, scale)) != vars(
        resolve_penalty(estimator, more)
    ):
        warn(
            f"The penalty is set as if the first partial_fit's {scale.n_rows} rows were all "
            "the data, which makes it strong. Give it more rows, or set learning_penalty."
        )
    if automatic and scale.n_rows < 10:
        warn(
            f"learning_rate='auto' takes its step size from the first partial_fit, and "
            f"{scale.n_rows} rows are too few for that. Give it more, or set learning_rate."
        )
