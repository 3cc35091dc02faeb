"""The formulas of scikit-learn's meta-estimators, on the responses of their members.

skl2onnx has converters for most, but they take the nearest point of an isotonic curve, give
one-vs-one labels as indices, ignore a tuned threshold, and calibrate other values than
scikit-learn does.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import sklearn
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.export.responses import (
    Responses,
    best,
    column,
    is_above,
    joined,
    labelled,
    logistic,
    normalized,
    with_complement,
)
from onnxtrain.estimator.export.targets import interpolated, inverse
from onnxtrain.graph import Builder, DType, Tensors, Value

# From 1.10, scikit-learn prefers probabilities to scores, and takes their logits.
_CALIBRATES_PROBABILITIES = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10)


@dataclass(frozen=True)
class Context:
    """What a formula works with."""

    g: Builder
    x: Tensors
    dtype: DType
    respond: Callable[[Any, Tensors], Responses]

    def each(self, models: Any) -> list[Responses]:
        return [self.respond(model, self.x) for model in models]

    def joined(self, parts: list[Value]) -> Value:
        """Put results side by side, as floats. Labels make one column."""
        columns = [self.g.Unsqueeze(part, [1]) if part.rank == 1 else part for part in parts]
        return joined(self.g, columns, self.dtype)

    def average(self, parts: list[Value], weights: Any = None) -> Value:
        shares = np.ones(len(parts)) if weights is None else np.asarray(weights, float)
        first, *rest = (
            part * share for part, share in zip(parts, shares / shares.sum(), strict=True)
        )
        total: Value = sum(rest, first)
        return total

    def confidence(self, member: Responses) -> Value:
        """A binary member's score, else its probability of the second class, else its value."""
        if member.decision_function is None and member.predict_proba is not None:
            return column(self.g, member.predict_proba(), 1)
        return (member.decision_function or member.predict)()


def members(model: Any) -> list[Any]:
    """List the fitted models within a meta-estimator that are given its X."""
    if hasattr(model, "calibrated_classifiers_"):
        return [pair.estimator for pair in model.calibrated_classifiers_]
    singles = [
        getattr(model, name) for name in ("regressor_", "estimator_") if hasattr(model, name)
    ]
    return list(getattr(model, "estimators_", singles))


def _calibrated(c: Context, model: Any) -> Responses:
    @cache
    def probabilities() -> Value:
        return c.average([_calibrate(c, pair) for pair in model.calibrated_classifiers_])

    return Responses(
        lambda: labelled(c.g, model.classes_, best(c.g, probabilities())), probabilities
    )


def _calibrate(c: Context, pair: Any) -> Value:
    g, binary = c.g, len(pair.classes) == 2
    scores = _calibrator_input(c, pair)
    if pair.method == "temperature":
        return g.cast(g.Softmax(scores * float(pair.calibrators[0].beta_), axis=1), c.dtype)
    if len(pair.estimator.classes_) != len(pair.classes):
        raise UnsupportedModelError(
            "A fold of the CalibratedClassifierCV lacked a class. Fit it on stratified folds."
        )
    scores = column(g, scores, 1) if binary else scores
    if pair.method == "sigmoid":
        a, b = np.array([(each.a_, each.b_) for each in pair.calibrators], float).T
        p = logistic(g, g.cast(scores, c.dtype) * -a - b)
    else:
        curves = ((each.X_thresholds_, each.y_thresholds_) for each in pair.calibrators)
        p = c.joined([interpolated(g, column(g, scores, n), *xy) for n, xy in enumerate(curves)])
    return with_complement(g, p) if binary else normalized(g, p)


def _calibrator_input(c: Context, pair: Any) -> Value:
    """Write what the calibrators were fitted on, with a column for each class."""
    g, member = c.g, c.respond(pair.estimator, c.x)
    if member.decision_function and not (_CALIBRATES_PROBABILITIES and member.predict_proba):
        scores = member.decision_function()
        return g.Concat(-scores, scores, axis=1) if len(pair.classes) == 2 else scores
    p = member.precise_proba() if member.precise_proba else member.of("predict_proba")
    p = g.cast(p, np.float64)
    if not _CALIBRATES_PROBABILITIES or pair.method == "isotonic":
        return g.Log(p + 1e-12) if pair.method == "temperature" else p
    least = float(np.finfo(np.float64).eps)
    p = g.Clip(p, least, 1 - least)
    return g.Log(p) if pair.method == "temperature" else g.Log(p) - g.Log(1 - p)


def _voting(c: Context, model: Any) -> Responses:
    g, voters, weights = c.g, c.each(model.estimators_), model._weights_not_none
    if not is_classifier(model):
        return Responses(lambda: c.average([each.predict() for each in voters], weights))

    @cache
    def shares() -> Value:
        if model.voting == "soft":
            return c.average([each.of("predict_proba") for each in voters], weights)
        # Weights are summed before they are scaled, in float64, so that ties fall as in NumPy.
        codes = np.arange(len(model.classes_))
        votes = (g.Equal(g.Unsqueeze(each.predict(), [1]), codes) for each in voters)
        given = np.ones(len(voters)) if weights is None else np.asarray(weights, float)
        first, *rest = (g.cast(v, np.float64) * w for v, w in zip(votes, given, strict=True))
        return g.Div(sum(rest, first), given.sum())

    def predict() -> Value:
        return labelled(g, model.classes_, best(g, shares()))

    # Hard voting has no probabilities. Like skl2onnx, the file gives the shares of the votes.
    return Responses(predict, lambda: g.cast(shares(), c.dtype))


