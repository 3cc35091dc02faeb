"""Find a model's embedding of a row, or give it one."""

import math

from onnx import helper

from onnxtrain.graph import Arrays
from onnxtrain.graph.io.editor import Editor, rename
from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.model.onnx.edits.pooling import pool, to_rows_first
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.onnx.prepared import PreparedModel

#: The name of the output that is added, and that which sentence-transformers exports.
_NAMES = ("embedding", "sentence_embedding")


def with_embedding(
    model: PreparedModel, output: str | None, sample: Arrays
) -> tuple[PreparedModel, str]:
    """Name a tensor with a vector for each row.

    If `output` has one for each position, a copy of the model gets a further output: their mean
    without padding, scaled to length 1.
    """
    output = output or next((name for name in _NAMES if name in model.outputs), None)
    site = Site.find(model, "append", output, sample)
    if not site.positions:
        return model, site.features
    proto = copy_model(model.skeleton.proto)
    edit, dtype = Editor(proto, _NAMES[0]), site.dtype
    x = to_rows_first(site, edit, edit.op("Cast", site.features, to=to_element_type(dtype)))
    unit, name = edit.op("LpNormalization", pool(site, edit, x, dtype)), edit.unique(_NAMES[0])
    rename(proto.graph, {unit: name})
    shape = [None, math.prod(site.shape) // math.prod(site.positions)]
    proto.graph.output.append(helper.make_tensor_value_info(name, to_element_type(dtype), shape))
    return model.edited(proto), name
