"""Convert a fitted scikit-learn model with skl2onnx, around the cases that it gets wrong."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from onnxtrain.data.inputs import Columns, Steps
from onnxtrain.data.text import is_missing
from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.graph import Array, DType
from onnxtrain.graph.io.protos import set_opsets
from onnxtrain.graph.schemas import BASE_OPSET, to_dtype
from onnxtrain.model.metadata import record_features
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
    proto = run_skl2onnx(whole, columns, dtype, options)
    if is_classifier(predictor):
        _finish_classifier(proto, predictor)
    else:
        _finish_regressor(proto, predictor, exponential)
    record_columns(proto, whole, columns)
    return proto


def record_columns(proto: onnx.ModelProto, model: Any, columns: Columns) -> None:
    """Note the names of the columns, which a model that takes one matrix has no other place for."""
    fitted_on = list(getattr(model, "feature_names_in_", ()))
    is_matrix = [info.name for info in proto.graph.input] == ["X"]
    record_features(proto, (columns.names or fitted_on) if is_matrix else ())


def convertible(steps: Steps) -> Steps:
    """Copy fitted steps, and have those that handle missing values do the same in ONNX."""
    steps = copy.deepcopy(steps)
    for step in _transformers_in(Pipeline(steps)):
        if isinstance(step, SimpleImputer):
            if step.indicator_ is not None and len(step.indicator_.features_):
                raise UnsupportedModelError(
                    "skl2onnx would leave out the columns of a SimpleImputer's add_indicator=True. "
                    "Turn it off to export the pipeline."
                )
            if is_missing(step.missing_values) and _has_text(step.statistics_):
                # Strings have no NaN, so it gets the name that skl2onnx gives it in an encoder.
                step.missing_values = "nan"
        elif isinstance(step, OneHotEncoder):
            # NaN is not equal to itself, so skl2onnx would also list it as infrequent.
            for known in filter(_has_text, step.categories_):
                known[:] = [str(category) for category in known]
        elif isinstance(step, OrdinalEncoder) and _leaves_gaps(step):
            raise UnsupportedModelError(
                "skl2onnx would give an OrdinalEncoder's missing values another code than "
                "scikit-learn does. Set its encoded_missing_value to a whole number."
            )
    return steps


def _has_text(values: Array) -> bool:
    return any(isinstance(value, str) for value in values)


def _leaves_gaps(encoder: OrdinalEncoder) -> bool:
    has_nan = any(is_missing(known[-1]) and known[-1] is not None for known in encoder.categories_)
    return has_nan and is_missing(encoder.encoded_missing_value)


def _transformers_in(step: Any) -> Iterator[Any]:
    if isinstance(step, FrozenEstimator):
        yield from _transformers_in(step.estimator)
    elif isinstance(step, Pipeline | FeatureUnion | ColumnTransformer):
        lists = ("steps", "transformer_list", "transformers_")
        for _, part, *_ in next(getattr(step, name) for name in lists if hasattr(step, name)):
            yield from _transformers_in(part)
    else:
        yield step


def run_skl2onnx(
    model: Any, columns: Columns, dtype: DType, options: Any = None, opset: int = BASE_OPSET
) -> onnx.ModelProto:
    import skl2onnx  # It takes a second to import, and only exporting needs it.

    try:
        proto: onnx.ModelProto = skl2onnx.convert_sklearn(
            model,
            name=type(model).__name__,
            initial_types=_initial_types(model, columns, dtype),
            options=options,
            target_opset={"": opset, "ai.onnx.ml": 3},
        )
    except (RuntimeError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UnsupportedModelError(
            f"skl2onnx cannot convert the model: {shortened(error)}"
        ) from error
    if any(node.op_type == "DictVectorizer" for node in proto.graph.node):
        raise UnsupportedModelError("A pipeline that takes dicts cannot be exported. Use a frame.")
    # It lists some domains twice.
    set_opsets(proto, [(entry.domain, entry.version) for entry in proto.opset_import])
    return proto


def _initial_types(model: Any, columns: Columns, dtype: DType) -> Steps:
    """Declare one matrix, unless the model picks columns by name or some of them hold text."""
    from skl2onnx.common import data_types

    number = data_types.DoubleTensorType if dtype == np.float64 else data_types.FloatTensorType
    types = {"string": data_types.StringTensorType, "int": number, "float": number}
    first = model.steps[0][1] if isinstance(model, Pipeline) else model
    if columns.names and (isinstance(first, ColumnTransformer) or "string" in columns.kinds):
        categorical = _categorical_columns(first, columns.names)
        found = []
        for name, kind in zip(columns.names, columns.kinds, strict=True):
            whole = kind == "int" and name in categorical
            found.append((name, (data_types.Int64TensorType if whole else types[kind])([None, 1])))
        return found
    return [("X", types[columns.kinds[0]]([None, *columns.shape]))]


def _categorical_columns(step: Any, names: list[str]) -> set[str]:
    """List the columns that go straight into an encoder, which in ONNX takes no floats."""
    while isinstance(step, Pipeline):
        step = step.steps[0][1]
    if isinstance(step, ColumnTransformer):
        parts = (transformer for _, transformer, _ in step.transformers_)
        return {name for part in parts for name in _categorical_columns(part, names)}
    return set(getattr(step, "feature_names_in_", names)) if hasattr(step, "categories_") else set()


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
        _threshold_labels(graph, 0.5 if isinstance(predictor, MLPS) else 0)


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
