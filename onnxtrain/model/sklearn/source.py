"""A scikit-learn linear model or MLP as a network, and the way back."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import get_tags

from onnxtrain.data.inputs import Columns, Steps
from onnxtrain.data.tables import RowType
from onnxtrain.data.targets import Coding, Outputs
from onnxtrain.graph import Array, Arrays, Builder, DType, Tensors, Value
from onnxtrain.model.extension import Extension
from onnxtrain.model.network import TrainMode
from onnxtrain.model.roles import Role, find_roles
from onnxtrain.model.selection import draw_weights
from onnxtrain.model.sklearn.export import convert
from onnxtrain.model.sklearn.objectives import (
    MLPS,
    check_supported,
    is_multilabel,
    link_of,
    split_pipeline,
    working_steps,
)
from onnxtrain.model.source import Source

_ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "relu": "Relu", "tanh": "Tanh"}
#: The parameters that a fitted model's weights depend on.
ARCHITECTURE = ("hidden_layer_sizes", "activation", "fit_intercept", "power", "link")
_MADE_UP_FEATURES = 1024


def is_fitted(predictor: Any) -> bool:
    return hasattr(predictor, "coefs_" if isinstance(predictor, MLPS) else "coef_")


def outputs_of(predictor: Any) -> Outputs:
    """Describe what a fitted model predicts."""
    if isinstance(predictor, MLPS):
        width = predictor.n_outputs_
    else:
        width = predictor.coef_.shape[0] if predictor.coef_.ndim == 2 else 1
    if not is_classifier(predictor):
        return Outputs(width)
    multilabel = is_multilabel(predictor)
    return Outputs(width, predictor.classes_, multilabel, rank=1 + multilabel)


@dataclass
class SklearnSource(Source):
    """The graph is written from the model's attributes, so the weights keep their names.

    The steps of a pipeline ahead of the predictor are not part of it: scikit-learn runs them.
    """

    predictor: Any
    steps: Steps
    #: The predictor's name, if it ends a pipeline.
    name: str | None
    #: The data that the whole pipeline takes.
    columns: Columns
    outputs: Outputs
    arrays: Arrays
    dtype: DType

    def __post_init__(self) -> None:
        self.link = link_of(self.predictor, self.outputs)
        self.classes = self.outputs.classes
        first = self.arrays[self._layers[0][0]]
        self.n_features = first.shape[0 if isinstance(self.predictor, MLPS) else 1]
        self.inputs = {"X": RowType(self.dtype, (self.n_features,))}

    @classmethod
    def open(
        cls,
        predictor: Any,
        steps: Steps,
        name: str | None,
        columns: Columns,
        *,
        n_features: int,
        outputs: Outputs,
        dtype: DType,
        fresh: bool,
        rng: np.random.Generator | None,
    ) -> Self:
        """Take the weights of a fitted predictor, or `fresh` ones: from `rng`, or else zeros."""
        if not fresh:
            return cls(predictor, steps, name, columns, outputs, read_weights(predictor), dtype)
        _check_outputs(predictor, outputs)
        if is_fitted(predictor) and outputs.classes is not None and not outputs.multilabel:
            predictor = _relabelled(predictor, outputs.classes)  # A search saw only those in y.
        blank = _blank_weights(predictor, n_features, outputs.width)
        source = cls(predictor, steps, name, columns, outputs, blank, dtype)
        if rng is not None:
            trained = {key: array for key, array in blank.items() if key in source.roles}
            source.arrays = blank | draw_weights(trained, source.roles, rng)
        return source

    @cached_property
    def _layers(self) -> list[tuple[str, str]]:
        if isinstance(self.predictor, MLPS):
            return [(f"coefs_[{i}]", f"intercepts_[{i}]") for i in range(len(self.arrays) // 2)]
        return [("coef_", "intercept_")]

    @cached_property
    def roles(self) -> Mapping[str, Role]:  # type: ignore[override]
        g = Builder()
        tensors = {name: g.input(name, self.dtype, a.shape) for name, a in self.arrays.items()}
        if not getattr(self.predictor, "fit_intercept", True):
            del tensors["intercept_"]
        scores = self.forward(g, {"X": self.inputs["X"].value(g, "X", "rows")}, tensors, None)
        return find_roles(scores, tensors, self.arrays)

    def forward(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        x = inputs["X"]
        is_mlp = isinstance(self.predictor, MLPS)
        for index, layer in enumerate(self._layers):
            if index:
                x = g.op(_ACTIVATIONS[self.predictor.activation], x)
            kernel, bias = (
                params[name] if name in params else g.constant(self.arrays[name], self.dtype)
                for name in layer
            )
            x = g.Gemm(x, kernel, bias, transB=int(not is_mlp))
        return x

    def with_params(self, params: Arrays) -> Self:
        return replace(self, arrays={**self.arrays, **self.changed(params)})

    def extended(self, extension: Extension) -> Self:
        """Make the same classifier with more labels."""
        labels, predictor = extension.labels, self.predictor
        outputs = replace(self.outputs, width=len(labels), classes=labels)
        last, shift = self._layers[-1]
        is_mlp = isinstance(predictor, MLPS)
        kernel = self.arrays[last] if is_mlp else self.arrays[last].T
        softmax = link_of(predictor, outputs) == "softmax"
        kernel, bias = extension.widen(kernel, self.arrays[shift], softmax)
        bias = bias if getattr(predictor, "fit_intercept", True) else np.zeros_like(bias)
        arrays = {**self.arrays, last: kernel if is_mlp else kernel.T.copy(), shift: bias}
        predictor = _relabelled(predictor, labels) if is_fitted(predictor) else predictor
        return replace(self, predictor=predictor, outputs=outputs, arrays=arrays)

    def linear_weights(self, params: Arrays, coding: Coding) -> tuple[Array, Any] | None:
        if len(self._layers) > 1 or working_steps(self.steps):
            return None
        predictor = split_pipeline(self.to_sklearn(params))[2]
        if isinstance(predictor, MLPS):
            return coding.coefficients(predictor.coefs_[0], predictor.intercepts_[0])
        return predictor.coef_, predictor.intercept_

    def present(self, params: Arrays) -> dict[str, Array]:
        if isinstance(self.predictor, MLPS) or self.outputs.width > 1:
            return dict(params)
        # A single output's weights are a vector and a number for some models, and not for others.
        ranks = {name: np.ndim(getattr(self._template, name)) for name in params}
        return {name: x.reshape(x.shape[x.ndim - ranks[name] :]) for name, x in params.items()}

    @cached_property
    def _template(self) -> Any:
        """A fitted predictor whose weights have the right ranks.

        scikit-learn keeps private state beside the weights, so the one sure way to get it right is
        to let it fit a few made-up rows.
        """
        if is_fitted(self.predictor):
            return self.predictor
        y = _made_up_targets(self.outputs)
        if not get_tags(self.predictor).target_tags.single_output:
            y = y.reshape(len(y), -1)
        params = self.predictor.get_params()
        # Its solver's settings are not used in training, so they may not even be valid together.
        defaults = inspect.signature(type(self.predictor)).parameters
        shaping = (*ARCHITECTURE, "loss") if isinstance(self.predictor, MLPS) else ARCHITECTURE
        optional = {k: p.default for k, p in defaults.items() if p.default is not p.empty}
        quick = {key: default for key, default in optional.items() if key not in shaping}
        quick |= {key: 1 for key in ("max_iter", "random_state") if key in params}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            template = clone(self.predictor).set_params(**quick)
            template.fit(np.eye(len(y), min(self.n_features, _MADE_UP_FEATURES)), y)
        template.n_features_in_ = self.n_features
        for made_up in ("scale_", "rank_", "singular_", "solver_"):
            vars(template).pop(made_up, None)
        return template.set_params(**params)

    def with_settings(self, predictor: Any) -> Self:
        params = None if predictor is None else predictor.get_params()
        if params is None or repr(params) == repr(self.predictor.get_params()):
            return self
        check_supported(predictor)
        return replace(self, predictor=copy.deepcopy(self.predictor).set_params(**params))

    def to_sklearn(self, params: Arrays, losses: Sequence[float] = ()) -> Any:
        arrays = self.changed(params)
        arrays = {n: arrays[n] if n in arrays else x.copy() for n, x in self.arrays.items()}
        predictor = copy.deepcopy(self._template)
        if isinstance(predictor, MLPS):
            predictor.coefs_ = [arrays[kernel] for kernel, _ in self._layers]
            predictor.intercepts_ = [arrays[bias] for _, bias in self._layers]
        else:
            if not predictor.fit_intercept and np.ndim(predictor.intercept_) == 0:
                del arrays["intercept_"]
            for name, array in self.present(arrays).items():
                setattr(predictor, name, array[()])
        _reset_solver(predictor, list(losses))
        if not self.steps and self.columns.names is not None:
            predictor.feature_names_in_ = np.array(self.columns.names, object)
        if self.name is None:
            return predictor
        return Pipeline([*copy.deepcopy(self.steps), (self.name, predictor)])

    def to_onnx(self, params: Arrays) -> onnx.ModelProto:
        return convert(self.to_sklearn(params), self.columns, self.dtype)

    def to_onnx_after(self, steps: Steps, columns: Columns, params: Arrays) -> onnx.ModelProto:
        whole = Pipeline([*steps, ("predictor", self.to_sklearn(params))])
        return convert(whole, columns, self.dtype)

    def content(self) -> list[Any]:
        return [dict(self.arrays), getattr(self.predictor, "activation", None)]

    def save(self) -> dict[str, Any]:
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        records = {"columns": asdict(self.columns), "outputs": asdict(self.outputs)}
        return state | records | {"kind": "sklearn", "dtype": self.dtype.name}

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> Self:
        records = Columns(**state["columns"]), Outputs(**state["outputs"])
        pipeline = state["predictor"], state["steps"], state["name"]
        return cls(*pipeline, *records, state["arrays"], np.dtype(state["dtype"]))


def _relabelled(fitted: Any, labels: Array) -> Any:
    """Copy a fitted classifier for these labels. `to_sklearn` gives it the weights to match."""
    state = vars(predictor := copy.deepcopy(fitted))
    if len(labels) == len(fitted.classes_):
        return predictor
    if "classes_" in state:  # A RidgeClassifier may ask its binarizer.
        state["classes_"] = labels
    if "_label_binarizer" in state:
        state["_label_binarizer"] = LabelBinarizer(**fitted._label_binarizer.get_params()).fit(
            labels
        )
    if isinstance(predictor, MLPS):
        state.update(n_outputs_=len(labels), out_activation_="softmax")
    return predictor


def _reset_solver(predictor: Any, losses: list[float]) -> None:
    """Make what scikit-learn's solver reports, and would go on from, fit the new weights."""
    state = vars(predictor)
    for stale in ("_optimizer", "outliers_", "dual_gap_", "active_", "coef_path_"):
        state.pop(stale, None)
    if state.get("n_iter_") is not None:
        state["n_iter_"] = np.full(np.shape(state["n_iter_"]), len(losses))[()]
    if isinstance(predictor, MLPS) and losses:
        watched = predictor.early_stopping
        state.update(loss_=losses[-1], loss_curve_=losses, _no_improvement_count=0)
        state["best_loss_"] = None if watched else min(losses)
        state["validation_scores_"] = [] if watched else None
        state["best_validation_score_"] = -np.inf if watched else None
    if state.get("average"):
        for name in ("coef", "intercept"):
            state[f"_standard_{name}"] = np.array(state[f"{name}_"])
            state[f"_average_{name}"] = np.array(state[f"{name}_"])


