"""Compute a network's outputs and an objective's losses, without training."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from onnxtrain.data.batches import input_key, take_batch
from onnxtrain.data.sparse import wide_matrices
from onnxtrain.data.tables import BatchShape, Dataset, Rows, RowType, assemble, slices
from onnxtrain.data.targets import Coding
from onnxtrain.graph import Array, Arrays, Builder
from onnxtrain.graph.varying import Assumptions, Sizes
from onnxtrain.model.lookups import Lookups
from onnxtrain.model.network import SCORES, Network, rows_per_run
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.cost import estimate_seconds
from onnxtrain.runtime.forks import Lock
from onnxtrain.runtime.state import as_feeds
from onnxtrain.training.objective import Objective
from onnxtrain.training.step import weight_key

_compiling = Lock()


def _size_runs(network: Network, types: Mapping[str, RowType]) -> tuple[int, float]:
    """Choose how many rows to compute at once, and estimate how long each row takes."""
    g, rows = Builder(), 2 if network.mixing else 16  # Such a model may not take many.
    inputs, _ = BatchShape(rows, types).declare(g)
    outputs = network.forward(g, inputs, network.declare(g), None).values()
    return rows_per_run(inputs, outputs, rows), estimate_seconds(outputs) / rows


@dataclass(frozen=True, eq=False)
class Predictor:
    """Computes a model's scores for any number of rows, from the weights that would be saved."""

    source: Source
    coding: Coding
    #: The weights that differ from those of `source`.
    params: Arrays
    #: The types of the rows that it was trained on.
    typical: Mapping[str, RowType]
    #: Whether it gives the indices of the labels that the model picks, in place of scores.
    decides: bool = False
    #: If so, it takes the products of some sparse inputs with their kernels in place of those.
    lookups: Lookups | None = None
    _for_sparse: dict[Hashable, "Predictor"] = field(default_factory=dict, init=False)
    _compiled: dict[Backend, Session] = field(default_factory=dict, init=False)
    _sizes: dict[Hashable, tuple[int, float]] = field(default_factory=dict, init=False)

    @cached_property
    def network(self) -> Network:
        if self.lookups:
            return self.lookups.rest
        return (self.decides and self.source.decisions()) or self.source.network(self.coding)

    @property
    def for_labels(self) -> "Predictor":
        """The predictor whose results `Coding.predict` turns into the model's own labels."""
        return self._deciding or self

    @cached_property
    def _deciding(self) -> "Predictor | None":
        # To cache `self` would keep its session and weights until the collector came by.
        return replace(self, decides=True) if self.source.decisions() else None

    def __call__(
        self, features: Rows, backend: Backend, convert: Callable[[Array], Array] = np.asarray
    ) -> Array:
        """Apply `convert` to the scores run by run, so that they are never all in memory."""
        predictor, features = self._suited_to(features)
        session, size = predictor._plan(features, n_rows := len(features), backend)
        if n_rows <= size:
            return convert(session.run(features.take(slice(None)))[0])
        parts = (
            (at, {SCORES: convert(scores)}) for at, scores in predictor.runs(features, backend)
        )
        return assemble(n_rows, parts)[SCORES]

    def runs(self, features: Rows, backend: Backend) -> Iterator[tuple[slice, Array]]:
        """Yield the scores of some rows at a time."""
        predictor, features = self._suited_to(features)
        session, size = predictor._plan(features, len(features), backend)
        return ((at, session.run(features.take(at))[0]) for at in slices(len(features), size))

    def _suited_to(self, features: Rows) -> tuple["Predictor", Rows]:
        """Multiply any wide, sparse inputs by their kernels outside the graph."""
        if not (wide := wide_matrices(features)):
            return self, features
        key, make = (*features.types.items(), *wide), partial(self._split, features.types, wide)
        with _compiling:
            predictor = cached(self._for_sparse, key, make, 4)
        if (lookups := predictor.lookups) is None:
            return self, features
        return predictor, lookups.looked_up(features, predictor._weights)

    def _split(self, types: Mapping[str, RowType], wide: Collection[str]) -> "Predictor":
        lookups = Lookups.of_products(self.network, types, self.source.kernels, wide)
        return replace(self, lookups=lookups if lookups.tables else None)

    @cached_property
    def _weights(self) -> Arrays:
        return {**self.source.arrays, **self.source.as_stored(self.params)}

    def _plan(self, features: Rows, n_rows: int, backend: Backend) -> tuple[Session, int]:
        """Give the session, and the rows in a run. If rows mix, they are all one batch."""
        network, session = self.network, self._compiled.get(backend)
        if network.mixing:
            network.check_rows(n_rows, "the number of rows")
        if session is not None and (n_rows == 1 or network.mixing):
            return session, n_rows
        if (sizes := self._sizes.get(key := tuple(features.types.values()))) is None or not session:
            with _compiling:
                sizes = cached(self._sizes, key, partial(_size_runs, network, features.types), 64)
                build = partial(self._compile, backend, sizes[0] * sizes[1])
                session = cached(self._compiled, backend, build, 1)
        return session, n_rows if network.mixing else sizes[0]

    def _compile(self, backend: Backend, seconds: float) -> Session:
        types, trained = self.source.inputs, self.params
        if self.lookups:
            types = self.lookups.types_after_products(types)
            trained = {name: w for name, w in trained.items() if name not in self.lookups.tables}
        inputs, _ = BatchShape("rows", types).declare(g := Builder())
        params = {name: g.constant(w) for name, w in self.source.as_stored(trained).items()}
        outputs = {"onnxtrain.scores": self.network.forward(g, inputs, params, None)[SCORES]}
        return backend.compile(g, inputs, outputs, seconds, as_file=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.source, self.coding, self.params, self.typical, self.decides)


