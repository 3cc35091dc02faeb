"""The one way in which the estimators, `autodiff`, `utils` and `inspect_model` read a model."""

import difflib
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx

from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.garbage import collect_dropped_models, count_model
from onnxtrain.graph.importer.domains.ml import ML, lower_linear_models
from onnxtrain.graph.importer.scopes import separate_names
from onnxtrain.graph.importer.storage import read_tensors, write_tensors
from onnxtrain.graph.importer.trace import check_opset, trace
from onnxtrain.graph.io.protos import to_ir
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.graph.schemas import BASE_OPSET
from onnxtrain.graph.values import Arrays, Tensors, Value


class ImportedModel:
    """A model that can be traced, with its float tensors by name and a way to write them back.

    Parameters
    ----------
    original : ModelProto or Skeleton
        What `load_model` or `load_skeleton` gives. It is never modified.
    keep : collection of str
        Domains whose operators are not lowered to standard ones.
    """

    def __init__(self, original: onnx.ModelProto | Skeleton, keep: Collection[str] = ()) -> None:
        collect_dropped_models()
        self.skeleton = original if isinstance(original, Skeleton) else Skeleton(original)
        original, self._keep = self.skeleton.proto, keep
        check_opset(original)
        #: The model with the weights of its linear nodes as tensors, and where those came from.
        self.lowered, self.slots = (original, {}) if ML in keep else lower_linear_models(original)
        self.model = to_ir(self.lowered)
        self._renamed = separate_names(self.model)
        if not original.functions and all(node.domain for node in original.graph.node):
            # skl2onnx gives a model without standard operators an opset that older runtimes refuse.
            self.model.opset_imports[""] = BASE_OPSET
        #: Every stored float tensor, and the names of those that Constant nodes hold.
        self.arrays, self.in_nodes = read_tensors(self.model, self.skeleton.weights)
        count_model({**self.skeleton.weights, **self.arrays}.values())

    @property
    def original(self) -> onnx.ModelProto:
        """The whole model, which is put together at each call. Its `skeleton` costs nothing."""
        return self.skeleton.whole()

    def trace(self, g: Builder, given: Tensors, **options: Any) -> dict[str, Value]:
        """Build the model's tensors. The arguments are those of `graph.trace`."""
        return trace(g, self.model, given, keep=self._keep, **options)

    def trace_declared(self, g: Builder, given: Tensors, **options: Any) -> dict[str, Value]:
        """Trace on inputs of the declared shapes, so that any mismatch is the model's fault."""
        try:
            return self.trace(g, given, **options)
        except ValueError as error:
            raise UnsupportedModelError(f"The model is not valid: {shortened(error)}") from error

    def find(self, tensors: Tensors, name: str) -> Value:
        """Look up a name that the user gave among the traced `tensors`."""
        if name not in tensors:
            outputs = [output.name for output in self.skeleton.proto.graph.output]
            close = difflib.get_close_matches(str(name), tensors, 3)
            hint = f", and similar names are {close}" if close else ""
            raise ValueError(
                f"The model has no tensor {name!r}. Its outputs are {listed(outputs)}{hint}."
            )
        return tensors[name]

    def with_tensors(self, arrays: Arrays) -> Skeleton:
        """Return a copy of the original that differs from it only in these tensors."""
        hollow = {name: array for name, array in arrays.items() if name in self.skeleton.weights}
        others = {name: np.asarray(x) for name, x in arrays.items() if name not in hollow}
        proto = write_tensors(self.skeleton.proto, others, self.slots, self._renamed)
        return self.skeleton.edited(proto, hollow)
