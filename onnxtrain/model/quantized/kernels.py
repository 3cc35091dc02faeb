"""Keep a quantized model's fused nodes on their own kernels, where no gradient is needed.

A formula differs from its kernel in the last bit. Each quantizer after it then rounds some numbers
the other way, and over a few layers that grows to several percent of the result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.graph import Builder, Value
from onnxtrain.graph.importer.domains import FUSED, lower
from onnxtrain.graph.schemas import make_kind
from onnxtrain.graph.values import is_float


def build_kernel(
    g: Builder, node: ir.Node, inputs: list[Value], attributes: dict[str, Any]
) -> Sequence[Value] | None:
    """Add a fused node as it is, with the types of its formula. Give None for any other."""
    if any(is_float(x.dtype) and x.dtype != np.float32 for x in inputs):
        return None
    kind = make_kind(node.domain, node.op_type)
    count = max((i + 1 for i, value in enumerate(node.outputs) if value.name), default=1)
    like = lower(g, kind, inputs, attributes, FUSED, count)
    return like and g.typed(kind, inputs, attributes, like[:count])
