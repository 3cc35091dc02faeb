"""Which scikit-learn models can be trained, and the objective that each of them minimizes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import linear_model as lm
from sklearn.base import BaseEstimator, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC, LinearSVR

from onnxtrain import learning
from onnxtrain.data.inputs import Steps
from onnxtrain.data.targets import Link, Outputs
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array
from onnxtrain.learning.losses import reads_logarithm
from onnxtrain.model.sklearn.searches import SEARCHES, logistic_regression, with_chosen_penalty

MLPS = (MLPClassifier, MLPRegressor)
_SGDS = (lm.SGDClassifier, lm.SGDRegressor, lm.Perceptron)
RIDGE_CLASSIFIERS = (lm.RidgeClassifier, lm.RidgeClassifierCV)
_GLMS = (lm.PoissonRegressor, lm.GammaRegressor, lm.TweedieRegressor)
_SUPPORTED = (
    lm.LinearRegression, lm.Ridge, lm.Lasso, lm.LassoLars, lm.ElasticNet, lm.MultiTaskLasso,
    lm.MultiTaskElasticNet, lm.HuberRegressor, lm.QuantileRegressor, *_GLMS, LinearSVR,
    lm.LogisticRegression, lm.RidgeClassifier, LinearSVC, *_SGDS, *MLPS,
)  # fmt: skip
_WHY_NOT = {
    "tree": "a tree's output is piecewise constant, so it has no gradient",
    "ensemble": "an ensemble of trees or other models has no weights with a gradient",
    "neighbors": "it predicts from stored rows, and has no weights",
    **dict.fromkeys(
        ["svm", "kernel_ridge", "gaussian_process"],
        "a kernel model predicts from stored rows (put Nystroem ahead of a linear model instead)",
    ),
}


def split_pipeline(model: Any) -> tuple[Steps, str | None, Any]:
    """Split a model into the steps ahead of its predictor, the predictor's name, and that.

    A fitted search, such as GridSearchCV, stands for its best estimator.
    """
    while isinstance(model, FrozenEstimator) or hasattr(model, "best_estimator_"):
        model = getattr(model, "best_estimator_", model.estimator)
    if not isinstance(model, Pipeline):
        return [], None, model
    *steps, (name, last) = model.steps
    inner_steps, inner_name, predictor = split_pipeline(last)
    steps += [(f"{name}-{inner}", step) for inner, step in inner_steps]
    return steps, f"{name}-{inner_name}" if inner_name else name, predictor


def working_steps(steps: Steps) -> Steps:
    """List the transformers themselves: thawed, out of nested pipelines, no "passthrough"."""
    found = []
    for name, step in steps:
        while isinstance(step, FrozenEstimator):
            step = step.estimator
        if isinstance(step, Pipeline):
            found += [(f"{name}-{key}", inner) for key, inner in working_steps(step.steps)]
        elif step is not None and not isinstance(step, str):
            found.append((name, step))
    return found


def check_supported(predictor: Any) -> None:
    name = type(predictor).__name__
    if hasattr(predictor, "estimator") and hasattr(predictor, "refit"):
        raise UnsupportedModelError(
            f"{name} has no best_estimator_ to train. Fit it first, with refit=True, or put the "
            "trainer inside the search, with parameters such as model__alpha."
        )
    if not isinstance(predictor, _SUPPORTED + SEARCHES):
        family = [*type(predictor).__module__.split("."), ""][1]
        why = _WHY_NOT.get(family, "onnxtrain does not know its objective")
        raise UnsupportedModelError(
            f"{name} cannot be trained by gradient descent: {why}. The supported models are "
            f"{', '.join(model.__name__ for model in _SUPPORTED)} and their CV variants, alone "
            "or in a Pipeline."
        )
    params = predictor.get_params()
    refused = {"positive": True, "multi_class": "crammer_singer", "alpha_per_target": True}
    for key, value in refused.items():
        if params.get(key) == value:
            raise UnsupportedModelError(f"{name}({key}={value!r}) cannot be honoured in training.")
    if isinstance(predictor, lm.Ridge | lm.RidgeClassifier) and np.unique(predictor.alpha).size > 1:
        raise UnsupportedModelError(f"{name} with an alpha for each target is not supported.")
    predictor._validate_params()


def linear_model_for(loss: learning.BaseLearningLoss | None, outputs: Outputs) -> BaseEstimator:
    """Make the unpenalized model that ``model=None`` stands for."""
    if outputs.classes is None:
        if isinstance(loss, learning.TweedieLearningLoss):
            return lm.TweedieRegressor(power=loss.power, link=loss.link, alpha=0)
        poisson = isinstance(loss, learning.PoissonLearningLoss)
        return lm.PoissonRegressor(alpha=0) if poisson else lm.LinearRegression()
    if outputs.multilabel:
        return MLPClassifier(hidden_layer_sizes=(), alpha=0)
    if isinstance(loss, learning.HingeLearningLoss):
        return lm.SGDClassifier(loss=loss.kind, penalty=None)
    if isinstance(loss, learning.NegLogLearningLoss) and loss.multi_class == "ovr":
        return lm.SGDClassifier(loss="log_loss", penalty=None)
    return logistic_regression(alpha=0)


def _c_of(predictor: Any) -> float:
    """From scikit-learn 1.10 to 1.13, LogisticRegression takes either ``C`` or ``alpha``."""
    if isinstance(c := getattr(predictor, "C", "deprecated"), str):
        return float(1 / predictor.alpha) if predictor.alpha else np.inf
    if getattr(predictor, "alpha", 1) != 1:
        raise ValueError("LogisticRegression takes alpha or the deprecated C, but not both.")
    return float(c)


def is_multilabel(predictor: Any) -> bool:
    """Tell whether a fitted classifier was given several labels for each row."""
    binarizer = getattr(predictor, "_label_binarizer", None)
    return binarizer is not None and bool(binarizer.y_type_.startswith("multilabel"))


def balances_by_count(predictor: Any) -> bool:
    """Tell whether ``class_weight="balanced"`` counts rows. Other models sum their weights."""
    return isinstance(predictor, (*RIDGE_CLASSIFIERS, *_SGDS))


def link_of(predictor: Any, outputs: Outputs) -> Link:
    loss = getattr(predictor, "loss", None)
    if loss == "poisson" or (
        isinstance(predictor, _GLMS) and reads_logarithm(_deviance(predictor))
    ):
        return "exp"
    if isinstance(predictor, MLPClassifier | lm.LogisticRegression):
        return "logistic" if outputs.multilabel or outputs.width == 1 else "softmax"
    links: dict[Any, Link] = {"log_loss": "logistic", "modified_huber": "clipped"}
    return links.get(loss, "identity")


@dataclass(frozen=True)
class DataScale:
    """The facts about the data of the first fit that scikit-learn's objectives depend on."""

    n_rows: int
    batch_size: int
    #: The mean of sample weight times class weight.
    mean_weight: float
    #: HuberRegressor's estimate of the size of the residuals.
    residual: float = 1.0


