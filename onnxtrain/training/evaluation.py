"""Compute a network's outputs and an objective's losses, without training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxtrain.data.batches import input_key, take_batch
from onnxtrain.data.tables import BatchShape, Dataset, Rows, RowType, assemble, slices
from onnxtrain.data.targets import Coding
from onnxtrain.graph import Array, Arrays, Builder, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import SCORES, Network
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.cost import estimate_seconds, size_of
from onnxtrain.runtime.forks import Lock
from onnxtrain.runtime.ort.state import as_feeds
from onnxtrain.training.objective import Objective
from onnxtrain.training.step import weight_key

# The most elements in the largest tensor of a run, and the most rows.
_RUN_ELEMENTS = 2**21
_RUN_ROWS = 8192
_compiling = Lock()


def _rows_per_run(network: Network, types: Mapping[str, RowType]) -> tuple[int, float]:
    """Choose how many rows to compute at once, and estimate how long that takes."""
    g, rows = Builder(), 16
    inputs, _ = BatchShape(rows, types).declare(g)
    outputs = network.forward(g, inputs, network.declare(g), None).values()
    from_data = values_after(inputs.values(), ops_behind(outputs))
    count = max(1, min(_RUN_ROWS, _RUN_ELEMENTS * rows // max(1, *map(size_of, from_data))))
    return count, estimate_seconds(outputs) * count / rows


@dataclass(frozen=True, eq=False)
class Predictor:
    """Computes a model's scores for any number of rows, with fixed weights as constants."""

    source: Source
    coding: Coding
    #: The weights that differ from those of `source`.
    params: Arrays
    #: The types of rows such as it will be given, by which it sizes its runs.
    typical: Mapping[str, RowType]
    _compiled: dict[Backend, tuple[Session, int]] = field(default_factory=dict, init=False)

    def __call__(self, features: Rows, backend: Backend) -> Array:
        if (compiled := self._compiled.get(backend)) is None:
            with _compiling:
                compiled = cached(self._compiled, backend, lambda: self._compile(backend), 1)
        (session, size), n_rows = compiled, len(features)
        if n_rows <= size:
            return np.asarray(session.run(features.take(slice(None)))[0])
        runs = ((at, {SCORES: session.run(features.take(at))[0]}) for at in slices(n_rows, size))
        return assemble(n_rows, runs)[SCORES]

    def _compile(self, backend: Backend) -> tuple[Session, int]:
        g, network = Builder(), self.source.network(self.coding)
        inputs, _ = BatchShape("rows", self.source.inputs).declare(g)
        params = {name: g.constant(array) for name, array in self.params.items()}
        outputs = {"onnxtrain.scores": network.forward(g, inputs, params, None)[SCORES]}
        size, seconds = _rows_per_run(network, self.typical)
        return backend.compile(g, inputs, outputs, seconds), size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}


class Evaluator:
    """Computes an objective for any weights, on datasets of one `shape`."""

    def __init__(
        self, network: Network, objective: Objective, shape: BatchShape, backend: Backend
    ) -> None:
        n_rows, (most, seconds) = int(shape.rows), _rows_per_run(network, shape.inputs)
        self._rows = math.ceil(n_rows / math.ceil(n_rows / most))
        g = Builder()
        (inputs, targets), params = replace(shape, rows=self._rows).declare(g), network.declare(g)
        g.targets.update(targets.values())
        terms = objective.losses(g, network.forward(g, inputs, params, None), targets)
        first, *rest = (g.sum(losses, range(1, losses.rank)) for losses in terms)
        penalty = objective.penalty_value(g, network, params)
        outputs = {"losses": sum(rest, first), "penalty": penalty}
        feeds = {input_key(name): value for name, value in inputs.items()} | targets
        feeds |= {weight_key(name): value for name, value in params.items()}
        self._session = backend.compile(g, feeds, outputs, seconds * self._rows / most)

    def losses(self, params: Arrays, data: Dataset) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty."""
        weights = {weight_key(name): value for name, value in as_feeds(params).items()}
        order = data.order()
        losses, penalty = np.empty(len(order)), 0.0
        for part in slices(len(order), self._rows):
            batch = take_batch(data, np.resize(order[part], self._rows))
            found, penalty = self._session.run(weights | batch)
            losses[part] = found[: part.stop - part.start]
        return losses, float(penalty)
