"""Hand a fit's next step to other runtimes, and take their result back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.setup import class_weight_of
from onnxtrain.model.sklearn.source import SklearnSource
from onnxtrain.training import portable
from onnxtrain.training.loop import Plan, step_size
from onnxtrain.training.step import Recipe

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator


def training_step(estimator: Estimator, batch_size: int | None, weighted: bool) -> onnx.ModelProto:
    """The step that `partial_fit` would take next."""
    fitted = estimator._state
    _check_request(estimator, batch_size, weighted)
    coding, recipe = fitted.coding, _recipe(fitted)
    feeding = portable.Feeding(
        rows=None if batch_size is None else int(batch_size),
        target_shape=fitted.target_shape[: coding.rank - 1],
        columns=coding.order if coding.by_index else None,
        mean_weight=fitted.scale.mean_weight if weighted else None,
    )
    start = replace(fitted.progress, slowdowns=0) if fitted.automatic else fitted.progress
    rate = step_size(recipe.rule, Plan(1, 1, automatic=fitted.automatic), start)
    return portable.step_model(recipe, start, rate, feeding)


def with_state(fitted: Fitted, state: Mapping[str, ArrayLike]) -> Fitted:
    """The fit, continued to the `state` that its exported step has reached."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from names to arrays, not {type(state).__name__}.")
    progress = portable.with_state(_recipe(fitted), fitted.progress, state)
    return replace(fitted, progress=progress, compiled=dict(fitted.compiled))


def _recipe(fitted: Fitted) -> Recipe:
    return Recipe(fitted.objective(fitted.network), fitted.rule, fitted.conditioning)


def _check_request(estimator: Estimator, batch_size: int | None, weighted: bool) -> None:
    fitted = estimator._state
    if batch_size is None:
        if fitted.train_mode:
            raise ValueError("With train_mode=True, the step needs a fixed batch_size.")
    elif not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
    if class_weight_of(estimator) is not None and not weighted:
        raise ValueError(
            "The step does not apply class_weight. Pass weighted=True, and feed each row's class "
            "weight to its input 'sample_weight'."
        )
    if isinstance(fitted.source, SklearnSource) and fitted.source.steps:
        raise ValueError(
            "The step cannot hold the transformers of a pipeline. Put them ahead of this "
            "estimator in a Pipeline, and feed the step what they give."
        )
