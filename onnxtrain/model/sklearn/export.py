"""Convert a fitted scikit-learn model with skl2onnx, around the cases that it gets wrong."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import OrdinalEncoder

from onnxtrain.data.inputs import Columns, Steps
from onnxtrain.data.tables import RowType
from onnxtrain.data.text import is_missing
from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.graph import DType
from onnxtrain.graph.io.editor import set_tensor
from onnxtrain.graph.io.protos import all_graphs, set_opsets
from onnxtrain.graph.schemas import BASE_OPSET, to_dtype, to_element_type
from onnxtrain.model.metadata import record_features
from onnxtrain.model.sklearn.converters import CONVERTERS
from onnxtrain.model.sklearn.converters.categories import fuse_imputers, mark_missing, rounded
from onnxtrain.model.sklearn.objectives import MLPS, is_multilabel, split_pipeline, working_steps


def convert(model: Any, columns: Columns, dtype: DType) -> onnx.ModelProto:
    """Convert a fitted model to ONNX. A classifier gives labels, then a tensor of scores."""
    steps, name, predictor = split_pipeline(model)
    steps, predictor = convertible(working_steps(steps)), copy.copy(predictor)
    classes = getattr(predictor, "classes_", np.zeros(1))
    if classes.dtype.kind in "iuf" and np.abs(classes).max() >= 2**31:
        raise UnsupportedModelError("skl2onnx would cut labels this large to 32 bits. Use strings.")
    if not isinstance(predictor, MLPS):
        # skl2onnx fails on the plain 0.0 that `fit_intercept=False` leaves.
        width = len(np.atleast_2d(predictor.coef_))
        predictor.intercept_ = np.broadcast_to(predictor.intercept_, width).copy()
    if len(classes) > 2 and getattr(predictor, "solver", None) == "liblinear":
        predictor.solver = "lbfgs"  # Or skl2onnx would write sigmoids in place of the softmax.
    exponential = getattr(predictor, "out_activation_", None) == "exp"
    if exponential:
        predictor.out_activation_ = "identity"
    options = {}
    if is_classifier(predictor):
        scores_only = type(predictor).__name__.startswith(("RidgeClassifier", "LinearSVC"))
        options[id(predictor)] = {"raw_scores": True} if scores_only else {"zipmap": False}
    whole = Pipeline([*steps, (name, predictor)]) if steps else predictor
    inputs = declare_inputs([step for _, step in steps[:1]], columns, dtype)
    proto = run_skl2onnx(whole, inputs, options)
    if is_classifier(predictor):
        _finish_classifier(proto, predictor)
    else:
        _finish_regressor(proto, predictor, exponential)
    record_columns(proto, whole, columns)
    return proto


def record_columns(proto: onnx.ModelProto, model: Any, columns: Columns) -> None:
    """Say which columns the finished model needs.

    The input of a dropped column gets a default, so that it may be fed or left out. A model with
    one input has no other place for the names of its columns than its metadata.
    """
    graph = proto.graph
    names = [info.name for info in graph.input]
    if names == ["X"]:
        record_features(proto, columns.names or list(getattr(model, "feature_names_in_", ())))
        return
    read = {name for body in all_graphs(graph) for node in body.node for name in node.input}
    for info in graph.input:
        if info.name not in read:
            element = info.type.tensor_type.elem_type
            graph.initializer.add(name=info.name, data_type=element, dims=[0, 1])
    proto.ir_version = max(proto.ir_version, 4)
    needed = [
        column for column, name in zip(columns.names or (), names, strict=True) if name in read
    ]
    record_features(proto, needed if len(needed) == 1 < len(names) else ())


def convertible(steps: Steps) -> Steps:
    """Copy fitted steps, and have those that handle missing values do the same in ONNX."""
    whole = Pipeline(copy.deepcopy(steps))
    parts = list(_parts_of(whole))
    lists = (known for part in parts for known in getattr(part, "categories_", ()))
    categories = {str(category) for known in lists for category in known}
    for part in parts:
        if isinstance(part, Pipeline):
            fuse_imputers(part)
        elif isinstance(part, SimpleImputer):
            if part.indicator_ is not None and len(part.indicator_.features_):
                raise UnsupportedModelError(
                    "skl2onnx would leave out the columns of a SimpleImputer's add_indicator=True. "
                    "Turn it off to export the pipeline."
                )
            mark_missing(part, categories)
        elif isinstance(part, OrdinalEncoder):
            _check_ordinal(part)
    return list(whole.steps)


def _check_ordinal(encoder: OrdinalEncoder) -> None:
    has_nan = any(is_missing(known[-1]) and known[-1] is not None for known in encoder.categories_)
    if has_nan and is_missing(encoder.encoded_missing_value):
        raise UnsupportedModelError(
            "skl2onnx would give an OrdinalEncoder's missing values another code than "
            "scikit-learn does. Set its encoded_missing_value to a whole number."
        )
    for known in encoder.categories_:
        if known.dtype.kind == "f":
            rounded(known, np.float32)  # skl2onnx looks them up in float32.


def _parts_of(step: Any) -> Iterator[Any]:
    """Yield a transformer and all those within it."""
    yield step
    if isinstance(step, FrozenEstimator):
        yield from _parts_of(step.estimator)
    elif isinstance(step, Pipeline | FeatureUnion | ColumnTransformer):
        lists = ("steps", "transformer_list", "transformers_")
        for _, part, *_ in next(getattr(step, name) for name in lists if hasattr(step, name)):
            yield from _parts_of(part)


def run_skl2onnx(
    model: Any,
    inputs: Mapping[str, RowType],
    options: Any = None,
    opset: int = BASE_OPSET,
) -> onnx.ModelProto:
    """Convert a model whose transformers have been through `convertible`."""
    import skl2onnx  # It takes a second to import, and only exporting needs it.

    # A selector around a classifier counts as one, and skl2onnx would give it a ZipMap.
    selectors = {
        id(part): dict[str, Any]() for part in _parts_of(model) if isinstance(part, SelectorMixin)
    }
    try:
        proto: onnx.ModelProto = skl2onnx.convert_sklearn(
            model,
            name=type(model).__name__,
            initial_types=[(name, tensor_type(row)) for name, row in inputs.items()],
            options=selectors | (options or {}),
            target_opset={"": opset, "ai.onnx.ml": 3},
            custom_conversion_functions=CONVERTERS,
        )
    except (RuntimeError, ValueError, TypeError, KeyError, AttributeError, NameError) as error:
        raise UnsupportedModelError(
            f"skl2onnx cannot convert the model: {shortened(error)}"
        ) from error
    if any(node.op_type == "DictVectorizer" for node in proto.graph.node):
        raise UnsupportedModelError("A pipeline that takes dicts cannot be exported. Use a frame.")
    # It lists some domains twice.
    set_opsets(proto, [(entry.domain, entry.version) for entry in proto.opset_import])
    return proto


def tensor_type(row: RowType) -> Any:
    """Give skl2onnx's type for any number of such rows."""
    from skl2onnx.common.data_types import _guess_type_proto

    sizes = [size if isinstance(size, int) else None for size in row.shape or ()]
    return _guess_type_proto(to_element_type(row.dtype), [None, *sizes])


