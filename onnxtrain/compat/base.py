"""What onnxcustom's two estimators share: the course of a fit, and the weights that it leaves."""

import logging
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import check_random_state

from onnxtrain import errors
from onnxtrain.data.batches import Batches
from onnxtrain.data.inputs import check_values
from onnxtrain.data.split import Split
from onnxtrain.data.tables import BatchShape
from onnxtrain.graph import Array, Arrays, ops_behind, to_model
from onnxtrain.graph.io.load import ModelLike, load_model
from onnxtrain.graph.io.save import save_model
from onnxtrain.learning import BaseLearningRate
from onnxtrain.learning.base import check_choice, check_number
from onnxtrain.model.metadata import revise_entry
from onnxtrain.model.network import Network
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import leave_training_mode
from onnxtrain.model.selection import draw_weights
from onnxtrain.runtime.memory import as_feed, is_device_value
from onnxtrain.runtime.state import next_name
from onnxtrain.training.callbacks import Callback, ProgressBar
from onnxtrain.training.loop import check_result, train
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe, build_step
from onnxtrain.training.trainer import LocalTrainer
from onnxtrain.utils import ort_device_to_string


class ConvergenceError(errors.ConvergenceError, RuntimeError, ValueError):
    """Training diverged. Programs for onnxcustom catch this as a RuntimeError or a ValueError."""


@dataclass
class _Curves(Callback):
    """Keeps the losses, which outlive a fit that diverges, and validates every few epochs."""

    trainer: LocalTrainer
    held_out: Batches | None
    every: int
    logs: bool
    train: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)

    def on_epoch_end(self, state: TrainState) -> TrainState:
        self.train.append(state.train_losses[-1])
        if self.held_out is not None and not state.epoch % self.every:
            self.validation.append(self.trainer.evaluate(state.params, self.held_out)[0])
        if self.logs:
            logging.getLogger("onnxtrain").info("epoch %d: loss %g", state.epoch, self.train[-1])
        return state


