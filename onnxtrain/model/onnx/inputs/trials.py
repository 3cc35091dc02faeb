"""Try a model's graph under a layout, without any data."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Arrays, Builder, Tensors, Value
from onnxtrain.graph.rows import COUNTS, RowMap, Traced, track_rows
from onnxtrain.model.onnx.inputs.layouts import APART, LOST, MIXED, MOVED, Layout
from onnxtrain.model.onnx.inputs.reshapes import free_reshapes


def likely_lengths(graph: ir.Graph, arrays: Arrays) -> list[int]:
    """List sizes to try for the free axes of a row. The graph may have one baked in."""
    requests = (node.inputs[1] for node in graph if node.op_type == "Reshape")
    known = (ir.convenience.get_const_tensor(request) for request in requests if request)
    baked = {int(n) for tensor in known if tensor is not None for n in tensor.numpy().flat}
    widths = {size for array in arrays.values() for size in array.shape[:2]}
    own = sorted(n for n in baked if n > 0)[:8] + sorted(widths)[:8]
    return list(dict.fromkeys([64, 224, 512, 16000, *own, *range(2, 9)]))


def judge(
    graph: ir.Graph, trace: Callable[..., Tensors], lengths: Sequence[int], layout: Layout
) -> tuple[float, int]:
    """Tell how the outputs would fare on average, and how many operators would mix the rows."""
    size, shapes = layout.fixed_size, (spec.shape or () for spec in layout.declared.values())
    n_free = sum(isinstance(n, str) for shape in shapes for n in shape)
    free = n_free > sum(isinstance(n, str) for n in layout.sizes.values())

    def trace_on(length: int, n_rows: int) -> Traced:
        inputs = layout.declare(g := Builder(), n_rows, length)
        hook = free_reshapes(g, graph, inputs, size, n_rows) if size and size != n_rows else None
        tensors = trace(g, inputs, hook=hook)
        axes = {inputs[name]: axis for name, axis in layout.axes.items()}
        return axes, [tensors[y.name or ""] for y in graph.outputs]

    def mark(counts: Sequence[int]) -> tuple[float, int]:
        for length in lengths if free else [0]:
            with contextlib.suppress(ValueError, UnsupportedModelError):
                rows = track_rows(partial(trace_on, length), counts)
                marks = [_fare(rows, y, layout) for y in rows.outputs]
                return statistics.mean(marks), len(rows.crossings)
        return math.inf, 0

    if (found := mark(COUNTS))[0] == APART or size == 1:
        return found
    # A graph that does not take many rows may still keep its own apart. It may not declare those.
    few = [size] if size else [] if free or found[0] < math.inf else [5, 4, 3, 2]
    return min([found, *(mark([count]) for count in few)])


def _fare(rows: RowMap, output: Value, layout: Layout) -> float:
    if (place := rows.axis(output)) is None:
        return MIXED if rows.n_rows in (output.shape or ()) else LOST
    if rows.mixing(output):
        return MIXED
    return APART if place.axis in (0, *layout.axes.values()) else MOVED