def declare_inputs(readers: Sequence[Any], columns: Columns, dtype: DType) -> dict[str, RowType]:
    """Declare one matrix, unless columns are picked by name or some of them hold text.

    `readers` are the steps that are given the columns. A model with several inputs is listed as
    their types by name.
    """
    types = {"string": np.dtype(object), "int": dtype, "float": dtype}
    picks = any(isinstance(reader, ColumnTransformer | Mapping) for reader in readers)
    if not columns.names or not (picks or "string" in columns.kinds):
        return {"X": RowType(types[columns.kinds[0]], columns.shape)}
    whole = {name for reader in readers for name in _whole_columns(reader, columns.names)}
    return {
        name: RowType(np.dtype(np.int64) if kind == "int" and name in whole else types[kind], (1,))
        for name, kind in zip(columns.names, columns.kinds, strict=True)
    }


def _whole_columns(step: Any, names: list[str]) -> set[str]:
    """List the columns that go straight into an encoder or into an input of integers."""
    while isinstance(step, Pipeline):
        step = step.steps[0][1]
    if isinstance(step, Mapping):
        return {name for name, row in step.items() if row.dtype.kind == "i"}
    if isinstance(step, ColumnTransformer):
        parts = (transformer for _, transformer, _ in step.transformers_)
        return {name for part in parts for name in _whole_columns(part, names)}
    encodes = hasattr(step, "categories_") and not hasattr(step, "imputer_")
    return set(getattr(step, "feature_names_in_", names)) if encodes else set()


