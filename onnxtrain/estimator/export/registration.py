"""Convert our estimators, and meta-estimators that hold them, within a conversion by skl2onnx."""

from functools import cache
from typing import Any

import onnx
import skl2onnx
from skl2onnx.common import _registration as tables
from sklearn.base import is_classifier

from onnxtrain.data.tables import RowType
from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.estimator.export.composition import Composer, ours_in, precision_of
from onnxtrain.estimator.export.wrappers import FORMULAS
from onnxtrain.graph import Builder, to_model
from onnxtrain.graph.io.editor import rename
from onnxtrain.graph.io.protos import all_graphs, opsets_of, own_names
from onnxtrain.graph.schemas import read_type
from onnxtrain.model.sklearn.export import tensor_type

_OPTIONS = {
    "nocl": [True, False],
    "output_class_labels": [False, True],
    "raw_scores": [True, False],
    "zipmap": [True, False, "columns"],
}


def register(kind: type) -> None:
    """Have skl2onnx convert one of our classes."""
    _add(kind)
    _take_over_wrappers()


def _add(kind: type) -> None:
    alias = f"OnnxTrain{kind.__name__}"
    skl2onnx.update_registered_converter(
        kind, alias, _leave_shapes, _convert, parser=_parse, options=_OPTIONS
    )


@cache
def _take_over_wrappers() -> None:
    for kind in FORMULAS:
        try:
            _take_over(skl2onnx.get_model_alias(kind))
        except RuntimeError:  # It has no converter.
            _add(kind)


def _take_over(alias: str) -> None:
    """Use our formula for a meta-estimator that holds one of ours. Any other stays skl2onnx's."""
    convert, find_shapes = tables.get_converter(alias), tables.get_shape_calculator(alias)

    def either_shapes(operator: Any) -> None:
        (_leave_shapes if _is_for_us(operator.raw_operator) else find_shapes)(operator)

    def either(scope: Any, operator: Any, container: Any) -> None:
        (_convert if _is_for_us(operator.raw_operator) else convert)(scope, operator, container)

    tables.register_shape_calculator(alias, either_shapes, overwrite=True)
    tables.register_converter(alias, either, overwrite=True, options=convert.get_allowed_options())


def _is_for_us(model: Any) -> bool:
    return type(model) in FORMULAS and any(True for _ in ours_in(model))


def _parse(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    """Only a fit may tell whether an estimator classifies, and skl2onnx goes by its class."""
    from skl2onnx._parse import _parse_sklearn_classifier, _parse_sklearn_simple_model

    parse = _parse_sklearn_classifier if is_classifier(model) else _parse_sklearn_simple_model
    return parse(scope, model, inputs, custom_parsers)


def _leave_shapes(operator: Any) -> None:
    """`_convert` gives the outputs their types, and runs before anything reads them."""


def _convert(scope: Any, operator: Any, container: Any) -> None:
    g, x = Builder(), {}
    for variable in operator.inputs:
        dtype, shape = read_type(variable.type.to_onnx_type())
        sizes = (size if isinstance(size, int) else None for size in (shape or (None, None))[1:])
        x[variable.raw_name] = g.input(variable.raw_name, dtype, ["rows", *sizes])
    composer = Composer(g, precision_of(value.dtype for value in x.values()))
    model = operator.raw_operator
    options = container.get_options(model)
    if options.get("nocl"):
        raise UnsupportedModelError("The option nocl is not supported with onnxtrain's estimators.")
    results = composer.outputs(model, x, options.get("raw_scores", False))
    for variable, value in zip(operator.outputs, results, strict=True):
        if value.container is None:
            variable.type = tensor_type(RowType(value.dtype, value.dims[1:]))
    inputs = {each.full_name: x[each.raw_name] for each in operator.inputs}
    outputs = dict(zip((each.full_name for each in operator.outputs), results, strict=True))
    _splice(scope, container, _at_opset(to_model(g, inputs, outputs), container.target_opset_onnx))


def _at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if (own := opsets_of(model)[""]) <= opset:
        return model
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedModelError(
            f"The model cannot be written at opset {opset}. Pass target_opset={own}. ONNX's "
            f"converter says: {shortened(error, 200)}"
        ) from None


def _splice(scope: Any, container: Any, model: onnx.ModelProto) -> None:
    """Hand a graph to skl2onnx, past those of its methods that would merge equal weights."""
    graph = model.graph
    shared = {info.name for info in (*graph.input, *graph.output)}
    for body in reversed(all_graphs(graph)):
        private = sorted(own_names(body) - shared)
        rename(
            body, {name: scope.get_unique_variable_name(f"onnxtrain_{name}") for name in private}
        )
        for node in body.node:
            container.check_white_black_list(node.op_type)
            node.name = scope.get_unique_operator_name(f"onnxtrain_{node.name or node.op_type}")
    if any("" in node.input for node in graph.node):
        _define_the_empty_name(scope, container)
    container.nodes.extend(graph.node)
    container.initializers.extend(graph.initializer)
    container.node_domain_version_pair_sets.update(opsets_of(model).items())


def _define_the_empty_name(scope: Any, container: Any) -> None:
    """skl2onnx sorts nodes only if each input is some node's output, even one that is left out."""
    if not any("" in node.output for node in container.nodes):
        zero, unused = (scope.get_unique_variable_name(name) for name in ("zero", "unused"))
        container.add_initializer(zero, onnx.TensorProto.FLOAT, [], [0])
        container.add_node("Dropout", zero, [unused, ""])