class BaseOptimizer(BaseEstimator):
    """The parameters and methods that both estimators have."""

    #: The class's name in the files of `save_onnx_graph`.
    _short_name: str

    def __init__(
        self,
        model_onnx: ModelLike,
        weights_to_train: Any,
        loss_output_name: str,
        max_iter: int,
        training_optimizer_name: str,
        batch_size: int,
        learning_rate: str | float | BaseLearningRate,
        device: Any,
        warm_start: bool,
        verbose: int,
        validation_every: float,
    ) -> None:
        self.model_onnx = model_onnx
        self.weights_to_train = weights_to_train
        self.loss_output_name = loss_output_name
        self.max_iter = max_iter
        self.training_optimizer_name = training_optimizer_name
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        # An OrtDevice can be neither cloned nor pickled.
        self.device = device if isinstance(device, str) else ort_device_to_string(device)
        self.warm_start = warm_start
        self.verbose = verbose
        self.validation_every = validation_every

    def _checked_rule(self) -> BaseLearningRate:
        """Check the shared parameters, and give the update rule."""
        check_number(self, "max_iter", 1, integer=True)
        check_number(self, "batch_size", 1, integer=True)
        check_number(self, "validation_every", above=True)
        if self.validation_every > 1 and self.validation_every % 1:
            raise ValueError(
                "validation_every must be a share of max_iter or a whole number of epochs, not "
                f"{self.validation_every}."
            )
        check_choice(self, "training_optimizer_name", ["SGDOptimizer"])
        given = "SGD" if self.learning_rate == "auto" else self.learning_rate
        rule = BaseLearningRate.select("Nesterov" if given == "SGDNesterov" else given)
        if self.learning_rate == "auto" or rule.learning_rate == "adaptive":
            raise ValueError(
                "learning_rate cannot be 'auto' or 'adaptive' in onnxtrain.compat. Use "
                "onnxtrain.OrtGradientForwardBackwardOptimizer for those."
            )
        rule.check()
        return rule

    def _starting_model(self) -> ModelLike:
        continues = self.warm_start and "_weights" in vars(self)
        return self.get_trained_onnx() if continues else load_model(self.model_onnx)

    def _train(
        self,
        trainer: LocalTrainer,
        data: Split[Batches],
        *,
        raises: bool = True,
        logs: bool = False,
    ) -> None:
        """Run every epoch, and store the result. If this raises, any earlier fit stays whole."""
        network, n_epochs = trainer.recipe.network, int(self.max_iter)
        seed = int(check_random_state(None).randint(2**31))
        params = network.initial if self.warm_start else _drawn(network, seed)
        start = TrainState(params, seed, n_epochs)
        schedule = Schedule(trainer.recipe.optimizer.rule, n_epochs)
        every = self.validation_every * (n_epochs if self.validation_every < 1 else 1)
        curves = _Curves(trainer, data.validation, max(int(every), 1), logs)
        callbacks = [curves, ProgressBar(n_epochs)] if self.verbose else [curves]
        try:
            end, interrupted = train(trainer, start, Split(data.train), schedule, callbacks)
            check_result(trainer, start, end, data.train, schedule.step_size(end))
        except errors.ConvergenceError as error:
            if raises:
                raise ConvergenceError(str(error)) from None
            errors.warn(str(error), ConvergenceWarning)
            lost = {name: np.full_like(weight, np.nan) for name, weight in params.items()}
            end, interrupted = replace(start, params=lost), None
            curves.train += [math.nan] * (n_epochs - len(curves.train))
            curves.validation += [math.nan] * (n_epochs // curves.every - len(curves.validation))
        self._keep(end.params, continues=self.warm_start)
        self._memory = end.memory
        self._step = (trainer.recipe, data.train.shape)
        self.train_losses_ = curves.train
        self.validation_losses_: list[float] | None = curves.validation if data.validation else None
        if interrupted:
            raise KeyboardInterrupt

    def _in_order(self, names: Collection[str]) -> list[str]:
        """Sort weights as `weights_to_train` does, if that lists them."""
        chosen = self.weights_to_train
        given = () if isinstance(chosen, str | Integral | None) else chosen
        return [name for name in dict.fromkeys([*given, *names]) if name in names]

    def _keep(self, weights: Arrays, continues: bool) -> None:
        self._names = self._in_order(weights)
        # A weight that only an earlier fit trained stays part of the trained model.
        earlier = vars(self).get("_weights", {}) if continues else {}
        self._weights: dict[str, Array] = {**earlier, **weights}

    def _require_weights(self) -> None:
        if "_weights" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @property
    def trained_coef_(self) -> dict[str, Array]:
        """A copy of the trained weights, by name."""
        self._require_weights()
        return {name: self._weights[name].copy() for name in self._names}

    def get_trained_onnx(self, model: ModelLike | None = None) -> onnx.ModelProto:
        """Make a copy of a model that holds the trained weights.

        Parameters
        ----------
        model : ModelProto or path, optional
            By default `model_onnx`. Any other must have weights of the same names and shapes, as
            the model does from which `add_loss_output` made the one that was trained.
        """
        self._require_weights()
        target = PreparedModel.open(self.model_onnx if model is None else model)
        result = target.with_tensors(fitting(self._weights, target.arrays)).whole()
        leave_training_mode(result, {})
        revise_entry(result, learning_loss=None, own_loss=None)  # They were of an earlier fit.
        return result

    def save_onnx_graph(
        self,
        folder: str | os.PathLike[str] | type[bytes],
        prefix: str | None = None,
        suffix: str | None = None,
    ) -> dict[str, str | bytes]:
        """Save the graphs behind the estimator, to look at them.

        They are ``"model_onnx"``, as it was given, and after `fit` also ``"step"``: the loss, the
        gradient and the update of one batch. A pickle does not keep the step.

        Parameters
        ----------
        folder : path, or the type ``bytes``
            A folder that exists. With ``bytes``, nothing is written.
        prefix, suffix : str, optional
            They go before and after the class's name in each file's name.

        Returns
        -------
        dict
            The path of each graph's file, or its bytes.
        """
        graphs = {"model_onnx": load_model(self.model_onnx)}
        if "_step" in vars(self):
            graphs["step"] = step_graph(*self._step)
        if isinstance(folder, type):
            return {key: graph.SerializeToString() for key, graph in graphs.items()}
        saved: dict[str, str | bytes] = {}
        for key, graph in graphs.items():
            path = Path(folder, f"{prefix or ''}{self._short_name}{suffix or ''}.{key}.onnx")
            if path.exists():
                errors.warn(f"{str(path)!r} is being replaced.")
            save_model(graph, path)
            saved[key] = str(path)
        return saved

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_step"}


def _drawn(network: Network, seed: int) -> Arrays:
    """Draw fresh weights. One of unclear role, as a penalized one is, must not be all alike."""
    roles = {name: parameter.role for name, parameter in network.params.items()}
    roles |= {name: replace(role, kind="kernel") for name, role in roles.items() if role.reason}
    return draw_weights(network.initial, roles, np.random.default_rng(seed))


def fitting(values: Mapping[str, Any], stored: Arrays) -> dict[str, Array]:
    """Copy arrays or OrtValues, checked against the `stored` weights and in their dtypes."""
    if unknown := [name for name in values if name not in stored]:
        raise ValueError(
            f"There are no weights {errors.listed(unknown)} among {errors.listed(stored)}."
        )
    arrays = {}
    for name, value in values.items():
        label, like = f"weight {name!r}", stored[name]
        array = as_feed(value.numpy() if is_device_value(value) else value, label, np.dtype(float))
        if array.shape != like.shape:
            raise ValueError(f"Weight {name!r} has shape {like.shape}, not {array.shape}.")
        check_values(label, array.ravel(), like.dtype)
        arrays[name] = array.astype(like.dtype)
    return arrays


def step_graph(recipe: Recipe, shape: BatchShape) -> onnx.ModelProto:
    """Write a step as the back end gets it, with ``loss`` and the next state as its outputs."""
    step = build_step(recipe, shape, any_rate=True)
    outputs = {"loss": step.loss} | {next_name(key): x for key, x in step.updated.items()}
    read = {x for op in ops_behind(outputs.values()) for x in op.operands}
    batch = {name: x for name, x in step.batch.items() if x in read}
    return to_model(step.g, {**batch, **step.state}, outputs, name="step")


def as_vector(column: Any) -> Any:
    """onnxcustom takes labels and sample weights as a column too."""
    return np.ravel(column) if np.shape(column)[1:] == (1,) else column