def _finish_classifier(proto: onnx.ModelProto, predictor: Any) -> None:
    """Have the labels equal those of `predict`, and declare the outputs' true shapes."""
    graph = proto.graph
    labels, scores = (output.type.tensor_type.shape.dim for output in graph.output)
    scores[-1].dim_value = n_classes = len(predictor.classes_)
    nodes = {node.op_type: node for node in graph.node}
    if isinstance(predictor, SGDClassifier) and n_classes > 2:
        # Clipped or saturated probabilities tie, where the scores do not.
        products = [node.output[0] for node in graph.node if node.op_type == "MatMul"]
        nodes["ArgMax"].input[0] = next(n for n in graph.node if products[-1] in n.input).output[0]
    if is_multilabel(predictor):
        del labels[1:]
        labels.add(dim_value=n_classes)
        if n_classes == 2:
            _keep_two_labels(graph, predictor)
        _threshold_labels(graph, 0.5 if isinstance(predictor, MLPS) else 0)


def _keep_two_labels(graph: onnx.GraphProto, predictor: Any) -> None:
    """skl2onnx takes two labels for two classes, and mirrors their scores."""
    last = next(node for node in graph.node if graph.output[1].name in node.output)
    if isinstance(predictor, MLPS):
        last.CopyFrom(onnx.helper.make_node("Identity", last.input[1:], last.output, last.name))
    elif last.op_type == "LinearClassifier":
        weights = {"coefficients": predictor.coef_, "intercepts": predictor.intercept_}
        for attribute in last.attribute:
            if attribute.name in weights:
                attribute.floats[:] = weights[attribute.name].ravel()
    else:
        product = next(node for node in graph.node if last.input[0] in node.output)
        weights = {product.input[1]: predictor.coef_.T, last.input[1]: predictor.intercept_}
        for tensor in graph.initializer:
            if tensor.name in weights:
                set_tensor(tensor, np.ascontiguousarray(weights[tensor.name], np.float64))


def _threshold_labels(graph: onnx.GraphProto, threshold: float) -> None:
    """skl2onnx's own multilabel output is an ArgMax for some models, and fails in float64."""
    labels, scores = graph.output
    needed, kept = {scores.name}, []
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed.update(node.input)
            node.output[:] = ["unused" if name == labels.name else name for name in node.output]
            kept.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(reversed(kept))
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in needed]:
        graph.initializer.remove(tensor)
    limit = np.array(threshold, to_dtype(scores.type.tensor_type.elem_type))
    graph.initializer.append(onnx.numpy_helper.from_array(limit, "label_threshold"))
    graph.node.add(op_type="Greater", input=[scores.name, "label_threshold"], output=["likely"])
    to = labels.type.tensor_type.elem_type
    graph.node.append(onnx.helper.make_node("Cast", ["likely"], [labels.name], to=to))


def _finish_regressor(proto: onnx.ModelProto, predictor: Any, exponential: bool) -> None:
    """Give the output a column for each target, which skl2onnx flattens, and any final Exp."""
    graph = proto.graph
    output = graph.output[0]
    width = predictor.n_outputs_ if isinstance(predictor, MLPS) else len(predictor.intercept_)
    last = next(node for node in graph.node if output.name in node.output)
    if last.op_type == "Reshape" and width > 1:
        shape = onnx.numpy_helper.from_array(np.array([-1, width], np.int64), "output_shape")
        unused = last.input[1]
        last.input[1] = shape.name
        graph.initializer.append(shape)
        if not any(unused in node.input for node in graph.node):
            graph.initializer.remove(next(t for t in graph.initializer if t.name == unused))
    output.type.tensor_type.shape.dim[-1].dim_value = width
    if exponential:
        last.output[0] = "log_mean"
        graph.node.append(onnx.helper.make_node("Exp", ["log_mean"], [output.name], name="Exp"))
