"""Find the tensors that a language model's exporter has stored twice."""

import numpy as np
import onnx_ir as ir

from onnxtrain.graph import Array
from onnxtrain.graph.importer.model import ImportedModel

_ROWS_AT_ONCE = 256


def find_ties(model: ImportedModel) -> dict[str, str]:
    """Give the name of the embedding for that of each copy of it, such as the output layer's."""
    ties: dict[str, str] = {}
    lookups = (node for node in model.model.graph.all_nodes() if node.op_type == "Gather")
    matrices = {name: x for name, x in model.arrays.items() if x.ndim == 2}
    for table in dict.fromkeys(_stored_name(node.inputs[0]) for node in lookups):
        if table not in matrices or table in ties or _is_blank(array := matrices[table]):
            continue
        for name, other in matrices.items():
            if name != table and (_equal(array, other) or _equal(array, other.T)):
                ties[name] = table
    return ties


def _stored_name(value: ir.Value | None) -> str:
    while (
        value and (node := value.producer()) and node.op_type in ("Transpose", "Identity", "Cast")
    ):
        value = node.inputs[0]
    return (value and value.name) or ""


def _is_blank(array: Array) -> bool:
    return bool(array.min() == array.max())


def _equal(a: Array, b: Array) -> bool:
    """Compare piece by piece, which stops early and takes no memory."""
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(a), _ROWS_AT_ONCE))
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and all(np.array_equal(a[part], b[part]) for part in parts)
