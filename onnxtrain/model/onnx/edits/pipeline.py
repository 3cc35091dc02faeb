"""Put the transformers of a scikit-learn pipeline ahead of an ONNX model."""

import numpy as np
import onnx
from sklearn.pipeline import Pipeline

from onnxtrain.data.inputs import Columns, Steps
from onnxtrain.graph import DType
from onnxtrain.graph.io.editor import Editor, rename
from onnxtrain.graph.io.protos import opsets_of, set_opsets, tensor_names
from onnxtrain.graph.schemas import BASE_OPSET, read_type
from onnxtrain.model.sklearn.export import convertible, declare_inputs, record_columns, run_skl2onnx


def prepend(model: onnx.ModelProto, steps: Steps, columns: Columns, dtype: DType) -> None:
    """Have `steps` compute the one input of `model`, in place."""
    graph, versions = model.graph, opsets_of(model)
    standard = any(not node.domain for node in graph.node)
    opset = min(versions.get("", BASE_OPSET), BASE_OPSET) if standard else BASE_OPSET
    pipeline = Pipeline(convertible(steps))
    front = run_skl2onnx(pipeline, declare_inputs([pipeline[0]], columns, dtype), opset=opset)
    set_opsets(model, [*versions.items(), *{**opsets_of(front), "": opset}.items()])
    model.ir_version = max(model.ir_version, front.ir_version, 4)

    stored = {tensor.name for tensor in graph.initializer}
    (entry,) = (info for info in graph.input if info.name not in stored)
    inputs = {info.name: info.name for info in front.graph.input}
    edit = Editor(model, "pipeline", reserved=inputs)
    rename(graph, {n: edit.unique(n) for n in sorted(tensor_names(graph) & {entry.name, *inputs})})
    edit.position = 0
    edit.splice(front.graph, inputs)
    x = edit.op("Cast", front.graph.output[0].name, to=entry.type.tensor_type.elem_type)
    row = (read_type(entry.type)[1] or ())[1:]
    if len(row) != 1 and all(isinstance(size, int) for size in row):
        x = edit.op("Reshape", x, edit.constant(np.array([-1, *row], np.int64), "shape"))
    rename(graph, {x: entry.name})
    del graph.input[:]
    graph.input.extend(front.graph.input)
    record_columns(model, pipeline, columns)
