"""Find the tensors that a language model's exporter has stored twice."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnxtrain.data.tables import slices
from onnxtrain.graph import Array
from onnxtrain.model.onnx.inputs.pasts import USE_CACHE
from onnxtrain.model.onnx.prepared import PreparedModel

_ROWS_AT_ONCE = 256
_PASSED_ON = ("Transpose", "Identity", "Cast")


def find_ties(model: PreparedModel, embeddings: bool = True) -> dict[str, str]:
    """Give the name of the original for that of each copy: in the other graph, or of a table."""
    ties = dict(_branch_copies(model))
    if not embeddings:
        return ties
    lookups = (node for node in model.model.graph.all_nodes() if node.op_type == "Gather")
    matrices = {name: x for name, x in model.arrays.items() if x.ndim == 2 and name not in ties}
    for table in dict.fromkeys(_stored_name(node.inputs[0]) for node in lookups):
        if table not in matrices or table in ties:
            continue
        array = matrices.pop(table)
        equal = [name for name, x in matrices.items() if _equal(array, x) or _equal(array, x.T)]
        if equal and array.min() < array.max():  # Blank tables are equal by chance.
            ties |= dict.fromkeys(equal, table)
    return {copy: ties.get(name, name) for copy, name in ties.items()}


def left_behind(model: PreparedModel, weights: Iterable[str]) -> list[str]:
    """Name the weights that only one graph of a merged decoder would follow."""
    stale: set[str] = set()
    for taken, other in _branches(model):
        followed = {model.ties.get(name, name) for name in other}
        stale |= {model.ties.get(name, name) for name in taken} - followed
    return [name for name in weights if name in stale]


def _branch_copies(model: PreparedModel) -> Iterator[tuple[str, str]]:
    """Pair a merged decoder's two copies of each weight. Equal ones come in the same order."""
    for taken, other in _branches(model):
        spare = [name for name in taken if name not in other and name in model.arrays]
        for copy in (name for name in other if name not in taken and name in model.arrays):
            equal = (name for name in spare if _equal(model.arrays[name], model.arrays[copy]))
            if (name := next(equal, None)) is not None:
                spare.remove(name)
                yield copy, name


def _branches(model: PreparedModel) -> Iterator[tuple[list[str], list[str]]]:
    """List the tensors that each graph of a merged decoder reads: first the one that runs."""

    def reads(graph: ir.Graph) -> list[str]:
        read = (x for node in graph.all_nodes() for x in node.inputs if x is not None)
        stored = ((x.name or "", model.arrays.get(x.name or "", x.const_value)) for x in read)
        return [*dict.fromkeys(name for name, x in stored if x is not None and x.size > 1)]

    for node in model.model.graph if USE_CACHE in model.constants else ():
        if node.op_type == "If" and _stored_name(node.inputs[0]) == USE_CACHE:
            then, otherwise = (
                reads(node.attributes[f"{n}_branch"].value) for n in ("then", "else")
            )
            yield (then, otherwise) if model.constants[USE_CACHE].item() else (otherwise, then)


def _stored_name(value: ir.Value | None) -> str:
    while value is not None and (node := value.producer()) and node.op_type in _PASSED_ON:
        value = node.inputs[0]
    return "" if value is None else value.name or ""


def _equal(a: Array, b: Array) -> bool:
    """Compare piece by piece, which stops early and takes no memory."""
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and all(np.array_equal(a[at], b[at]) for at in slices(len(a), _ROWS_AT_ONCE))
