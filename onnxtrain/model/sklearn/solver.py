"""The settings of a scikit-learn model's own solver, which training has no use for."""

import inspect
from collections.abc import Mapping
from typing import Any

from onnxtrain.errors import shortened
from onnxtrain.model.sklearn.objectives import MLPS
from onnxtrain.model.sklearn.searches import SEARCHES
from onnxtrain.model.sklearn.source import is_fitted

_SAME_NAME = (
    "max_iter", "tol", "n_iter_no_change", "early_stopping", "validation_fraction", "batch_size",
    "shuffle", "verbose", "warm_start",
)  # fmt: skip
_OF_THE_UPDATES = (
    "solver", "solver_options", "dual", "selection", "average", "intercept_scaling", "eta0",
    "learning_rate", "learning_rate_init", "power_t", "momentum", "nesterovs_momentum", "beta_1",
    "beta_2",
)  # fmt: skip
#: Each setting, and the trainer's parameter that takes its place.
_INSTEAD = {
    **{name: name for name in _SAME_NAME},
    **dict.fromkeys(_OF_THE_UPDATES, "learning_rate"),
    "max_fun": "max_iter",
}


def note_on_ignored(predictor: Any, owner: str, ours: Mapping[str, Any]) -> str | None:
    """Word a warning of the settings that were changed in vain. `ours` are the trainer's.

    Those of a fitted model have served its own fit, and those of a search will serve the search.
    """
    if predictor is None or is_fitted(predictor) or isinstance(predictor, SEARCHES):
        return None
    instead = _INSTEAD | ({"epsilon": "learning_rate"} if isinstance(predictor, MLPS) else {})
    ignored = {
        name: value
        for name, parameter in inspect.signature(type(predictor)).parameters.items()
        if name in instead
        and (value := getattr(predictor, name, parameter.default)) != parameter.default
        and not (name in _SAME_NAME and value == ours[name])
    }
    if not ignored:
        return None
    settings = shortened(", ".join(f"{name}={value!r}" for name, value in ignored.items()))
    return (
        f"{type(predictor).__name__}'s solver does not run, so training ignores its {settings}. "
        f"Set {', '.join(dict.fromkeys(instead[name] for name in ignored))} on {owner} instead."
    )
