"""Find what release 0.1.0 misread of a file, for the pickles that it wrote."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.graph import Builder
from onnxtrain.graph.rows import COUNTS, Mixing, Traced, track_rows
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.endings.probabilities import holds_probabilities


def review_format_1(batching: Batching, types: Mapping[str, RowType], as_scores: bool) -> list[str]:
    """List the warnings for a fit by release 0.1.0, which misread some files."""
    model, faults = batching.model, []
    if (mixing := _trace_mixing(batching, types)) and mixing.known:
        faults.append(f"overlooked that {mixing}")
    if as_scores and holds_probabilities(model.tensor(batching.scores)):
        faults.append(f"took the probabilities in {batching.scores!r} for scores")
    return [
        f"This estimator was fitted by onnxtrain 0.1.0, which {fault}. It predicts as it did then, "
        "and not as its saved file does. Fit it again, with warm_start=False."
        for fault in faults
    ]


def _trace_mixing(batching: Batching, types: Mapping[str, RowType]) -> Mixing | None:
    """Find where the file itself mixes rows, from its operators alone."""
    if batching.model.declared_batch or batching.size > 1:
        counts = [batching.size] if batching.method == "chunked" else COUNTS
    else:
        batching, counts = replace(batching, method="plain"), COUNTS

    def trace(n_rows: int) -> Traced:
        inputs, _ = BatchShape(n_rows, types).declare(g := Builder())
        tensors = batching.tensors(g, inputs, {}, None)
        return dict.fromkeys(inputs.values(), 0), [tensors[batching.scores]]

    with contextlib.suppress(ValueError):
        if counts != [1]:
            rows = track_rows(trace, counts)
            return rows.mixing(*rows.outputs)
    return None
