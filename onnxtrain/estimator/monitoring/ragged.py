"""Predict for a loader's batches as for one table, although their shapes differ."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrain.data.loaders import count_rows
from onnxtrain.data.sequences.frames import SequenceCoding
from onnxtrain.data.sequences.next_tokens import TokenCoding
from onnxtrain.estimator.monitoring.rows import Ragged, batches_in, joined
from onnxtrain.estimator.outputs.output import Output, is_paired
from onnxtrain.estimator.outputs.predictions import Predictions
from onnxtrain.graph import Array


class RaggedPredictions(Predictions):
    """Predictions that also take the `Ragged` rows which a scorer is given."""

    def _apply(
        self, output: Output, convert: Callable[[Array], Array], X: Any, labels: bool = False
    ) -> Any:
        apply = super()._apply
        if (batches := batches_in(X)) is None:
            return apply(output, convert, X, labels)
        results = [apply(output, convert, batch, labels) for batch in batches]
        return joined(results, labels and output.coding.by_index)

    def _pairs(self, output: Output, X: Any, y: Any) -> tuple[Array, Array]:
        if batches_in(X) is None and batches_in(y) is None:
            return super()._pairs(output, X, y)
        rows, partners = (self._apply(output, np.asarray, side) for side in (X, y))
        return rows.reshape(len(rows), -1), partners.reshape(len(partners), -1)

    def _score(self, sample_weight: Any, output: Output, X: Any, y: Any) -> float:
        if isinstance(y, Ragged) and not (is_paired(output.loss) or output.coding.own_shape):
            raise _refusal("score")
        return super()._score(sample_weight, output, X, y)

    def _losses(self, output: Output, X: Any, y: Any) -> Array:
        losses, coding = super()._losses, output.coding
        pads = isinstance(coding, TokenCoding)  # It takes rows of any lengths.
        if (batches := batches_in(X)) is None or is_paired(output.loss) or pads:
            return losses(output, X, y)
        if coding.by_index and coding.rank > 1 and not isinstance(coding, SequenceCoding):
            raise _refusal("losses")  # The padded labels no longer fit their batches.
        edges = itertools.pairwise(itertools.accumulate(map(count_rows, batches), initial=0))
        ys = (None if y is None else y[start:stop] for start, stop in edges)
        return np.concatenate([losses(output, *pair) for pair in zip(batches, ys, strict=True)])


def _refusal(method: str) -> ValueError:
    return ValueError(
        f"{method} cannot take these batches at once, since their shapes differ. Compare "
        "predict(X) with y row by row, or pad the batches to one shape."
    )
