"""Predict with each epoch's weights, on graphs that are compiled once for the whole fit."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from onnxtrain.data.batches import input_key
from onnxtrain.data.tables import CACHE_BUDGET, BatchShape, Computed, Rows, RowType
from onnxtrain.graph import Array, Arrays, Builder, Tensors
from onnxtrain.model.network import SCORES, FrozenPart, Network
from onnxtrain.runtime import Backend, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.training.evaluation import Predictor
from onnxtrain.training.step import weight_key
from onnxtrain.training.trainer import LocalTrainer


class FrozenResults:
    """A frozen part that remembers its results. It knows rows by content, which a user may edit."""

    def __init__(self, part: FrozenPart, trainer: LocalTrainer) -> None:
        self.part, self.reads, self._rest = part, trainer.reads, trainer.recipe.network
        self._room = CACHE_BUDGET
        self._known: dict[bytes, Arrays] = {}

    def of(self, rows: Rows) -> Rows:
        return Computed(rows, self._compute, self.part.types, self.part.rows_per_run)

    def rest(self, output: str) -> Network:
        """Give the network from these results to one output, which it names `SCORES`."""

        def forward(*arguments: Any) -> Tensors:
            return {SCORES: self._rest.forward(*arguments)[output]}

        return replace(self._rest, forward=forward)

    def _compute(self, features: Arrays) -> Arrays:
        digest = hashlib.sha256()
        for array in features.values():
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.data)
        if (results := self._known.get(key := digest.digest())) is None:
            results = self.part(features)
            self._room -= sum(array.nbytes for array in results.values())
            if self._room >= 0:
                self._known[key] = results
        return results


@dataclass(frozen=True)
class _Fed:
    """Stands for a session that holds these weights as constants."""

    session: Session
    weights: Arrays

    def run(self, rows: Arrays) -> list[Array]:
        return self.session.run({input_key(name): x for name, x in rows.items()} | {**self.weights})


@dataclass(frozen=True, eq=False)
class FedPredictor(Predictor):
    """A predictor whose weights are inputs, so that its copies with others share its sessions."""

    #: The name of its scores among the outputs of the network that is trained.
    output: str = SCORES
    frozen: FrozenResults | None = None
    #: Whether it takes the results of that part in place of the model's inputs.
    cut: bool = False
    _sessions: dict[Hashable, Session] = field(default_factory=dict)
    _sizes: dict[Hashable, tuple[int, float]] = field(default_factory=dict)

    @cached_property
    def network(self) -> Network:
        return self.frozen.rest(self.output) if self.frozen and self.cut else super().network

    def _suited_to(self, features: Rows) -> tuple[Predictor, Rows]:
        if self.frozen and not (self.cut or self.decides) and features.types == self.frozen.reads:
            return replace(self, cut=True), self.frozen.of(features)
        return super()._suited_to(features)

    def _compile(self, backend: Backend, seconds: float) -> _Fed:  # type: ignore[override]
        types = self.frozen.part.types if self.frozen and self.cut else self.source.inputs
        tables = tuple(self.lookups.tables) if self.lookups else ()
        if self.lookups:
            types = self.lookups.types_after_products(types)
        weights = self.source.as_stored({n: w for n, w in self.params.items() if n not in tables})
        key = backend, self.decides, self.cut, tables
        build = partial(self._session, types, weights, backend, seconds)
        session = cached(self._sessions, key, build, 4)
        return _Fed(session, {weight_key(name): w for name, w in weights.items()})

    def _session(
        self, types: Mapping[str, RowType], weights: Arrays, backend: Backend, seconds: float
    ) -> Session:
        inputs, _ = BatchShape("rows", types).declare(g := Builder())
        params = {name: g.input(name, w.dtype, w.shape) for name, w in weights.items()}
        feeds = {input_key(name): value for name, value in inputs.items()}
        feeds |= {weight_key(name): value for name, value in params.items()}
        outputs = {"onnxtrain.scores": self.network.forward(g, inputs, params, None)[SCORES]}
        return backend.compile(g, feeds, outputs, seconds)