@dataclass(frozen=True)
class BatchLosses:
    """Computes an objective for any weights, on one batch."""

    session: Session
    assumptions: Assumptions
    #: What the session must be told of the batch's sizes, if those vary.
    sizes: Arrays = field(default_factory=dict)

    @classmethod
    def compile(
        cls, network: Network, objective: Objective, backend: Backend, shape: BatchShape
    ) -> Self:
        g = Builder()
        (inputs, targets), params = shape.declare(g), network.declare(g)
        g.targets.update(targets.values())
        predicted = network.forward(g, inputs, params, None)
        terms = objective.losses(g, predicted, targets)
        first, *rest = (g.sum(losses, range(1, losses.rank)) for losses in terms)
        penalty = objective.penalty_value(g, network, params)
        outputs = {"losses": sum(rest, first), "penalty": penalty}
        feeds = {input_key(name): value for name, value in inputs.items()} | targets
        feeds |= {weight_key(name): value for name, value in params.items()}
        seconds = estimate_seconds(predicted.values())
        return cls(backend.compile(g, feeds, outputs, seconds), g.assumptions)

    def sized(self, sizes: Sizes) -> Self:
        return replace(self, sizes=sizes.feeds)

    def losses(self, params: Arrays, data: Dataset) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty."""
        weights = {weight_key(name): value for name, value in as_feeds(params).items()}
        losses, penalty = self.session.run(
            {**weights, **take_batch(data, data.order()), **self.sizes}
        )
        return losses.astype(np.float64), float(penalty)


class Evaluator:
    """Computes an objective for any weights, on datasets of one `shape`.

    If rows mix, it does so in batches of `batch_size`, and else in runs of any size.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        shape: BatchShape,
        backend: Backend,
        batch_size: int,
    ) -> None:
        n_rows, (most, _) = int(shape.rows), _size_runs(network, shape.inputs)
        self._rows = math.ceil(n_rows / math.ceil(n_rows / most))
        sizes = {self._rows}
        if objective.mixing(network, shape):
            self._rows = min(batch_size, n_rows)
            sizes = {self._rows, n_rows % self._rows} - {0}
        compile = partial(BatchLosses.compile, network, objective, backend)
        self._runs = {size: compile(replace(shape, rows=size)) for size in sizes}

    def losses(self, params: Arrays, data: Dataset) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty."""
        order = data.order()
        losses, penalty = np.empty(len(order)), 0.0
        for part in slices(len(order), self._rows):
            # A short run is filled with repeated rows, unless it has a graph of its own.
            n_rows = part.stop - part.start
            size = n_rows if n_rows in self._runs else self._rows
            rows = data.only(np.resize(order[part], size))
            found, penalty = self._runs[size].losses(params, rows)
            losses[part] = found[:n_rows]
        return losses, penalty
