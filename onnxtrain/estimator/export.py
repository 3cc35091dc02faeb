"""Export a whole pipeline that ends in one of our estimators."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from sklearn.pipeline import Pipeline

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.features import check_names
from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer
from onnxtrain.graph.importer.trace import default_opset
from onnxtrain.graph.io.protos import from_ir, to_ir
from onnxtrain.graph.schemas import BASE_OPSET
from onnxtrain.model.editing import Editor
from onnxtrain.model.sklearn.export import Columns, convert, run_skl2onnx
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.source import SklearnSource


def to_onnx(pipeline: Any, X: Any) -> onnx.ModelProto:
    """Convert a fitted pipeline that ends in one of our estimators, transformers included.

    Parameters
    ----------
    pipeline : Pipeline or estimator
        It may also be a fitted search, whose best estimator is then converted.
    X : array or frame
        Some rows, which give the model's inputs their names and types.

    Returns
    -------
    onnx.ModelProto
        It has one input, or one for each column of a frame whose columns are picked by name or
        hold text.
    """
    steps, name, estimator = split_pipeline(getattr(pipeline, "best_estimator_", pipeline))
    if not isinstance(estimator, OrtGradientForwardBackwardOptimizer):
        raise TypeError(
            f"The pipeline ends in {type(estimator).__name__}, not in an estimator of onnxtrain. "
            "Convert it with skl2onnx."
        )
    source = estimator._state.source
    steps = working_steps(steps)
    if not steps:
        return estimator.get_trained_onnx()
    check_names(steps[0][1], Columns.of(X).names)
    if isinstance(source, SklearnSource):
        whole = Pipeline([*steps, (name, estimator.get_trained_sklearn())])
        return convert(whole, Columns.of(X), source.dtype)
    if len(source.inputs) > 1:
        raise UnsupportedModelError("A pipeline cannot feed a model with several inputs.")
    trained = estimator.get_trained_onnx()
    model = to_ir(trained)
    opset = (
        min(default_opset(model), BASE_OPSET)
        if any(not n.domain for n in model.graph)
        else BASE_OPSET
    )
    front = ir.from_proto(run_skl2onnx(Pipeline(steps), Columns.of(X), source.dtype, opset=opset))
    _prepend(front, model, opset)
    return from_ir(model, trained)


def _prepend(front: ir.Model, model: ir.Model, opset: int) -> None:
    """Have `front` compute the one input of `model`."""
    graph = model.graph
    (entry,) = (value for value in graph.inputs if value.const_value is None)
    for domain, version in {**front.opset_imports, "": opset}.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, 1))
    model.ir_version = max(model.ir_version, front.ir_version, 4)
    edit = Editor(model, "pipeline", before=graph[0])
    x = edit.op("Cast", front.graph.outputs.pop(), to=entry.dtype)
    first = x.producer()
    row = list(entry.shape or ())[1:]
    if len(row) != 1 and all(isinstance(size, int) for size in row):
        x = edit.op("Reshape", x, edit.constant(np.array([-1, *row], np.int64), "shape"))
    entry.replace_all_uses_with(x)
    inputs, nodes, constants = (
        list(front.graph.inputs),
        list(front.graph),
        list(front.graph.initializers.values()),
    )
    front.graph.inputs.clear()
    front.graph.initializers.clear()
    front.graph.remove(nodes)
    for value in (*constants, *(output for node in nodes for output in node.outputs)):
        value.name = edit.unique(f"pipeline/{value.name}")
    for value in constants:
        graph.register_initializer(value)
    graph.insert_before(first or graph[0], nodes)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    NameFixPass()(model)
