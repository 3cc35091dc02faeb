"""Convert SimpleImputer and OneHotEncoder, a column at a time, so that each keeps its type."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder

from onnxtrain.data.text import is_missing
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Array, DType
from onnxtrain.graph.importer.domains.ml import ML
from onnxtrain.model.sklearn.converters.nodes import Nodes, dtype_of

#: In a column of numbers, this stands for the category of missing values. float32 holds it.
_MISSING = -(2.0**62)


def fuse_imputers(pipeline: Pipeline) -> None:
    """Move an imputer into the encoder after it, in place.

    skl2onnx joins the columns for an imputer, text and numbers alike, but not for an encoder.
    """
    for index in reversed(range(len(pipeline.steps) - 1)):
        (_, imputer), (_, encoder) = pipeline.steps[index : index + 2]
        if type(imputer) is SimpleImputer and type(encoder) is OneHotEncoder:
            vars(encoder)["imputer_"] = imputer
            if hasattr(imputer, "feature_names_in_"):
                vars(encoder)["feature_names_in_"] = imputer.feature_names_in_
            del pipeline.steps[index]


def mark_missing(imputer: Any, categories: set[str]) -> None:
    """List the texts that an imputer replaces, since a tensor of strings has no null.

    One is always "nan". onnxruntime turns None and pandas' NA into their names, so where those are
    missing values, the names count too, unless they are among the `categories`.
    """
    missing = imputer.missing_values
    names = [] if isinstance(missing, float) else ["None", "<NA>"]
    others = [name for name in names if name not in categories]
    imputer.markers_ = ["nan", *others] if is_missing(missing) else [str(missing)]


def convert_imputer(scope: Any, operator: Any, container: Any) -> None:
    nodes, imputer = Nodes(scope, container), operator.raw_operator
    dtype, kept = dtype_of(operator.outputs[0]), _kept(imputer)
    fills = imputer.statistics_[kept]
    if dtype.kind == "O":
        columns = [name for name, _ in _columns(nodes, operator.inputs, kept)]
        pairs = zip(columns, fills, strict=True)
        result = nodes.concat([_fill_text(nodes, x, imputer, fill) for x, fill in pairs])
    else:
        result = nodes.concat([variable.full_name for variable in operator.inputs])
        if not kept.all():
            result = nodes.op("Gather", result, np.flatnonzero(kept), axis=1)
        result = _fill_numbers(nodes, result, dtype, imputer.missing_values, fills)
    nodes.finish(operator, result, len(fills))


def convert_encoder(scope: Any, operator: Any, container: Any) -> None:
    nodes, encoder = Nodes(scope, container), operator.raw_operator
    imputer: Any = getattr(encoder, "imputer_", None)
    kept = np.ones(len(encoder.categories_), bool) if imputer is None else _kept(imputer)
    lenient, parts, width = int(encoder.handle_unknown != "error"), [], 0
    for index, (x, dtype) in enumerate(_columns(nodes, operator.inputs, kept)):
        known = encoder.categories_[index]
        fill = None if imputer is None else imputer.statistics_[kept][index]
        if dtype.kind == "O":
            x = x if imputer is None else _fill_text(nodes, x, imputer, fill)
            table: dict[str, Any] = {"cats_strings": [str(category) for category in known]}
        else:
            numbers = [_as_number(category) for category in known]
            if imputer is not None:
                x = _fill_numbers(nodes, x, dtype, imputer.missing_values, [_as_number(fill)])
            if dtype.kind == "f" and any(map(is_missing, known)):
                x = _fill_numbers(nodes, x, dtype, np.nan, [_MISSING])
            x, codes = _as_integers(nodes, x, dtype, numbers)
            table = {"cats_int64s": codes}
            if dtype.kind == "f":  # An Imputer has no shape, and onnxruntime 1.19 would guess one.
                x = nodes.reshape(x, -1, 1)
        hot = nodes.op(f"{ML}::OneHotEncoder", x, zeros=lenient, **table)
        grouped = _group(nodes, nodes.reshape(hot, -1, len(known)), encoder, index)
        parts += [part for part, size in grouped if size]
        width += sum(size for _, size in grouped)
    nodes.finish(operator, nodes.cast(nodes.concat(parts), dtype_of(operator.outputs[0])), width)


def _kept(imputer: Any) -> Array:
    """An imputer drops the columns in which it saw no value."""
    return np.array([fill is None or not is_missing(fill) for fill in imputer.statistics_])


def _columns(nodes: Nodes, variables: Sequence[Any], kept: Array) -> Iterator[tuple[str, DType]]:
    widths = [len(kept)] if len(variables) == 1 else [each.type.shape[1] for each in variables]
    places = [(each, n, i) for each, n in zip(variables, widths, strict=True) for i in range(n)]
    for (variable, width, index), keep in zip(places, kept, strict=True):
        if keep:
            x = variable.full_name
            picked = x if width == 1 else nodes.op("Gather", x, np.array([index]), axis=1)
            yield picked, dtype_of(variable)


def _fill_text(nodes: Nodes, x: str, imputer: Any, fill: Any) -> str:
    """Write the pattern that skl2onnx has for each marker, which `find_vocabularies` reads."""
    for marker in imputer.markers_:
        table = {"keys_strings": [marker], "values_int64s": [1], "default_int64": 0}
        found = nodes.op(f"{ML}::LabelEncoder", x, since=2, **table)
        x = nodes.op("Where", nodes.cast(found, bool), np.array([str(fill)], object), x)
    return x


def _fill_numbers(nodes: Nodes, x: str, dtype: DType, missing: Any, fills: Any) -> str:
    if isinstance(missing, str) or (is_missing(missing) and dtype.kind != "f"):
        return x
    marker, fills = np.nan if is_missing(missing) else float(missing), np.array(fills, dtype)
    if dtype == np.float32:  # onnxruntime has no Imputer for float64.
        values = {"imputed_value_floats": fills.tolist(), "replaced_value_float": marker}
        return nodes.op(f"{ML}::Imputer", x, **values)
    if is_missing(missing):
        return nodes.op("Where", nodes.op("IsNaN", x), fills, x)
    return nodes.op("Where", nodes.op("Equal", x, np.array(marker, dtype), since=11), fills, x)


def _as_number(category: Any) -> Any:
    """Text in a column of numbers is what an imputer put in place of a missing value."""
    return _MISSING if isinstance(category, str) or is_missing(category) else category


def rounded(categories: Any, dtype: Any) -> Array:
    """Give numeric categories as an input of this type has them, if it can tell them apart."""
    values = np.array(categories, dtype)
    if len(np.unique(values)) < len(values):
        raise UnsupportedModelError(
            f"An encoder has categories that are equal in {values.dtype}, among "
            f"{listed(categories)}. Make their column text, and fit again."
        )
    return values


def _as_integers(nodes: Nodes, x: str, dtype: DType, numbers: list[Any]) -> tuple[str, list[int]]:
    """Give a column and its categories as integers, which is all that ONNX's encoder compares."""
    if all(number == int(number) for number in numbers):
        return nodes.cast(x, np.int64), [int(number) for number in rounded(numbers, dtype)]
    codes = list(range(len(numbers)))
    keys = rounded(numbers, np.float32).tolist()
    table = {"keys_floats": keys, "values_int64s": codes, "default_int64": -1}
    return nodes.op(f"{ML}::LabelEncoder", nodes.cast(x, np.float32), since=2, **table), codes


def _group(nodes: Nodes, hot: str, encoder: Any, index: int) -> list[tuple[str, int]]:
    """Leave out a dropped category, and merge the infrequent ones. Give each part and its width."""
    known = [str(category) for category in encoder.categories_[index]]
    lists = getattr(encoder, "infrequent_categories_", None)
    rare = set() if lists is None or lists[index] is None else set(map(str, lists[index]))
    is_rare = np.array([category in rare for category in known])
    dropped = None if encoder.drop_idx_ is None else encoder.drop_idx_[index]
    own = np.array([n for n in np.flatnonzero(~is_rare) if n != dropped], np.int64)
    parts = [(hot if len(own) == len(known) else nodes.op("Gather", hot, own, axis=1), len(own))]
    if not rare or (dropped is not None and is_rare[dropped]):
        return parts
    if encoder.handle_unknown in ("error", "ignore"):
        return [*parts, (nodes.op("MatMul", hot, is_rare[:, None].astype(np.float32)), 1)]
    frequent = nodes.op("MatMul", hot, (~is_rare)[:, None].astype(np.float32))
    return [*parts, (nodes.op("Sub", np.array(1, np.float32), frequent), 1)]
