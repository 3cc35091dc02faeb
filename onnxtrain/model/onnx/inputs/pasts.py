"""Find the inputs in which a decoder takes the keys and values of earlier tokens.

Training gives it whole texts, so those are empty.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx_ir as ir

from onnxtrain.data.tables import RowType
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import ABSENT, Builder, Dim, Tensors, Value

#: The input by which a merged decoder chooses between its graphs with a past and without.
USE_CACHE = "use_cache_branch"
_PAST = re.compile(r"past($|[_.])")
# With three axes the name must tell: a time series has `past_values` too.
_SURELY_PAST = re.compile(r"past[_.\d]*|.*key.*")
# An empty past would leave such attention with nothing to read, but in a merged decoder.
_CROSS = re.compile(r"encoder|cross")
_LENGTH = re.compile(r"seq|len|past", re.IGNORECASE)


def find_pasts(
    declared: Mapping[str, RowType], given: Collection[str], trace: Callable[..., Tensors]
) -> dict[str, tuple[int, ...]]:
    """Give the shape for one row of each past that is not `given`."""
    shapes = {
        name: shape
        for name, x in declared.items()
        if _PAST.match(name) and name not in given and x.dtype.kind == "f"
        if len(x.shape or ()) > 3 or _SURELY_PAST.fullmatch(name)
        if (USE_CACHE in declared or not _CROSS.search(name)) and (shape := _emptied(x.shape or ()))
    }
    if not all(isinstance(n, int) for shape in shapes.values() for n in shape):
        _complete(shapes, declared, trace)
    for name, shape in shapes.items():
        if unknown := [n for n in shape if isinstance(n, str)]:
            raise UnsupportedModelError(
                f"The model's input {name!r} is left empty, but the graph does not show its size "
                f"{unknown[0]!r}. Declare that size as a number in the file."
            )
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def refuse_windowed_cache(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if node.attributes.get_int("sliding_window_cache", 0):
            raise UnsupportedModelError(
                f"{node.op_type} node {node.name!r} has sliding_window_cache=1, and so takes no "
                "empty past. Export the model with onnxruntime-genai's extra option "
                "windowed_kv_cache=false."
            )


def past_sizes(shape: tuple[int, ...], rows: Any) -> list[Any]:
    """Give the shape of a past for a number of rows, which may be a value in a graph."""
    return [rows * n if axis == _row_axis(shape) else n for axis, n in enumerate(shape)]


def _row_axis(shape: Collection[Dim]) -> int:
    """With five axes, the first has the keys and the values."""
    return int(len(shape) == 5)


def _emptied(declared: tuple[Dim, ...]) -> list[Dim] | None:
    """Give the shape for one row and no tokens, or None if the number of tokens is fixed."""
    shape, rows = list(declared), _row_axis(declared)
    free = [axis for axis, n in enumerate(shape) if isinstance(n, str) and axis != rows]
    named = [axis for axis in free if _LENGTH.search(str(shape[axis]))]
    if len(shape) < 3 or (length := named[0] if named else len(shape) - 2) not in free:
        return None
    shape[length] = 0
    if "head" not in str(shape[rows]):  # Bloom and Falcon join the heads to the rows.
        shape[rows] = 1
    return shape


def _complete(
    shapes: dict[str, list[Dim]], declared: Mapping[str, RowType], trace: Callable[..., Tensors]
) -> None:
    """Take the sizes that are only named from the keys and values that each past is joined to."""
    g = Builder()
    inputs = {
        name: g.input(name, x.dtype, shapes.get(name) or _one_row(x))
        for name, x in declared.items()
    }

    def learn(node: ir.Node, operands: list[Value], attributes: dict[str, Any]) -> None:
        for index, x in enumerate(operands):
            unknown = x.name in shapes and x is inputs[x.name] and x.static_shape is None
            if unknown and (new := _new_part(node.op_type, operands, attributes)):
                pairs = zip(x.dims, new, strict=True)
                shapes[x.name] = [own if isinstance(own, int) else n for own, n in pairs]
                operands[index] = g.input("", x.dtype, shapes[x.name])

    with contextlib.suppress(ValueError, UnsupportedModelError):  # What is missing is named later.
        trace(g, inputs, hook=learn)


def _one_row(x: RowType) -> list[Dim] | None:
    if x.shape is None:
        return None
    return [n if isinstance(n, int) else 2 if axis else 1 for axis, n in enumerate(x.shape)]


def _new_part(op_type: str, x: list[Value], attributes: dict[str, Any]) -> tuple[Dim, ...] | None:
    """Give the shape of the keys or values that a node appends to its past."""
    if op_type == "Concat":
        return x[-1].shape
    if op_type not in ("GroupQueryAttention", "MultiHeadAttention") or x[0].rank != 3:
        return None
    heads = attributes["num_heads"]
    shared = attributes.get("kv_num_heads", heads)
    in_query = heads + 2 * shared if x[1] is ABSENT else heads
    return (1, shared, 0, width // in_query) if isinstance(width := x[0].dims[2], int) else None
