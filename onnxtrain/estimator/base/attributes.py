"""An estimator's stored fit, and the attributes that show it."""

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from onnxtrain.data.inputs import InputSchema
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.sources import vocabularies_of
from onnxtrain.graph import Array
from onnxtrain.learning import ElasticLearningPenalty
from onnxtrain.training.evaluation import Predictor
from onnxtrain.training.trainer import LocalTrainer

_SCHEMA_ATTRIBUTES = ("n_features_in_", "feature_names_in_")


class FittedAttributes:
    """Each attribute is read from the one `FittedModel`, and so is never out of date."""

    _predictors: dict[str | None, Predictor]

    def _keep(self, model: FittedModel, trainer: LocalTrainer | None = None) -> None:
        """Store a fit. Nothing else writes to the estimator."""
        for name in _SCHEMA_ATTRIBUTES:
            vars(self).pop(name, None)
        predictors = {output.name: model.predictor(output.name) for output in model.outputs}
        compiled: dict[str, Any] = {"_trainer": trainer, "_predictors": predictors}
        compiled["_vocabularies"] = vocabularies_of(model.source)
        vars(self).update(model.schema.attributes, _fitted=model, **compiled)

    def _input_schema(self) -> InputSchema:
        """Take the columns from the attributes, which users edit to accept renamed ones."""
        columns = {name: vars(self)[name] for name in _SCHEMA_ATTRIBUTES if name in vars(self)}
        return InputSchema(type(self).__name__, columns, vars(self).get("_vocabularies", {}))

    @property
    def _fitted_model(self) -> FittedModel:
        if (model := vars(self).get("_fitted")) is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return model  # type: ignore[no-any-return]

    @property
    def trained_coef_(self) -> dict[str, Array]:
        fitted = self._fitted_model
        views = {name: fitted.state.params[name].view() for name in fitted.network.params}
        for view in views.values():
            view.flags.writeable = False
        return fitted.source.present(views)

    @property
    def coef_(self) -> Array:
        return self._linear_weights()[0]

    @property
    def intercept_(self) -> Any:
        return self._linear_weights()[1]

    def _linear_weights(self) -> tuple[Array, Any]:
        fitted = self._fitted_model
        params, coding = fitted.state.params, fitted.outputs[0].coding
        if (found := fitted.source.linear_weights(params, coding)) is None:
            raise AttributeError(
                "Only a model that is linear in the columns of X has coef_ and intercept_, which "
                "rules out hidden layers and transformers. trained_coef_ has the weights."
            )
        return found

    @property
    def penalty(self) -> str:
        """SelectFromModel reads this, and for "l1" keeps each feature whose weight is not 0."""
        penalty = self._fitted_model.penalty
        if not isinstance(penalty, ElasticLearningPenalty) or not penalty.l1 or penalty.l2:
            raise AttributeError("Only a fit with a pure L1 penalty has this attribute.")
        return "l1"

    @property
    def loss_curve_(self) -> list[float]:
        return list(self._fitted_model.state.train_losses)

    @property
    def train_losses_(self) -> Array:
        return np.array(self._fitted_model.state.train_losses)

    @property
    def validation_losses_(self) -> Array:
        return np.array(self._fitted_model.state.validation_losses)

    @property
    def validation_scores_(self) -> Array:
        return np.array(self._fitted_model.state.validation_scores)

    @property
    def n_iter_(self) -> int:
        return self._fitted_model.state.epoch

    @property
    def classes_(self) -> Any:
        labels = {output.name: output.coding.labels for output in self._fitted_model.outputs}
        if not (found := {name: np.sort(x) for name, x in labels.items() if x is not None}):
            raise AttributeError("A regressor has no classes_.")
        return found.get(None, found)
