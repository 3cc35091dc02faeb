"""Compute scores and losses, without training."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from onnxtrain.data.tables import Dataset, Rows, slices
from onnxtrain.graph import Array, Builder, Value, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import Network
from onnxtrain.runtime import Device, Session, choose_threads
from onnxtrain.runtime.cost import estimate_seconds, size_of
from onnxtrain.training.objective import Objective
from onnxtrain.training.step import input_key, weight_key

# The most elements in the largest tensor of a run, and the most rows.
_RUN_ELEMENTS = 2**21
_RUN_ROWS = 8192


def _rows_per_run(network: Network) -> tuple[int, float]:
    """How many rows to compute at once, and about how long that takes."""
    g, rows = Builder(), 16
    inputs = network.input_values(g, rows)
    scores = network.forward(g, inputs, network.weight_values(g), None)
    from_data = values_after(inputs.values(), ops_behind([scores]))
    count = max(1, min(_RUN_ROWS, _RUN_ELEMENTS * rows // max(1, *map(size_of, from_data))))
    return count, estimate_seconds([scores]) * count / rows


class Predictor:
    """Computes the scores of any number of rows, with the weights as constants."""

    def __init__(
        self,
        network: Network,
        like: Network,
        weights: Mapping[str, Array],
        device: Device,
        n_threads: int | None,
    ) -> None:
        """`like` is `network` with the sizes of typical inputs."""
        g = Builder()
        inputs = network.input_values(g, "rows")
        scores = network.forward(g, inputs, {k: g.constant(w) for k, w in weights.items()}, None)
        self._rows, seconds = _rows_per_run(like)
        threads = choose_threads(n_threads, seconds)
        self._session = Session.compile(g, inputs, {"onnxtrain.scores": scores}, device, threads)

    def __call__(self, features: Rows) -> Array:
        n_rows = len(features)
        scores: Array = self._session.run(features.take(slice(0, self._rows)))[0]
        if n_rows > self._rows:
            first, scores = scores, np.empty((n_rows, *scores.shape[1:]), scores.dtype)
            for part in slices(n_rows, self._rows):
                scores[part] = self._session.run(features.take(part))[0] if part.start else first
        return scores


class Evaluator:
    """Computes an objective's losses for any weights, on datasets of about `n_rows` rows."""

    def __init__(
        self, objective: Objective, n_rows: int, device: Device, n_threads: int | None
    ) -> None:
        network = objective.network
        most, seconds = _rows_per_run(network)
        self._rows = math.ceil(n_rows / math.ceil(n_rows / most))
        g = Builder()
        inputs, weights = network.input_values(g, self._rows), network.weight_values(g)
        target = objective.target.value(g, "target", self._rows)
        losses = objective.losses(g, network.forward(g, inputs, weights, None), target)
        feeds: dict[str, Value] = {input_key(name): value for name, value in inputs.items()}
        feeds |= {weight_key(name): value for name, value in weights.items()}
        outputs = {
            "losses": g.sum(losses, range(1, losses.rank)),
            "penalty": objective.penalty_value(g, weights),
        }
        threads = choose_threads(n_threads, seconds * self._rows / most)
        self._session = Session.compile(g, {**feeds, "target": target}, outputs, device, threads)

    def losses(self, state: Mapping[str, object], data: Dataset) -> tuple[Array, float]:
        """Each row's loss, and the penalty. `state` has the weights under their `weight_key`."""
        weights = {key: value for key, value in state.items() if key.startswith(weight_key(""))}
        order = data.order()
        losses, penalty = np.empty(len(order)), 0.0
        for part in slices(len(order), self._rows):
            index = np.resize(order[part], self._rows)
            features = {input_key(name): x for name, x in data.features.take(index).items()}
            found, penalty = self._session.run({**weights, **features, **data.target.take(index)})
            losses[part] = found[: part.stop - part.start]
        return losses, float(penalty)

    def mean(self, state: Mapping[str, object], data: Dataset) -> tuple[float, float]:
        """The mean of the weighted losses, and the penalty."""
        losses, penalty = self.losses(state, data)
        with np.errstate(all="ignore"):
            weighted = (
                losses if data.sample_weight is None else losses * data.sample_weight[data.order()]
            )
            return float(weighted.mean()), penalty
