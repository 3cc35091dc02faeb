"""One trained output of a model: its scores, and what a loss compares them with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxtrain.data.sequences.frames import SequenceCoding, count_too_long
from onnxtrain.data.tables import BatchShape, Dataset, RowType, Table, side_by_side
from onnxtrain.data.targets import TARGET, Coding, Link
from onnxtrain.graph import Array, Builder, Shape, Tensors, Value
from onnxtrain.learning import (
    BaseLearningLoss,
    ContrastiveLearningLoss,
    HingeLearningLoss,
    NoLearningPenalty,
)
from onnxtrain.learning.losses import is_ours
from onnxtrain.model.network import SCORES, Network, TrainMode
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend
from onnxtrain.training.evaluation import Evaluator
from onnxtrain.training.objective import Objective, Term

#: What the names of a partner's inputs begin with, and the name of its embedding.
PAIR = "pair"


class FileLoss(BaseLearningLoss):
    """Stands for ``learning_loss=None``: the output is itself the loss, and has no target."""

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return predicted


def key(kind: str, name: str | None) -> str:
    """Name an output's scores, target or partner. Only one of several has a `name`."""
    return kind if name is None else f"{kind}.{name}"


def partner_key(output: str | None, name: str) -> str:
    """Name the input that holds the partners' values of the model's input `name`."""
    return f"{key(PAIR, output)}.{name}"


def is_paired(loss: BaseLearningLoss | None) -> bool:
    """Tell whether y is a second X."""
    return isinstance(loss, ContrastiveLearningLoss)


def lacks_target(loss: BaseLearningLoss | None) -> bool:
    """Tell whether y is anything but a target to this loss."""
    return is_paired(loss) or isinstance(loss, FileLoss)


@dataclass(frozen=True, eq=False)
class Output:
    """An output with its loss."""

    #: Its key in y, or None if y is a plain array.
    name: str | None
    #: The model up to this output.
    source: Source
    coding: Coding
    loss: BaseLearningLoss
    #: The shape of a row's target in the last fit, if there is a target.
    target_shape: Shape | None
    weight: float = 1.0
    #: For CTC, the number of frames that each shape of a row has given.
    _frames: dict[BatchShape, int] = field(default_factory=dict, init=False)

    @property
    def link(self) -> Link:
        """The model's own link function, or for plain scores the one that the loss implies."""
        if self.source.link != "identity" or self.coding.labels is None:
            return self.source.link
        if isinstance(self.loss, HingeLearningLoss):
            return "clipped"
        by_label = getattr(self.loss, "multi_class", "") == "ovr" or self.coding.indicators
        return "logistic" if by_label else "softmax"

    @property
    def term(self) -> Term:
        kind = PAIR if is_paired(self.loss) else SCORES if self.is_loss else TARGET
        scores, classifies = key(SCORES, self.name), self.coding.labels is not None
        reading = self.coding.by_index, self.coding.own_shape and not is_ours(self.loss)
        return Term(scores, key(kind, self.name), self.loss, classifies, self.weight, *reading)

    @property
    def is_loss(self) -> bool:
        return isinstance(self.loss, FileLoss)

    @property
    def partner_inputs(self) -> dict[str, RowType]:
        """The further inputs of a batch, which hold the rows' partners."""
        inputs = self.source.inputs if is_paired(self.loss) else {}
        return {partner_key(self.name, name): spec for name, spec in inputs.items()}

    @property
    def targets(self) -> dict[str, RowType]:
        if self.target_shape is None:
            return {}
        indices = self.coding.by_index and self.target_shape[-1] == 1  # Or else soft labels.
        dtype = np.dtype(np.int32) if indices else self.source.dtype
        return {key(TARGET, self.name): RowType(dtype, self.target_shape)}

    def count_too_long(self, data: Dataset) -> int:
        """Count the rows whose labels CTC cannot fit into their frames."""
        if not isinstance(self.coding, SequenceCoding):
            return 0
        shape = BatchShape(2, {name: data.features.types[name] for name in self.source.inputs})
        if shape not in self._frames:
            inputs, _ = shape.declare(g := Builder())
            scores = self.coding.arrange(g, self.source.forward(g, inputs, {}, None))
            self._frames[shape] = int(scores.dims[1])
        codes = data.targets.take(data.order())[self.term.target]
        return count_too_long(codes, self._frames[shape])

    def losses(self, scores: Array, y: Any) -> Array:
        """Compute each row's loss, times the weight. `y` has been read, or is embeddings."""
        term, targets = self.term, side_by_side([])
        if is_paired(self.loss):
            targets = Table.of({term.target: y})
        elif not self.is_loss:
            targets = self.coding.encode(y, self.source.dtype).renamed({TARGET: term.target})
        data = Dataset(Table.of({term.output: scores}), targets)
        identity = Network(lambda g, outputs, *_: outputs, scores.dtype)
        objective, shape = Objective((term,), NoLearningPenalty()), data.shape(len(data))
        evaluator = Evaluator(identity, objective, shape, Backend(n_threads=1), len(data))
        return evaluator.losses({}, data)[0]


def network_of(
    source: Source,
    codings: Mapping[str | None, Coding],
    paired: list[str | None],
    trained: list[str],
    train_mode: bool,
) -> Network:
    """Make the network of all outputs. Those that are `paired` also embed the rows' partners."""

    def forward(g: Builder, x: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
        scores = source.scores(g, {name: x[name] for name in source.inputs}, params, mode)
        found = {key(SCORES, name): codings[name].arrange(g, y) for name, y in scores.items()}
        for name in paired:
            partners = {own: x[partner_key(name, own)] for own in source.inputs}
            embedded = source.parts[name].forward(g, partners, params, mode)
            found[key(PAIR, name)] = g.Flatten(embedded, axis=1)
            found[key(SCORES, name)] = g.Flatten(scores[name], axis=1)
        return found

    return source.with_forward(forward, trained, train_mode)
