"""Find a model's embedding of a row, or give it one."""

import math

from onnx import helper

from onnxtrain.graph import Arrays
from onnxtrain.graph.io.editor import Editor, claim, rename
from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.model.onnx.edits.pooling import pool, to_rows_first
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.onnx.prepared import PreparedModel

_NAME = "embedding"
#: That, and the output that sentence-transformers exports.
_USUAL = (_NAME, "sentence_embedding")
# The first and the last of the nodes that are added. Their names may get a number.
_FIRST, _LAST = f"{_NAME}/Cast", f"{_NAME}/LpNormalization"


def with_embedding(
    model: PreparedModel, output: str | None, sample: Arrays
) -> tuple[PreparedModel, str]:
    """Name a tensor with a vector for each row.

    If `output` has one for each position, a copy of the model gets a further output: their mean
    without padding, scaled to length 1.
    """
    if added := added_embedding(model, output):
        return model, added
    output = output or next((name for name in _USUAL if name in model.outputs), None)
    site = Site.find(model, "append", output, sample)
    if not site.positions:
        return model, site.features
    proto, element = copy_model(model.skeleton.proto), to_element_type(site.dtype)
    edit, graph = Editor(proto, _NAME), proto.graph
    x = to_rows_first(site, edit, edit.op("Cast", site.features, to=element))
    unit, name = edit.op("LpNormalization", pool(site, edit, x, site.dtype)), edit.unique(_NAME)
    graph.node[-1].name = claim(_LAST, {node.name for node in graph.node[:-1]})
    names = {unit: name}
    if _NAME not in model.outputs and any(_NAME in node.output for node in graph.node):
        names = {_NAME: name, unit: _NAME}  # PyTorch gives that name to a lookup of tokens.
    rename(graph, names)
    shape = [None, math.prod(site.shape) // math.prod(site.positions)]
    graph.output.append(helper.make_tensor_value_info(names[unit], element, shape))
    return model.edited(proto), names[unit]


def added_embedding(model: PreparedModel, features: str | None = None) -> str | None:
    """Name the output that an earlier fit has added, for these `features` or for any."""
    pooled = None
    for node in model.skeleton.proto.graph.node:
        if node.name.startswith(_FIRST) and pooled is None:
            pooled = node.input[0]
        elif node.name.startswith(_LAST):
            if node.output[0] in model.outputs and features in (None, pooled):
                return str(node.output[0])
            pooled = None
    return None
