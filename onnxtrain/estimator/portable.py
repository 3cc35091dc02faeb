"""Hand a fit's next step to other runtimes, and take their result back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.settings import Settings
from onnxtrain.training import portable
from onnxtrain.training.loop import Plan, step_size
from onnxtrain.training.step import Recipe


def training_step(
    fitted: Fitted, settings: Settings, batch_size: int | None, weighted: bool
) -> onnx.ModelProto:
    """The step that `partial_fit` would take next."""
    _check_request(fitted, settings, batch_size, weighted)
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


def _check_request(
    fitted: Fitted, settings: Settings, batch_size: int | None, weighted: bool
) -> None:
    if batch_size is None:
        if fitted.train_mode:
            raise ValueError("With train_mode=True, the step needs a fixed batch_size.")
    elif not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
    if settings.class_weight is not None and not weighted:
        raise ValueError(
            "The step does not apply class_weight. Pass weighted=True, and feed each row's class "
            "weight to its input 'sample_weight'."
        )
    fitted.source.check_self_contained()
