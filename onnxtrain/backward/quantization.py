"""How the backward pass treats codes: the integers that stand for floats."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxtrain.backward.activity import like_the_first, may_be_float
from onnxtrain.backward.registry import NoGradientError
from onnxtrain.graph import ABSENT, Builder, Op, Value
from onnxtrain.graph.control import after
from onnxtrain.graph.importer.domains.quantized.codes import as_floats
from onnxtrain.graph.importer.domains.quantized.layers import DEQUANTIZE
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import look_past

_REARRANGE = (*RESHAPES, "Transpose")


def stand_in(g: Builder, x: Value) -> Value:
    """`x` in the type of its gradient."""
    return x if may_be_float(x) else as_floats(g, x)


def float_twin(g: Builder, op: Op, sources: Collection[int]) -> Op:
    """An ordinary operator on codes, such as MaxPool, as if the inputs at `sources` were floats."""
    schema = g.schema(op.kind)
    codes = [index for index in sources if not may_be_float(op.inputs[index])]
    if schema is None or not all(schema.accepts(index, np.dtype(np.float32)) for index in codes):
        raise NoGradientError("it needs whole numbers, such as indices, and these vary")
    types = {schema.type_variable(index) for index in codes}
    inputs = (
        stand_in(g, x) if x is not ABSENT and schema.type_variable(index) in types else x
        for index, x in enumerate(op.inputs)
    )
    outputs = (stand_in(g, y) if y in like_the_first(op) else y for y in op.outputs)
    return replace(op, inputs=tuple(inputs), outputs=tuple(outputs))


def dequantized_after(g: Builder, x: Value, event: Value) -> Value:
    """`x`, dequantized again if it comes from codes, so that only those are kept until `event`."""
    if x.op is None or not look_past(x, *_REARRANGE).made_by(*DEQUANTIZE):
        return x
    inputs = list(x.op.inputs)
    if x.op.kind in DEQUANTIZE:
        inputs[1] = after(g, inputs[1], event)
    else:
        inputs[0] = dequantized_after(g, inputs[0], event)
    return g.typed(x.op.kind, inputs, x.op.attributes, [x])[0]
