"""onnxcustom's estimator for a model that only predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from onnxtrain.compat.base import BaseOptimizer, as_vector, fitting
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.split import Split
from onnxtrain.errors import listed
from onnxtrain.estimator import estimators
from onnxtrain.estimator.fit import trainer_for
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.graph import Array
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate
from onnxtrain.learning.base import check_choice
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.weights import roles_of
from onnxtrain.model.selection import Selection, select_weights
from onnxtrain.runtime import DeviceValue
from onnxtrain.training.step import memory_key
from onnxtrain.utils import numpy_to_ort_value, ort_device_to_string

_LOSS_NAMES: dict[Any, str] = {
    **{name: f"{name}_error" for name in ("square", "absolute", "elastic")},
    **dict.fromkeys(["neglog", "logloss"], "log"),
}


class OrtGradientForwardBackwardOptimizer(BaseOptimizer):
    """Train an ONNX model on a loss, with the parameters and defaults of onnxcustom's class.

    It minimizes ``mean(sample_weight·loss) + penalty``, and runs every epoch. NumPy's global
    generator seeds it. The class of this name in `onnxtrain` has better defaults, and predicts.

    Parameters
    ----------
    model_onnx : ModelProto or path
        It is never modified.
    weights_to_train : list of str, optional
        None trains every weight, but no constant of a formula.
    loss_output_name : "loss"
        Any other is refused. A graph that holds its loss needs `OrtGradientOptimizer`.
    max_iter : int, default=100
        The number of epochs.
    training_optimizer_name : "SGDOptimizer"
        Any other is refused. `learning_rate` chooses the update rule.
    batch_size : int, default=10
    learning_rate : str, float or BaseLearningRate, default="SGD"
        A number means ``LearningRateSGD(eta0=number)``.
    device : str or OrtDevice, default="cpu"
    warm_start : bool, default=False
        False draws the weights at random in each `fit`. True starts from the last `fit` or
        `set_state`, or else from the model. Either way, the schedule and the momentum start anew.
    verbose : int, default=0
        If set, a progress bar shows the loss.
    validation_every : float or int, default=0.1
        The epochs between two validations: their number, or below 1 their share of `max_iter`.
    learning_loss : str or BaseLearningLoss, default="square_error"
        The default is ``d²/2``.
    enable_logging : bool, default=False
        Whether each epoch's loss goes to the logger ``"onnxtrain"``, at level INFO.
    weight_name : str, optional
        Announces sample weights, which `fit` also takes unannounced.
    learning_penalty : str, BaseLearningPenalty or None, default=None
    exc : bool, default=True
        If False, a fit that diverges warns instead of raising. Its weights are then NaN, and so
        are its remaining losses and its score.

    Attributes
    ----------
    train_losses_ : list of float
        Each epoch's mean objective, taken before each batch's update.
    validation_losses_ : list of float or None
        The mean loss at each validation, without the penalty. None without validation data.
    """

    _short_name = "GradFBOptimizer"

    def __init__(
        self,
        model_onnx: ModelLike,
        weights_to_train: Selection = None,
        loss_output_name: str = "loss",
        max_iter: int = 100,
        training_optimizer_name: str = "SGDOptimizer",
        batch_size: int = 10,
        learning_rate: str | float | BaseLearningRate = "SGD",
        device: Any = "cpu",
        warm_start: bool = False,
        verbose: int = 0,
        validation_every: float = 0.1,
        learning_loss: str | BaseLearningLoss = "square_error",
        enable_logging: bool = False,
        weight_name: str | None = None,
        learning_penalty: str | BaseLearningPenalty | None = None,
        exc: bool = True,
    ) -> None:
        super().__init__(
            model_onnx, weights_to_train, loss_output_name, max_iter, training_optimizer_name,
            batch_size, learning_rate, device, warm_start, verbose, validation_every,
        )  # fmt: skip
        self.learning_loss = learning_loss
        self.enable_logging = enable_logging
        self.weight_name = weight_name
        self.learning_penalty = learning_penalty
        self.exc = exc

    def _settings(self, model: ModelLike) -> Settings:
        check_choice(self, "loss_output_name", ["loss"])
        loss = self.learning_loss
        estimator = estimators.OrtGradientForwardBackwardOptimizer(
            model,
            self.weights_to_train,
            learning_loss=BaseLearningLoss.select(_LOSS_NAMES.get(loss, loss)),
            learning_rate=self._checked_rule(),
            learning_penalty=BaseLearningPenalty.select(self.learning_penalty or None),
            batch_size=self.batch_size,
            device=ort_device_to_string(self.device),
        )
        return Settings.of(estimator)

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Train for `max_iter` epochs. Sample weights count as they are, without scaling."""
        settings = self._settings(self._starting_model())
        classes = vars(self).get("_classes") if self.warm_start else None
        y, sample_weight, y_val = map(as_vector, (y, sample_weight, y_val))
        model, data = prepare(settings, FitData(X, y, sample_weight, X_val, y_val, classes))
        unscaled = data.train.dataset.scaled(1 / model.scale.mean_weight)
        data = Split(replace(data.train, dataset=unscaled), data.validation)
        trainer = trainer_for(model, settings, data.train)
        self._train(trainer, trainer.load(data), raises=self.exc, logs=self.enable_logging)
        self._classes = model.coding.labels
        return self

    def losses(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        """Compute each row's loss times its weight, without the penalty, in shape ``(n_rows,)``."""
        y = as_vector(y)
        if any(np.isnan(weight).any() for weight in self.trained_coef_.values()):
            return np.full(np.shape(y)[0], np.nan)
        settings = self._settings(self.get_trained_onnx())
        model, _ = prepare(settings, FitData(X, y, classes=vars(self).get("_classes")), seed=0)
        losses = model.losses(model.predictor()(model.read(X), settings.backend), y)
        factors = read_sample_weight(as_vector(sample_weight), len(losses))
        return losses if factors is None else losses * factors

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute minus the mean of `losses`, so that higher is better."""
        return -float(self.losses(X, y, sample_weight).mean())

    def get_state(self, kind: str = "weight") -> list[DeviceValue]:
        """Copy the weights to OrtValues, in the order of `weights_to_train` and `trained_coef_`.

        Parameters
        ----------
        kind : {"weight", "grad"}, default="weight"
            ``"grad"`` gives each weight's velocity, after a fit with momentum.
        """
        arrays = self.trained_coef_
        if kind == "grad":
            keys, memory = (
                [memory_key("velocity", n) for n in arrays],
                vars(self).get("_memory", {}),
            )
            if keys[0] not in memory:
                raise AttributeError("kind='grad' needs a fit with LearningRateSGDNesterov.")
            arrays = {key: memory[key] for key in keys}
        elif kind != "weight":
            raise ValueError(f"kind must be 'weight' or 'grad', not {kind!r}.")
        return [numpy_to_ort_value(array, self.device) for array in arrays.values()]

    def set_state(
        self,
        state: Sequence[Any] | Mapping[str, Any],
        check_trained: bool = True,
        kind: str = "weight",
        zero: bool = False,
    ) -> None:
        """Replace the weights, for `losses`, `get_trained_onnx` and a fit with `warm_start`.

        Parameters
        ----------
        state : list of arrays or OrtValues, or dict
            In the order of `get_state`. A None, which stands for an input in onnxcustom's lists,
            is skipped. A dict may hold only some of the weights.
        check_trained : bool, default=True
            Whether to refuse this before `fit`.
        kind : "weight"
            Any other is refused, since each fit starts with no momentum.
        zero : bool, default=False
            Whether to store zeros of the same shapes instead.
        """
        if kind != "weight":
            raise ValueError(
                f"kind must be 'weight', not {kind!r}: each fit starts with no momentum."
            )
        known = check_trained or "_weights" in vars(self)
        current = self.trained_coef_ if known else self._stored_weights()
        if not isinstance(state, Mapping):
            values = [value for value in state if value is not None]
            if len(values) != len(current):
                raise ValueError(
                    f"state must have a value for each of {listed(current)}, but has {len(values)}."
                )
            state = dict(zip(current, values, strict=True))
        new = {n: np.zeros_like(w) if zero else w for n, w in fitting(state, current).items()}
        self._keep(current | new, continues=True)

    def _stored_weights(self) -> dict[str, Array]:
        """Read the model's own values of the weights that a fit would train."""
        model, loss = PreparedModel.open(self.model_onnx), self._settings(self.model_onnx).loss
        ending = model.ending(None, classifies=getattr(loss, "task", None) == "classification")
        roles = roles_of(model, model.name_of(ending.scores, last=True))
        names = self._in_order(select_weights(roles, self.weights_to_train))
        return {name: model.arrays[name].astype(model.dtype) for name in names}
