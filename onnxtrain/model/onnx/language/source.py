"""A causal language model, which reads token ids and scores the next token at each position."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.sequences.tokens import (
    MASK,
    POSITIONS,
    Tokens,
    check_vocabulary,
    ids_input,
    read_tokens,
)
from onnxtrain.data.tables import Rows, Table
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, ops_behind
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.original import sample_for
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.source import OnnxSource

# The most tokens in a row of the sample. Each has a score for the whole vocabulary.
_LENGTH = 8
# A later token may change the scores at an earlier one by this share of the change at its own.
_ROUNDING = 1e-4
_COUNTING = ("CumSum", "ReduceSum", "Shape")


@dataclass
class LanguageSource(OnnxSource):
    """Open it on a `short_sample`, whose last rows show whether the model is causal."""

    @property
    def vocabulary(self) -> int:
        return self.batching.row_shape[-1]

    def judge(self, ending: Ending, values: Array, classifies: bool) -> tuple[str, ...]:
        name, ids = self.batching.scores, ids_input(self.inputs)
        length = dict(zip(sorted(self.inputs), self.batching.tried_on, strict=True))[ids or ""][0]
        if values.shape[1:-1] != (length,) or self.link not in ("identity", "softmax"):
            raise UnsupportedModelError(
                f"next_token needs logits of shape [rows, positions, vocabulary], but for rows of "
                f"{length} tokens {name!r} has shape {list(values.shape)}. Export the logits of "
                "every position, or name them with output=."
            )
        with np.errstate(invalid="ignore"):
            change = np.nan_to_num(np.abs(values[-1] - values[-2]), posinf=0).max(1)
        if change[: _shared(len(change))].max() > _ROUNDING * change.max():
            raise UnsupportedModelError(
                f"The model is not causal: {name!r} at a position depends on later tokens, so it "
                "could read what it is to predict. For a masked model, use 'log_loss' with labels."
            )
        return super().judge(ending, values, classifies)

    def read_features(self, schema: InputSchema, X: Any) -> Rows:
        self.model.skeleton.check_files()
        self.check_tokens(rows := read_tokens(X, self.inputs))
        return rows

    def check_tokens(self, rows: Tokens) -> None:
        check_vocabulary("X", rows.ids, self.vocabulary)
        late = np.zeros(0) if rows.mask is None else (rows.mask[:, :-1] < rows.mask[:, 1:]).any(1)
        if late.any() and not self._reads_mask:
            raise ValueError(
                f"Row {late.argmax()} of X has padding ahead of a token, but this model takes "
                "padding only on the right. Set the tokenizer's padding_side='right'."
            )

    @cached_property
    def _reads_mask(self) -> bool:
        """Whether the mask says which tokens to attend to, and not only how many there are."""
        if MASK not in self.inputs or "GroupQueryAttention" in self.model.op_types:
            return False
        scores = self.model.tensor(self.batching.scores)
        sums = {op.output for op in ops_behind([scores]) if op.kind in _COUNTING}
        return any(self.model.tensor(MASK) in op.operands for op in ops_behind([scores], sums))

    def review(self, params: Arrays, features: Rows) -> list[str]:
        return super().review(params, Table.of(short_sample(self.model, features)))

    def save(self) -> dict[str, Any]:
        return super().save() | {"kind": "language"}


def short_sample(model: PreparedModel, rows: Rows) -> dict[str, Array]:
    """Make a few short rows without padding. The last two differ only in their later tokens."""
    sample, name = sample_for(model, rows), ids_input(model.inputs) or ""
    shape = sample[name].shape
    is_free = isinstance((model.inputs[name].shape or "?")[0], str)
    length = min(max(shape[1], 2), _LENGTH) if is_free else shape[1]
    columns = np.arange(length) % shape[1]
    sample = {key: x[:, columns] if x.shape == shape else x for key, x in sample.items()}
    for key, row in ((MASK, 1), (POSITIONS, np.arange(length))):
        if key in sample:
            sample[key][:] = row
    for x in sample.values():
        x[-1] = x[-2]
    later = sample[name][-1, _shared(length) :]
    later[:] = np.where(later, later - 1, 1)
    return sample


def _shared(length: int) -> int:
    return (length + 1) // 2