def _stacking(c: Context, model: Any) -> Responses:
    classifies = is_classifier(model)
    if classifies and isinstance(model._label_encoder, list):
        raise UnsupportedModelError("A multilabel StackingClassifier cannot be exported.")
    features = []
    for member, method in zip(c.each(model.estimators_), model.stack_method_, strict=True):
        halved = method == "predict_proba" and len(model.classes_) == 2
        features.append(column(c.g, member.of(method), 1) if halved else member.of(method))
    stacked = c.joined([*features, *(c.x.values() if model.passthrough else ())])
    final = c.respond(model.final_estimator_, {"X": stacked})
    if not classifies:
        return final
    return Responses(
        lambda: labelled(c.g, model.classes_, final.predict()),
        final.predict_proba,
        final.decision_function,
    )


def _threshold(model: Any) -> float:
    first = model.estimators_[0]
    return 0 if hasattr(first, "decision_function") and is_classifier(first) else 0.5


def _one_vs_rest(c: Context, model: Any) -> Responses:
    g, binaries = c.g, c.each(model.estimators_)

    @cache
    def scores() -> Value:
        return c.joined([c.confidence(each) for each in binaries])

    def predict() -> Value:
        if model.multilabel_:
            return is_above(g, scores(), _threshold(model))
        several = len(binaries) > 1
        index = best(g, scores()) if several else is_above(g, scores(), _threshold(model))
        return labelled(g, model.classes_, index)

    def probabilities() -> Value:
        p = c.joined([column(g, each.of("predict_proba"), 1) for each in binaries])
        if len(binaries) == 1:
            return with_complement(g, p)
        return p if model.multilabel_ else normalized(g, p)

    if not hasattr(model, "predict_proba"):
        return Responses(predict, None, scores)
    return Responses(
        predict, probabilities, scores if hasattr(model, "decision_function") else None
    )


def _one_vs_one(c: Context, model: Any) -> Responses:
    """Each class gets its votes, and less than a third more or less for its summed scores."""
    if model.pairwise_indices_ is not None:
        raise UnsupportedModelError("A OneVsOneClassifier on a kernel matrix cannot be exported.")
    g, duels, count = c.g, c.each(model.estimators_), len(model.classes_)
    first, second = np.eye(count)[np.array(list(itertools.combinations(range(count), 2))).T]
    wins = c.joined([each.predict() for each in duels])
    summed = c.joined([c.confidence(each) for each in duels]) @ (second - first)
    scores = wins @ (second - first) + first.sum(0) + summed / (3 * (abs(summed) + 1))
    if count == 2:
        scores = column(g, scores, 1)
    index = is_above(g, scores, _threshold(model)) if count == 2 else best(g, scores)
    return Responses(lambda: labelled(g, model.classes_, index), None, lambda: scores)


def _multi_output(c: Context, model: Any) -> Responses:
    g, singles = c.g, c.each(model.estimators_)
    if not is_classifier(model):
        return Responses(lambda: c.joined([each.predict() for each in singles]))
    method = "predict_proba" if hasattr(model, "predict_proba") else "decision_function"
    return Responses(
        lambda: g.Concat(*(g.Unsqueeze(each.predict(), [1]) for each in singles), axis=1),
        lambda: g.SequenceConstruct(*(each.of(method) for each in singles)),
    )


def _tuned_threshold(c: Context, model: Any) -> Responses:
    g, member = c.g, c.respond(model.estimator_, c.x)
    positive = model._curve_scorer._get_pos_label()
    order = -1 if positive is not None and positive == model.classes_[0] else 1

    def predict() -> Value:
        if member.predict_proba is None or model.response_method == "decision_function":
            score = member.of("decision_function") * order
        else:
            score = column(g, member.predict_proba(), int(order == 1))
        reached = g.cast(score >= float(model.best_threshold_), np.int64)
        return labelled(g, model.classes_[::order], reached)

    return replace(member, predict=predict)


def _transformed_target(c: Context, model: Any) -> Responses:
    predicted = c.g.cast(c.respond(model.regressor_, c.x).predict(), np.float64)
    return Responses(lambda: c.g.cast(inverse(c.g, model.transformer_, predicted), c.dtype))


FORMULAS: dict[type, Callable[[Context, Any], Responses]] = {
    CalibratedClassifierCV: _calibrated,
    MultiOutputClassifier: _multi_output,
    MultiOutputRegressor: _multi_output,
    OneVsOneClassifier: _one_vs_one,
    OneVsRestClassifier: _one_vs_rest,
    StackingClassifier: _stacking,
    StackingRegressor: _stacking,
    TransformedTargetRegressor: _transformed_target,
    TunedThresholdClassifierCV: _tuned_threshold,
    VotingClassifier: _voting,
    VotingRegressor: _voting,
}