def _hidden_sizes(predictor: Any) -> list[int]:
    return [int(size) for size in np.ravel(predictor.hidden_layer_sizes)]


def read_weights(predictor: Any) -> dict[str, Array]:
    if not isinstance(predictor, MLPS):
        coef = predictor.coef_
        coef = np.atleast_2d(coef.toarray() if issparse(coef) else coef)
        intercept = np.broadcast_to(predictor.intercept_, len(coef)).astype(coef.dtype)
        return {"coef_": coef, "intercept_": intercept}
    if (sizes := [len(bias) for bias in predictor.intercepts_[:-1]]) != _hidden_sizes(predictor):
        raise ValueError(
            f"The model was fitted with hidden layers {sizes}, but hidden_layer_sizes is now "
            f"{predictor.hidden_layer_sizes}. Pass an unfitted model to change the architecture."
        )
    return {
        f"{name}[{index}]": array
        for name in ("coefs_", "intercepts_")
        for index, array in enumerate(getattr(predictor, name))
    }


def _blank_weights(predictor: Any, n_features: int, width: int) -> dict[str, Array]:
    if not isinstance(predictor, MLPS):
        return {"coef_": np.zeros((width, n_features)), "intercept_": np.zeros(width)}
    sizes = [n_features, *_hidden_sizes(predictor), width]
    if min(sizes) < 1:
        raise ValueError(f"hidden_layer_sizes must be positive, not {sizes[1:-1]}.")
    weights: dict[str, Array] = {}
    for index, shape in enumerate(itertools.pairwise(sizes)):
        weights[f"coefs_[{index}]"] = np.zeros(shape)
        weights[f"intercepts_[{index}]"] = np.zeros(shape[1])
    return weights


def _check_outputs(predictor: Any, outputs: Outputs) -> None:
    tags: Any = get_tags(predictor)
    if outputs.classes is None:
        allowed = outputs.width == 1 or tags.target_tags.multi_output or isinstance(predictor, MLPS)
    else:
        allowed = outputs.rank == 1 or (outputs.multilabel and tags.classifier_tags.multi_label)
    if not allowed or outputs.rank > 2:
        raise ValueError(f"{type(predictor).__name__} predicts one target, but y has several.")


def _made_up_targets(outputs: Outputs) -> Array:
    if outputs.multilabel:
        return np.eye(outputs.width + 1, outputs.width, dtype=int)
    if outputs.classes is not None:
        return np.tile(outputs.classes, 2)
    return np.arange(1.0, 4) if outputs.width == 1 else np.eye(3, outputs.width) + 1
