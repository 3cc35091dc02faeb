"""Find the categories of a model's text inputs, from the encoders that read them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from onnxtrain.data.text import Vocabularies, Vocabulary
from onnxtrain.graph import Value
from onnxtrain.graph.importer.domains.ml import ML
from onnxtrain.graph.values import Op, look_past, ops_behind
from onnxtrain.model.onnx.prepared import PreparedModel

#: The name of an input, and the number of one of its columns.
_Place: TypeAlias = tuple[str, int]

_ENCODERS = (f"{ML}::OneHotEncoder", f"{ML}::LabelEncoder", f"{ML}::CategoryMapper")
_SAME_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ANYTHING = Vocabulary((), "")


def find_vocabularies(model: PreparedModel) -> Vocabularies:
    """Describe each column of the model's text inputs."""
    places: dict[str, list[_Place]] = {}
    for name, spec in model.inputs.items():
        if spec.dtype.kind == "O":
            width = spec.shape[-1] if spec.shape else 1
            places[name] = [(name, n) for n in range(width if isinstance(width, int) else 1)]
    if not places:
        return {}
    inputs = {model.tensor(name): columns for name, columns in places.items()}
    encoders: dict[_Place, list[Op]] = defaultdict(list)
    imputers = set()
    for value in dict.fromkeys(model.tensors.values()):
        if (encoder := value.made_by(*_ENCODERS)) and _categories(encoder):
            for place in _origins(encoder.input, inputs):
                encoders[place].append(encoder)
        elif choice := value.made_by("Where"):
            # skl2onnx's imputer looks for its marker with a LabelEncoder of one key.
            test = look_past(choice.input, "Cast").made_by(*_ENCODERS)
            if test and len(_categories(test)) == 1:
                imputers.add(test)
    outputs = list(model.outputs.values())
    read = {*outputs, *(value for op in ops_behind(outputs) for value in op.operands)}
    # A column that a pipeline drops is still an input of its file.
    unread = {place for value in inputs.keys() - read for place in inputs[value]}
    return {
        name: [_ANYTHING if p in unread else _vocabulary(encoders[p], imputers) for p in columns]
        for name, columns in places.items()
    }


def _vocabulary(encoders: Sequence[Op], imputers: set[Op]) -> Vocabulary | None:
    """skl2onnx writes a missing category's `str`, and scikit-learn puts it after the others."""
    if not encoders:
        return None
    known = tuple(category for encoder in encoders for category in _categories(encoder))
    markers = [_categories(encoder)[0] for encoder in encoders if encoder in imputers]
    lists = [_categories(encoder) for encoder in encoders if encoder not in imputers]
    if any("nan" in each for each in lists):
        return Vocabulary(known, "nan")
    # The word would have been sorted among the others. None also gets past an imputer of NaN.
    if any(first > second == "None" for each in lists for first, second in pairwise(each)):
        return Vocabulary(known, "None")
    if markers or known[-1] == "None":
        return Vocabulary(known, markers[0] if markers else "None")
    return Vocabulary(known, "nan" if all(map(_takes_unknown, encoders)) else None)


def _categories(encoder: Op) -> Sequence[str]:
    return list(encoder.get("cats_strings") or encoder.get("keys_strings") or ())


def _takes_unknown(encoder: Op) -> bool:
    """Tell whether the encoder was given a result for a category that it does not know."""
    has_default = any(name.startswith("default_") for name in encoder.attributes)
    return has_default or bool(encoder.get("zeros"))


def _origins(value: Value, inputs: Mapping[Value, list[_Place]]) -> list[_Place]:
    """Trace each column of `value` back to an input. Give nothing if one cannot be traced."""
    if value in inputs:
        return inputs[value]
    if op := value.made_by(*_SAME_VALUES):
        return _origins(op.input, inputs)
    if op := value.made_by("Where"):
        return _origins(op.inputs[2], inputs)
    if op := value.made_by("Concat"):
        parts = [_origins(part, inputs) for part in op.inputs]
        return [place for part in parts for place in part] if all(parts) else []
    if op := value.made_by("Gather", f"{ML}::ArrayFeatureExtractor"):
        columns, picked = _origins(op.input, inputs), op.inputs[1].constant
        by_column = op.kind != "Gather" or op.get("axis") in (1, -1)
        if by_column and picked is not None and all(n < len(columns) for n in picked.flat):
            return [columns[n] for n in picked.flat if columns]
    return []
