"""Compute the user's scorer on the validation rows."""

import copy
import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.data.loaders import Batch
from onnxtrain.data.sample_weights import joined_weights
from onnxtrain.errors import shortened, warn
from onnxtrain.estimator.monitoring.rows import Ragged, as_one_batch, joined
from onnxtrain.estimator.monitoring.snapshots import Snapshots
from onnxtrain.estimator.outputs.output import Output, is_paired
from onnxtrain.training.state import TrainState

Scorer: TypeAlias = Callable[..., float]


@dataclass(frozen=True)
class Scoring:
    """Scores a state on all the validation rows at once, in however many batches they come."""

    scorer: Scorer
    outputs: Sequence[Output]
    snapshots: Snapshots
    #: Reads those rows as the user gave them.
    read: Callable[[], Iterable[Batch]]

    def __call__(self, state: TrainState) -> float:
        estimator = self.snapshots(replace(state, memory={}, steps=0))
        try:
            if _is_metric(self.scorer):
                methods = _response_methods(self.scorer)
                estimator, rows = _replayed(estimator, methods, self.outputs[0], self.read())
            else:
                rows = as_one_batch(list(self.read()), self.outputs)
            score = self._call(estimator, rows)
        except Exception as error:
            losses = state.validation_losses if state.epochs_in_fit else ()
            if isinstance(error, ValueError) and losses and not math.isfinite(losses[-1]):
                return math.nan  # The loop can say more about a fit that diverges.
            error.add_note("This came from scoring, on the validation rows.")
            raise
        return _checked(score)

    def _call(self, estimator: Any, rows: Batch) -> Any:
        if rows.sample_weight is None:
            return self.scorer(estimator, rows.X, rows.y)
        if _takes_weights(self.scorer):
            return self.scorer(estimator, rows.X, rows.y, sample_weight=rows.sample_weight)
        warn("scoring takes no sample_weight, so its validation rows all count the same.")
        return self.scorer(estimator, rows.X, rows.y)


def check_scorer(scorer: Scorer, outputs: Sequence[Output]) -> None:
    """Refuse one of scikit-learn's metrics for a fit whose y it would not understand."""
    if not _is_metric(scorer):
        return
    example = "estimator.score(X, y)"
    if (output := outputs[0]).name is not None:
        cause, example = "y is a dict", "f1_score(y['a'], estimator.predict(X)['a'])"
    elif output.target_shape is None:
        cause = "y holds pairs" if is_paired(output.loss) else "the model has no y"
    elif output.coding.scheme:
        cause = f"the labels of {output.coding.scheme} are not aligned to the predictions"
    else:
        return
    raise ValueError(
        f"scikit-learn's metrics need one target for each prediction, but {cause}. As scoring, "
        f"pass a function such as lambda estimator, X, y: {example}."
    )


def _is_metric(scorer: Scorer) -> bool:
    """Tell whether a scorer computes one of scikit-learn's own metrics, and not a user's."""
    return bool(_response_methods(scorer)) and _is_from_sklearn(
        getattr(scorer, "_score_func", None)
    )


def _is_from_sklearn(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "sklearn"


def _response_methods(scorer: Scorer) -> Sequence[str]:
    """List the methods of which a scorer from `make_scorer` calls the first that exists."""
    methods: str | Sequence[str] = getattr(scorer, "_response_method", ())
    return [methods] if isinstance(methods, str) else methods


def _takes_weights(scorer: Scorer) -> bool:
    return "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters


def _replayed(
    estimator: Any, methods: Sequence[str], output: Output, batches: Iterable[Batch]
) -> tuple[Any, Batch]:
    """Predict batch by batch, so that X is never all in memory.

    Returns an estimator that repeats those predictions, and their targets. As in `score`, a soft
    label counts as its most likely class, and each labelled position as a row.
    """
    if (name := next((each for each in methods if hasattr(estimator, each)), None)) is None:
        raise ValueError(f"scoring needs {' or '.join(methods)}, which this model does not have.")
    method, coding, found = getattr(estimator, name), output.coding, []
    for X, given, weight in batches:
        response, y = method(X), coding.hardened(given := coding.read(given))
        if coding.by_index and y.ndim > 1:
            kept = np.nonzero(coding.labelled(given))
            weight = None if weight is None else np.full(len(y), weight, float)[kept[0]]
            response, y = response[kept], y[kept]
        found.append((response, y, weight))
    responses, ys, weights = zip(*found, strict=True)
    if isinstance(targets := joined(ys), Ragged):
        raise ValueError(
            "scikit-learn's metrics need targets of one shape, but those of the validation batches "
            "differ. As scoring, pass a function (estimator, X, y)."
        )
    twin = copy.copy(estimator)
    vars(twin)[name] = functools.wraps(method)(lambda _: joined(responses))
    return twin, Batch(None, targets, joined_weights(weights, [*map(len, ys)]))


def _checked(score: Any) -> float:
    score = score.item() if getattr(score, "shape", None) == () else score
    if not isinstance(score, numbers.Real):
        raise TypeError(f"scoring must return one number, not {shortened(repr(score), 100)}.")
    if math.isnan(score):
        warn("scoring gave NaN on the validation rows, which never counts as an improvement.")
    return float(score)


def describe(item: Any, depth: int = 6) -> Any:
    """Describe a scorer in plain data that is the same in every process, for a fingerprint.

    A function counts by its code and the plain values that it holds, but not by its globals.
    """
    if isinstance(item, str | bytes | int | float | np.generic | np.ndarray | None):
        return item
    if isinstance(item, set | frozenset):
        item = sorted(item, key=repr)
    name = getattr(item, "__qualname__", type(item).__qualname__)
    return [name, *(describe(part, depth - 1) for part in (_parts(item) if depth else ()))]


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, *item.co_consts
    if isinstance(item, types.MethodType):
        return item.__func__, _public(item.__self__)
    if _response_methods(item):
        return item._score_func, item._sign, item._kwargs, item._response_method
    if isinstance(item, types.FunctionType):
        if _is_from_sklearn(item):
            return ()
        # A variable that is assigned only after the fit has an empty cell.
        held = (cell.cell_contents for cell in item.__closure__ or () if _is_filled(cell))
        return item.__code__, item.__defaults__, item.__kwdefaults__, *held
    is_instance = callable(item) and not isinstance(item, type)
    return (type(item).__call__, _public(item)) if is_instance else ()


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _public(owner: Any) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {})
    return {name: value for name, value in attributes.items() if not name.startswith("_")}
