"""Find a network's first and last dense layers, and what the first one reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.tables import Dataset, row_bytes
from onnxtrain.graph import Array, Builder, Op, Tensors, Value, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.roles import producer
from onnxtrain.runtime import Backend, Session
from onnxtrain.runtime.cost import size_of
from onnxtrain.training.trainer import LocalTrainer

_SAMPLE = 2000


@dataclass(frozen=True)
class Dense:
    features: Value
    kernel: str
    #: The kernel's axis of features.
    axis: int
    bias: str | None
    bias_shape: tuple[int, ...]
    output: Value


class OuterLayers:
    """The trained dense layer that reads the data and the one that gives the scores, if any."""

    def __init__(self, trainer: LocalTrainer, batches: Batches) -> None:
        recipe, network, data = trainer.recipe, trainer.recipe.network, batches.dataset
        count = max(32, min(_SAMPLE, 2**24 // max(row_bytes(data.features.types), 1)))
        rows = _sample(data, batches.size if network.mixing else count)
        #: Some rows that stand for all.
        self.sample, self.data, self._g = rows, data, Builder()
        self._inputs, tensors = data.shape(len(rows)).declare(self._g)[0], network.declare(self._g)
        outputs = network.forward(self._g, self._inputs, tensors, None)
        scores = outputs[recipe.objective.terms[0].output]
        self.first, self.last = _outer_layers(scores, self._inputs, tensors, set(network.params))
        alone = len(outputs) == 1 and not network.mixing
        only = self.first if self.first is self.last and alone else None
        #: The one layer, if nothing else trains. Every loss of ours is then convex.
        self.only = only if only and set(network.initial) <= {only.kernel, only.bias} else None
        #: What the first layer reads, if that is sparse. Its columns are those of the weights.
        self.sparse = trainer.selections(data.features).get(self.first.kernel if self.first else "")
        if self.sparse:
            self.sample = _sample(data, _SAMPLE)

    def features(self, rows: Array) -> Array:
        """Compute what the first layer reads, for no more rows than `sample` has."""
        assert self.first is not None
        if self.first.features.op is None:
            return self.data.features.take(rows)[self.first.features.name]
        batch = self.data.features.take(np.resize(rows, len(self.sample)))
        (features,) = self._session.run(batch)
        return np.asarray(features if len(rows) == len(self.sample) else features[: len(rows)])

    @cached_property
    def _session(self) -> Session:
        assert self.first is not None
        outputs = {"onnxtrain.features": self.first.features}
        return Backend(n_threads=1).compile(self._g, self._inputs, outputs, seconds=0)


def _sample(data: Dataset, count: int) -> Array:
    rows = data.spread(count)
    if data.sample_weight is not None and data.sample_weight[rows].any():
        return np.asarray(rows[data.sample_weight[rows] > 0])
    return rows


def _outer_layers(
    scores: Value, inputs: Tensors, tensors: Tensors, trained: set[str]
) -> tuple[Dense | None, Dense | None]:
    names = {value: name for name, value in tensors.items() if name in trained}
    ops = ops_behind([scores])
    raw = values_after(inputs.values(), ops) - values_after(tensors.values(), ops)
    adds = {x: op for op in ops if op.kind == "Add" for x in op.inputs}
    layers = [layer for op in ops if (layer := _dense(op, names, adds))]
    first = [layer for layer in layers if layer.features in raw]
    last = [layer for layer in layers if layer.output.op is producer(scores)]
    return first[0] if len(first) == 1 else None, last[0] if last else None


def _dense(op: Op, names: Mapping[Value, str], adds: Mapping[Value, Op]) -> Dense | None:
    if op.kind not in ("Gemm", "MatMul") or op.get("transA") or op.get("alpha", 1) != 1:
        return None
    transpose = op.inputs[1].made_by("Transpose")
    kernel = transpose.input if transpose else op.inputs[1]
    if kernel not in names or kernel.rank != 2 or len(op.input.static_shape or ()) != 2:
        return None
    axis = op.get("transB", 0) ^ bool(transpose)
    bias, output = op.optional(2) if op.get("beta", 1) == 1 else None, op.output
    if op.optional(2) is None and (add := adds.get(output)):
        other = add.inputs[add.input is output]
        if other in names or other.constant is not None:
            bias, output = other, add.output
    name = names.get(bias) if bias is not None and size_of(bias) == kernel.dims[1 - axis] else None
    shape = (bias.static_shape if bias is not None else None) or ()
    return Dense(op.input, names[kernel], axis, name, shape, output)
