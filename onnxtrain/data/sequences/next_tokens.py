"""Targets for a language model: at each position, the label of the next one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxtrain.data.inputs import pieces
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.sequences.tokens import LABELS, Tokens, check_vocabulary, read_padded
from onnxtrain.data.tables import Index, Rows, RowType, Table
from onnxtrain.data.targets import IGNORED, TARGET, UNLABELLED, Coding
from onnxtrain.graph import Array, DType
from onnxtrain.learning.next_token import NEXT_TOKEN

# A batch of "auto" has at most this many tokens, and this many scores.
_TOKENS, _SCORES = 2**11, 2**25


@dataclass(frozen=True)
class _Shifted(Table):
    """Labels that move one position ahead as they are read, so that the scores need not."""

    def take(self, index: Index) -> dict[str, Array]:
        following = self.columns[TARGET][index][:, 1:].astype(np.int32)
        codes = np.full((len(following), following.shape[1] + 1, 1), UNLABELLED, np.int32)
        codes[:, :-1, 0] = np.maximum(following, UNLABELLED)
        return {TARGET: codes}


@dataclass(frozen=True)
class TokenCoding(Coding):
    """The scores at a position are about the next token. y is aligned with X, and may be absent."""

    scheme = NEXT_TOKEN

    def read(self, y: Any, name: str = "y") -> Array:
        return read_padded(y, name, IGNORED)[0]

    def read_for(self, rows: Rows, y: Any, name: str = "y") -> Array:
        """Give the labels, without padding and what would be predicted from it."""
        assert isinstance(rows, Tokens)
        if y is not None and rows.labels is not None:
            raise ValueError(f"X has {LABELS!r}, and {name} is given too. Leave out one of them.")
        if y is None and rows.labels is not None:
            y, name = rows.labels, f"X[{LABELS!r}]"
        if (labels := rows.ids if y is None else self.read(y, name)).shape != rows.ids.shape:
            raise ValueError(
                f"{name} has shape {list(labels.shape)}, but X has {list(rows.ids.shape)}. For "
                f"next_token it is X itself, not shifted, with {IGNORED} for tokens to leave out."
            )
        if y is not None:
            check_vocabulary(name, labels, len(self.order), IGNORED)
        if rows.mask is None:
            return labels
        labels = labels.astype(np.int32)
        labels[:, 1:][~rows.mask[:, :-1]] = IGNORED
        labels[~rows.mask] = IGNORED
        return labels

    def encode(self, y: Array, dtype: DType) -> Table:
        return _Shifted({TARGET: y}, {TARGET: RowType(np.dtype(np.int32), (y.shape[1], 1))})

    def counts(self, y: Array) -> Array:
        return np.concatenate([(piece[:, 1:] != IGNORED).sum(1) for _, piece in pieces(y)])

    def most_rows(self, y: Array) -> int:
        return max(1, min(_TOKENS, _SCORES // len(self.order)) // int(y.shape[1]))

    def score(self, predicted: Array, y: Any, sample_weight: Any) -> float:
        """Compute the share of the labelled tokens that were predicted."""
        require_labels((counts := self.counts(y)).sum(), "X")
        weights = read_sample_weight(sample_weight, len(y))
        right = ((predicted[:, :-1] == y[:, 1:]) & (y[:, 1:] != IGNORED)).sum(1)
        return float(np.average(right, weights=weights) / np.average(counts, weights=weights))


def require_labels(count: float, rows: str) -> None:
    if not count:
        raise ValueError(
            f"There is no token to predict in {rows}. A row needs two tokens or more, and a label "
            f"other than {IGNORED} after its first."
        )
