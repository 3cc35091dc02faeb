"""Compute a network's outputs and an objective's losses, without training."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxtrain.data.batches import input_key, take_batch
from onnxtrain.data.tables import BatchShape, Dataset, Rows, RowType, assemble, slices
from onnxtrain.graph import Array, Builder, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import Network
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cost import estimate_seconds, size_of
from onnxtrain.runtime.ort.state import as_feeds
from onnxtrain.training.objective import Objective
from onnxtrain.training.step import weight_key

# The most elements in the largest tensor of a run, and the most rows.
_RUN_ELEMENTS = 2**21
_RUN_ROWS = 8192


def _rows_per_run(network: Network, types: Mapping[str, RowType]) -> tuple[int, float]:
    """Choose how many rows to compute at once, and estimate how long that takes."""
    g, rows = Builder(), 16
    inputs, _ = BatchShape(rows, types).declare(g)
    outputs = network.forward(g, inputs, network.declare(g), None).values()
    from_data = values_after(inputs.values(), ops_behind(outputs))
    count = max(1, min(_RUN_ROWS, _RUN_ELEMENTS * rows // max(1, *map(size_of, from_data))))
    return count, estimate_seconds(outputs) * count / rows


class Inference:
    """Computes a network's outputs for any number of rows, with the weights as constants.

    It takes rows of the `declared` types, and sizes its runs for those of the `typical` ones.
    """

    def __init__(
        self,
        network: Network,
        params: Mapping[str, Array],
        declared: Mapping[str, RowType],
        typical: Mapping[str, RowType],
        backend: Backend,
    ) -> None:
        g = Builder()
        inputs, _ = BatchShape("rows", declared).declare(g)
        outputs = network.forward(g, inputs, {k: g.constant(w) for k, w in params.items()}, None)
        self._names, (self._rows, seconds) = list(outputs), _rows_per_run(network, typical)
        private = {f"onnxtrain.{name}": value for name, value in outputs.items()}
        self._session = backend.compile(g, inputs, private, seconds)

    def __call__(self, features: Rows) -> dict[str, Array]:
        if len(features) <= self._rows:
            return self._run(features.take(slice(None)))
        parts = slices(len(features), self._rows)
        return assemble(len(features), ((part, self._run(features.take(part))) for part in parts))

    def _run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(self._names, self._session.run(inputs), strict=True))


class Evaluator:
    """Computes an objective for any weights, on datasets of one `shape`."""

    def __init__(
        self, network: Network, objective: Objective, shape: BatchShape, backend: Backend
    ) -> None:
        n_rows, (most, seconds) = int(shape.rows), _rows_per_run(network, shape.inputs)
        self._rows = math.ceil(n_rows / math.ceil(n_rows / most))
        g = Builder()
        (inputs, targets), params = replace(shape, rows=self._rows).declare(g), network.declare(g)
        terms = objective.losses(g, network.forward(g, inputs, params, None), targets)
        first, *rest = (g.sum(losses, range(1, losses.rank)) for losses in terms)
        outputs = {
            "losses": sum(rest, first),
            "penalty": objective.penalty_value(g, network, params),
        }
        feeds = {input_key(name): value for name, value in inputs.items()} | targets
        feeds |= {weight_key(name): value for name, value in params.items()}
        self._session = backend.compile(g, feeds, outputs, seconds * self._rows / most)

    def losses(self, params: Mapping[str, Array], data: Dataset) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty."""
        weights = {weight_key(name): value for name, value in as_feeds(params).items()}
        order = data.order()
        losses, penalty = np.empty(len(order)), 0.0
        for part in slices(len(order), self._rows):
            batch = take_batch(data, np.resize(order[part], self._rows))
            found, penalty = self._session.run(weights | batch)
            losses[part] = found[: part.stop - part.start]
        return losses, float(penalty)
