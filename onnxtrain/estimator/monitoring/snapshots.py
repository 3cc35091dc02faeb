"""Make fitted estimators from the states of a fit that is still running."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.predictor import FedPredictor, FrozenResults
from onnxtrain.model.network import FrozenPart
from onnxtrain.model.sklearn.objectives import working_steps
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer

#: Gives the model that a fit would return if it ended in a state.
Ending: TypeAlias = Callable[[TrainState], FittedModel]

# What scikit-learn keeps on an estimator for its callbacks. A snapshot is no part of their fit.
_OF_CALLBACKS = (
    "_skl_callbacks", "_skl_callbacks_to_teardown", "_callback_fit_ctx", "_parent_callback_ctx",
)  # fmt: skip


class Snapshots:
    """Copies of an estimator, which stay valid when training goes on."""

    def __init__(
        self, estimator: Any, model: FittedModel, trainer: Trainer[Any], ending: Ending
    ) -> None:
        self._estimator, self._ending, frozen = estimator, ending, None
        if isinstance(trainer, LocalTrainer) and isinstance(trainer.frozen, FrozenPart):
            frozen = FrozenResults(trainer.frozen, trainer)
        self._predictors = {}
        for output in model.outputs:
            typical, name = model.predictor(output.name).typical, output.term.output
            self._predictors[output.name] = FedPredictor(
                output.source, output.coding, {}, typical, output=name, frozen=frozen
            )

    def __call__(self, state: TrainState) -> Any:
        params = {name: array.copy() for name, array in state.params.items()}
        memory = {name: array.copy() for name, array in state.memory.items()}
        model = self._ending(replace(state, params=params, memory=memory, best_params=None))
        _refuse_steps_in_place(model)
        snapshot = detached(self._estimator)
        snapshot._keep(model)
        snapshot._predictors = {
            name: replace(each, params=model.state.params)
            for name, each in self._predictors.items()
        }
        return snapshot


def detached(estimator: Any) -> Any:
    """Copy an estimator without its callbacks."""
    twin = copy.copy(estimator)
    for name in _OF_CALLBACKS:
        vars(twin).pop(name, None)
    return twin


def _refuse_steps_in_place(model: FittedModel) -> None:
    for name, step in working_steps(model.source.steps):
        for key, value in step.get_params().items() if hasattr(step, "get_params") else ():
            if key.rpartition("__")[2] == "copy" and value is False:
                raise ValueError(
                    f"Scoring a running fit would let the pipeline's step {name!r} overwrite the "
                    f"same rows again in each epoch. Set {name}__{key}=True."
                )
