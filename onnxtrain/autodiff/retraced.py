"""A user's model in the builder, and the way back to a model with the same names."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from onnxtrain.backward import gradients
from onnxtrain.backward.activity import may_be_float
from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.graph import Builder, Tensors, Value, ops_behind, to_model
from onnxtrain.graph.importer.domains.microsoft import YIELD
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.graph.importer.trace import declared_inputs
from onnxtrain.graph.io.load import ModelLike, load_model
from onnxtrain.graph.schemas import make_kind
from onnxtrain.graph.values import UNKNOWN
from onnxtrain.model.onnx.endings.outputs import unzipped

Names: TypeAlias = str | Iterable[str]

# Float inputs that configure an operator. Some rules need them as constants.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "Dropout": (1,),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}


def as_names(names: Names, parameter: str) -> list[str]:
    """One name or several as a list. A set is sorted, so that results are reproducible."""
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in found):
        raise TypeError(
            f"{parameter} must be a name or several names, not {shortened(repr(names), 100)}."
        )
    return sorted(found) if isinstance(names, set | frozenset) else found


def gradient_name(name: str) -> str:
    return f"{name}_grad"


class Retraced:
    """A model's tensors as values of the builder `g`.

    Parameters
    ----------
    wrt
        Tensors to differentiate with respect to, besides the inputs and the weights.
    keep
        Domains whose operators are not lowered to standard ones.
    """

    def __init__(
        self, model: ModelLike, wrt: Collection[str] = (), keep: Collection[str] = ()
    ) -> None:
        self.imported = imported = ImportedModel(load_model(model), keep)
        self.g, self.original = Builder(bounded=True), imported.original
        settings = _settings(imported.model)
        # As constants, equal weights would be merged and small ones folded into other tensors.
        self.weights = {
            name: self.g.input(name, array.dtype, array.shape)
            for name, array in imported.arrays.items()
            if name in wrt
            or (name not in settings and (name not in imported.in_nodes or array.size > 1))
        }
        self.inputs = declared_inputs(self.g, imported.model)
        given = self.inputs | self.weights
        self._tensors = imported.trace_declared(self.g, given, watch=wrt, hook=self._yield) | given
        for name in wrt:
            # A watched value is an Identity, which is not written out. Its input takes the name.
            if identity := self.tensor(name).made_by("Identity"):
                identity.input.name = identity.input.name or name
        self.outputs = {y.name: self._as_declared(y) for y in self.original.graph.output}

    def _yield(
        self, node: ir.Node, inputs: list[Value], attributes: dict[str, Any]
    ) -> Sequence[Value] | None:
        """Turn the results of a YieldOp into inputs of the model."""
        if make_kind(node.domain, node.op_type) != YIELD:
            return None
        skipped = attributes.get("non_differentiable_outputs", ())
        seeds = [self.g.like(y) for index, y in enumerate(inputs) if index not in skipped]
        self.inputs.update(zip((y.name or "" for y in node.outputs), seeds, strict=True))
        return seeds

    def _as_declared(self, output: onnx.ValueInfoProto) -> Value:
        """An output, with the declared rank where none could be inferred: ONNX requires one."""
        value = self.tensor(output.name)
        shape = self.g.like_type(output.type).shape
        if value.shape is None and shape is not None:
            value.shape = self.g.input("", value.dtype, [None] * len(shape)).shape
        return value

    def tensor(self, name: str) -> Value:
        return self.imported.find(self._tensors, name)

    def is_float(self, name: str) -> bool:
        value = unzipped(self.tensor(name))
        return may_be_float(value) and value.container is None

    def float_tensor(self, name: str) -> Value:
        """A tensor that can have a gradient. For the output of a ZipMap, the probabilities."""
        value = unzipped(self.tensor(name))
        if not self.is_float(name):
            raise ValueError(f"{name!r} is not a float tensor, so it has no gradient.")
        if value.dtype == UNKNOWN:
            raise UnsupportedModelError(
                f"The type of {name!r} cannot be inferred. Declare it in the model's value_info."
            )
        return value

    def ones(self, name: str) -> Value:
        """The seed that gives the gradient of a tensor's sum."""
        return self.g.full_like(self.float_tensor(name), 1)

    def differentiate(
        self, seeds: Tensors, wrt: Sequence[str], optional: Collection[str] = ()
    ) -> dict[str, Value]:
        """The gradient of ``Σ sum(seed · tensor)`` for each name of `wrt`.

        One that the tensors do not vary with is left out if it is `optional`, else an error.
        """
        outputs, values = ([self.float_tensor(name) for name in names] for names in (seeds, wrt))
        grads = gradients(self.g, outputs, list(seeds.values()), values)
        found = {
            name: self.g.assume(grad, x)
            for name, x, grad in zip(wrt, values, grads, strict=True)
            if grad is not None
        }
        flat = [name for name in wrt if name not in found and (name not in optional or not found)]
        if flat:
            raise ValueError(
                f"{listed(seeds)} do not vary smoothly with {listed(flat)}, which are unused or "
                "reach them only through piecewise constant operators."
            )
        return found

    def to_model(
        self, inputs: Tensors, outputs: Iterable[tuple[str, Value]], feedable: Collection[str] = ()
    ) -> onnx.ModelProto:
        """A model with the original's inputs, metadata and weights, and these further `inputs`.

        The weights in `feedable` are inputs too, whose stored values are the defaults.
        """
        results = self._checked(inputs, outputs)
        if self.original.ir_version >= 4:  # Before that, every initializer had to be an input.
            feedable = {*feedable, *(x.name for x in self.original.graph.input)}
        used = {*results.values(), *(x for op in ops_behind(results.values()) for x in op.operands)}
        weights = {name: w for name, w in self.weights.items() if w in used or name in feedable}
        fixed = {name: w for name, w in weights.items() if name not in feedable}
        public = {**self.inputs, **inputs, **{n: w for n, w in weights.items() if n not in fixed}}
        model = to_model(self.g, public | fixed, results, name=self.original.graph.name or "graph")
        del model.graph.input[len(public) :]
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(self.imported.arrays[name], name) for name in weights
        )
        model.metadata_props.extend(self.original.metadata_props)
        model.doc_string = self.original.doc_string
        return model

    def _checked(self, inputs: Tensors, outputs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
        """`outputs` by name, if no name would stand for two tensors."""
        listed = list(outputs)
        taken = self.inputs | self.weights
        for name, value in (*inputs.items(), *listed):
            if taken.setdefault(name, value) is not value:
                raise ValueError(f"The name {name!r} is already in use. Rename that tensor first.")
        return dict(listed)


def _settings(model: ir.Model) -> set[str | None]:
    return {
        value.name
        for node in model.graph.all_nodes()
        for index, value in enumerate(node.inputs)
        if value is not None and index in _SETTINGS.get(node.op_type, ())
    }
