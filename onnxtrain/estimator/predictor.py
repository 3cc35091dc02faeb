"""Compute a model's scores for X, for the estimators and the command line."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.tables import Rows, RowType
from onnxtrain.data.targets import Coding
from onnxtrain.graph import Array
from onnxtrain.model.network import SCORES
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.training.evaluation import Inference

_compiling = threading.Lock()


@dataclass(frozen=True, eq=False)
class Predictor:
    """Runs a model with fixed weights. Its graph is compiled on first use."""

    source: Source
    schema: InputSchema
    coding: Coding
    #: The weights that differ from those of `source`.
    params: Mapping[str, Array]
    #: The types of rows such as it will be given.
    typical: Mapping[str, RowType]
    _compiled: dict[Backend, Inference] = field(default_factory=dict, init=False)

    def scores(self, X: Any, backend: Backend) -> Array:
        return self.run(self.source.read_features(self.schema, X), backend)

    def run(self, features: Rows, backend: Backend) -> Array:
        with _compiling:
            inference = cached(self._compiled, backend, lambda: self._compile(backend), 1)
        return inference(features)[SCORES]

    def _compile(self, backend: Backend) -> Inference:
        network = self.source.network(self.coding)
        return Inference(network, self.params, self.source.inputs, self.typical, backend)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}
