"""scikit-learn's protocols: tags, cloning, callbacks and nested parameters."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags

from onnxtrain.estimator import tasks
from onnxtrain.estimator.base.attributes import FittedAttributes
from onnxtrain.estimator.base.callbacks import CallbackSupportMixin
from onnxtrain.estimator.warm_start import architecture
from onnxtrain.model.sklearn.objectives import split_pipeline
from onnxtrain.model.sklearn.source import is_fitted


class Protocols(FittedAttributes, CallbackSupportMixin, BaseEstimator):
    """An estimator whose task follows from its parameters, and whose `model` may be fitted."""

    #: Fixed by OrtClassifier and OrtRegressor.
    _classifies: ClassVar[bool | None] = None
    model: Any
    learning_loss: Any
    output: str | None

    def _is_classifier(self) -> bool:
        if self._classifies is not None:
            return self._classifies
        if (fitted := vars(self).get("_fitted")) is not None:
            return all(output.coding.labels is not None for output in fitted.outputs)
        return tasks.guess_classifies(self.model, self.learning_loss, self.output)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        if self._is_classifier():
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_label=True)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
            tags.target_tags.multi_output = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Clone as scikit-learn does, but keep a fitted `model` fitted."""
        shell = copy.copy(self)
        shell.model = None
        twin: Self = BaseEstimator.__sklearn_clone__(shell)
        twin.model = copy.deepcopy(self.model)
        return twin

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Nested ones, like ``model__alpha``, are set on a copy of their owner."""
        plain = {key: value for key, value in params.items() if "__" not in key}
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in params.items():
            owner, separator, rest = key.partition("__")
            if separator:
                nested[owner][rest] = value
        for owner, given in nested.items():
            known = owner in self._get_param_names()
            plain[owner] = known and _with_nested(
                owner, plain.get(owner, getattr(self, owner)), given
            )
        super().set_params(**plain)
        return self


def _with_nested(name: str, owner: Any, params: Mapping[str, Any]) -> Any:
    """Set `params` on a copy of `owner`, which is the value of the parameter `name`."""
    if not isinstance(owner, BaseEstimator):
        plain = isinstance(owner, str | float | None)
        shown = repr(owner) if plain else f"a {type(owner).__name__}"
        advice = f" Pass {_EXAMPLES[name]} as {name} first." if name in _EXAMPLES else ""
        raise ValueError(f"Cannot set {name}__{next(iter(params))}: {name} is {shown}.{advice}")
    if any(hasattr(part, "best_estimator_") for part in (owner, *owner.get_params().values())):
        raise ValueError(
            f"Cannot set {name}__{next(iter(params))}: a fitted search has chosen its parameters. "
            f"Pass its best_estimator_ as {name}."
        )
    changed: Any = copy.deepcopy(owner)
    thawed = isinstance(changed, FrozenEstimator) and "estimator" not in params
    (changed.estimator if thawed else changed).set_params(**params)
    if name == "model" and is_fitted(split_pipeline(changed)[2]):
        before, after = architecture(owner), architecture(changed)
        if different := [key for key in after if after[key] != before.get(key)]:
            raise ValueError(
                f"Cannot change {different[0]} of a fitted model: its weights belong to this "
                "architecture. Pass an unfitted model, such as sklearn.clone(model)."
            )
    return changed


_EXAMPLES = {
    "model": "a scikit-learn estimator",
    "adapter": "an instance such as LoRA()",
    "learning_loss": "an instance such as HuberLearningLoss()",
    "learning_penalty": "an instance such as ElasticLearningPenalty()",
    "learning_rate": "an instance such as LearningRateAdam()",
}