def residual_scale(predictor: Any, sample: Callable[[], tuple[Array, Array]]) -> float:
    """HuberRegressor fits a scale beside its weights. We fix it, from a sample if need be."""
    if not isinstance(predictor, lm.HuberRegressor):
        return 1.0
    X, y = sample()
    if not hasattr(predictor, "scale_"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            predictor = lm.HuberRegressor(epsilon=predictor.epsilon).fit(X, y.ravel())
    return max(float(predictor.scale_), 1e-3 * float(np.std(y)), 1e-12)


def loss_of(predictor: Any, scale: DataScale) -> learning.BaseLearningLoss:
    if isinstance(predictor, lm.HuberRegressor):
        return learning.HuberLearningLoss(predictor.epsilon * scale.residual)
    if isinstance(predictor, _GLMS):
        return _deviance(predictor)
    if isinstance(predictor, lm.QuantileRegressor):
        return learning.QuantileLearningLoss(predictor.quantile)
    if isinstance(predictor, RIDGE_CLASSIFIERS):
        return learning.SquareLearningLoss()
    name = getattr(predictor, "loss", "log_loss" if is_classifier(predictor) else "squared_error")
    if name == "huber":
        return learning.HuberLearningLoss(predictor.epsilon)
    options = {"epsilon": predictor.epsilon} if "epsilon" in name else {}
    return learning.BaseLearningLoss.select(name, **options)


def _deviance(glm: Any) -> learning.BaseLearningLoss:
    if isinstance(glm, lm.TweedieRegressor):
        return learning.TweedieLearningLoss(glm.power, glm.link)
    poisson = isinstance(glm, lm.PoissonRegressor)
    return learning.BaseLearningLoss.select("poisson" if poisson else "gamma")


def penalty_of(predictor: Any, scale: DataScale) -> learning.BaseLearningPenalty:
    """Every model's penalty is ``strength·(ratio·Σ|w| + (1 − ratio)·Σw²/2)`` on our scale."""
    if isinstance(predictor, SEARCHES):
        predictor = with_chosen_penalty(predictor)
    total_weight = scale.n_rows * scale.mean_weight
    named = getattr(predictor, "penalty", "elasticnet")
    ratio = {"l1": 1, "l2": 0}.get(named, getattr(predictor, "l1_ratio", None) or 0)
    if named is None or isinstance(predictor, lm.LinearRegression):
        strength = 0.0
    elif isinstance(predictor, lm.LogisticRegression | LinearSVC | LinearSVR):
        strength = 1 / (_c_of(predictor) * total_weight)
    elif isinstance(predictor, lm.Ridge | lm.RidgeClassifier | lm.HuberRegressor):
        strength = np.ravel(predictor.alpha)[0] * scale.residual / total_weight
    elif isinstance(predictor, lm.QuantileRegressor | lm.LassoLars):
        strength, ratio = predictor.alpha, 1
    elif isinstance(predictor, MLPS):
        strength = predictor.alpha / (_rows_per_update(predictor, scale) * scale.mean_weight)
    elif isinstance(predictor, _SGDS):
        strength = predictor.alpha / scale.mean_weight
    else:
        strength = predictor.alpha
    if not strength:
        return learning.NoLearningPenalty()
    l1, l2 = float(strength * ratio), float(strength * (1 - ratio) / 2)
    if l1 and isinstance(predictor, lm.MultiTaskElasticNet):
        return learning.GroupLearningPenalty(l1, l2)
    return learning.ElasticLearningPenalty(l1, l2)


def _rows_per_update(mlp: Any, scale: DataScale) -> int:
    """An MLP divides alpha by these. If it leaves its batch size open, ours takes its place."""
    if mlp.solver == "lbfgs":
        return scale.n_rows
    return scale.batch_size if mlp.batch_size == "auto" else min(mlp.batch_size, scale.n_rows)
