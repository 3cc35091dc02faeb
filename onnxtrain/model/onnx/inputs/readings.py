"""Let the data settle the axis of rows, where a file leaves it in doubt."""

import contextlib
from dataclasses import replace
from typing import Any

from onnxtrain.data.inputs import InputSchema, RowShapeError, read_inputs
from onnxtrain.data.tables import Rows
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.model.onnx.inputs.layouts import rank
from onnxtrain.model.onnx.original import Original, sample_for
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.runtime import ExecutionError


def read_rows(model: PreparedModel, schema: InputSchema, X: Any) -> tuple[PreparedModel, Rows]:
    """Match `X` to a model's inputs, under the likeliest layout in which the file accepts it."""

    def read(reading: PreparedModel) -> tuple[PreparedModel, Rows]:
        return reading, read_inputs(schema, X, reading.inputs, reading.allows_nan, reset=True)

    with contextlib.suppress(RowShapeError):
        if model.layout.certain:
            return read(model)
    fitting = []
    for reading in (model, *model.other_readings()):
        with contextlib.suppress(RowShapeError, ExecutionError):
            sample = sample_for(*(found := read(reading)))
            Original(reading, reading.skeleton.proto.graph.output[0].name).observe(sample)
            # Real sizes make for a better trial than made-up ones.
            tried = rank(reading.judge, reading.layout.with_rows(found[1].types))
            reading.layout = replace(reading.layout, rank=tried.rank)
            fitting.append(found)
    if not fitting:
        return read(model)
    fitting.sort(key=lambda found: found[0].layout.rank)
    first, *others = (reading.layout for reading, _ in fitting)
    if others and others[0].rank == first.rank and first.is_moved:
        name = next(name for name, axis in first.axes.items() if others[0].axes[name] != axis)
        raise UnsupportedModelError(
            f"The file's input {name!r} could have its rows on axis {first.axes[name]} or "
            f"{others[0].axes[name]}. Export it with a dynamic axis named 'batch' for them."
        )
    fitting[0][0].layout = replace(first, certain=not others or not first.is_moved)
    return fitting[0]
