"""Read an ONNX model as training sees it."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.data.sequences.tokens import MASK, POSITIONS, ids_input
from onnxtrain.data.tables import RowType
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Arrays, Builder, DType, Tensors, Value
from onnxtrain.graph.garbage import count_model
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.graph.importer.trace import Hook, declared_inputs
from onnxtrain.graph.io.load import ModelLike, load_skeleton
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.graph.limits import MAX_DECLARED_ROWS
from onnxtrain.graph.schemas import read_type, to_dtype
from onnxtrain.graph.values import UNKNOWN
from onnxtrain.model.network import TrainMode
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.outputs import class_scores, regression_output
from onnxtrain.model.onnx.exporters.shared_weights import untie
from onnxtrain.model.onnx.inputs.constants import read_constants
from onnxtrain.model.onnx.inputs.layouts import Layout, find_layouts
from onnxtrain.model.onnx.inputs.pasts import (
    USE_CACHE,
    find_pasts,
    past_sizes,
    refuse_windowed_cache,
)
from onnxtrain.model.onnx.inputs.trials import judge, likely_lengths
from onnxtrain.model.onnx.train_mode import build_in_mode
from onnxtrain.model.quantized import QuantizedWeight, quantized_weights
from onnxtrain.model.quantized.kernels import build_kernel

_HALVES = (to_dtype(onnx.TensorProto.FLOAT16), to_dtype(onnx.TensorProto.BFLOAT16))
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_T = TypeVar("_T")


class PreparedModel(ImportedModel):
    """An imported model that takes rows and computes in one precision.

    Parameters
    ----------
    dtype : dtype or None
        The precision to compute in, or None for the file's.
    constants : mapping or None
        The values of the inputs that have no rows.
    """

    def __init__(
        self,
        original: onnx.ModelProto | Skeleton,
        dtype: DType | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(original)
        bodies = [self.model.graph, *(each.graph for each in self.model.functions.values())]
        self.op_types = {node.op_type for body in bodies for node in body.all_nodes()}
        self.allows_nan = bool(self.op_types & {"Imputer"})
        declared = declared_inputs(Builder(), self.model)
        self.constants = read_constants(constants or {}, declared)
        #: The dtype that the file takes for each other input.
        self.dtypes = {name: x.dtype for name, x in declared.items() if name not in self.constants}
        self.requested_dtype = dtype
        #: The original of each tensor that `adopt` untied.
        self.copies: dict[str, str] = {}
        #: The original of each tensor that repeats another, as it is or transposed, and follows it.
        self.ties: dict[str, str] = {}
        #: The shape for one row of each input that is left empty.
        self.pasts: dict[str, tuple[int, ...]] = {}
        #: The quantized tensors that have a float copy among `arrays`.
        self.quantized: dict[str, QuantizedWeight] = {}
        largest = max(self.arrays.values(), key=lambda array: array.size, default=np.float32(0))
        self.dtype: DType = dtype or (_FLOAT64 if largest.dtype == _FLOAT64 else _FLOAT32)
        replaced = (*_HALVES, _FLOAT32, _FLOAT64) if dtype else _HALVES
        self.precision = {old: self.dtype for old in replaced if old != self.dtype}
        #: Those inputs in the precision to compute in, with their whole shapes.
        self.declared = {
            name: RowType(self.precision.get(dtype, dtype), declared[name].shape)
            for name, dtype in self.dtypes.items()
        }
        if not self.declared:
            raise UnsupportedModelError("The model has no inputs, so it cannot be given data.")
        for name, value in self.declared.items():
            if value.dtype == UNKNOWN:
                raise UnsupportedModelError(f"The model's input {name!r} is not a tensor.")

    @classmethod
    def open(cls, model: ModelLike | Skeleton, constants: Mapping[str, Any] | None = None) -> Self:
        """Prepare a private copy of the user's model."""
        return cls.adopt(load_skeleton(model), None, constants)

    @classmethod
    def adopt(
        cls,
        model: Skeleton,
        dtype: DType | None,
        constants: Mapping[str, Any] | None,
        given: Collection[str] = (),
    ) -> Self:
        """Take over what `load_skeleton` gave, and untie what its exporter merged.

        A decoder's past keys and values are left empty, unless they are among the `given` inputs.
        """
        model, copies = untie(model)
        prepared = cls(model, dtype, constants)
        prepared.copies = copies
        if ids_input(prepared.declared):
            prepared.leave_empty(find_pasts(prepared.declared, given, prepared.trace))
        return prepared

    def leave_empty(self, pasts: Mapping[str, tuple[int, ...]]) -> None:
        """Take these out of the inputs, ahead of any use of the model."""
        if not pasts:
            return
        refuse_windowed_cache(self.model.graph)
        self.pasts, declared = dict(pasts), self.declared
        if USE_CACHE in declared:
            self.constants[USE_CACHE] = np.zeros([1] * len(declared[USE_CACHE].shape or ()), bool)
        self.declared = {n: x for n, x in declared.items() if n not in (*pasts, USE_CACHE)}
        ids = declared[ids_input(declared) or ""]
        for name in self.declared.keys() & {MASK, POSITIONS}:  # Their length included the past's.
            if len(declared[name].shape or ()) == len(ids.shape or ()):
                self.declared[name] = replace(declared[name], shape=ids.shape)

    def add_float_copies(self) -> None:
        """Let the quantized tensors train, ahead of any use of the model."""
        self.quantized = quantized_weights(self)
        self.arrays |= {name: weight.floats() for name, weight in self.quantized.items()}
        count_model(self.arrays[name] for name in self.quantized)

    def edited(self, model: onnx.ModelProto | Skeleton) -> Self:
        """Prepare a model with the same inputs as this one, in the same way. It may be hollow."""
        skeleton = model if isinstance(model, Skeleton) else self.skeleton.edited(model)
        prepared = type(self)(skeleton, self.requested_dtype, self.constants)
        prepared.leave_empty(self.pasts)
        if self.quantized:
            prepared.add_float_copies()
        prepared.layout = self.layout
        prepared.ties = {a: b for a, b in self.ties.items() if {a, b} <= prepared.arrays.keys()}
        return prepared

    @property
    def reads_shapes(self) -> bool:
        return bool(self.op_types & {"Shape", "Size"})

    @property
    def is_quantized(self) -> bool:
        return self.rounds_activations or "MatMulNBits" in self.op_types

    @property
    def rounds_activations(self) -> bool:
        return any(
            op_type.endswith("QuantizeLinear") or "DynamicQ" in op_type for op_type in self.op_types
        )

    @property
    def has_halves(self) -> bool:
        dtypes = [*(x.dtype for x in self.arrays.values()), *self.dtypes.values()]
        return any(dtype in _HALVES for dtype in dtypes)

    @cached_property
    def layout(self) -> Layout:
        """The axis on which each input has its rows."""
        return next(self._layouts())

    def _layouts(self) -> Iterator[Layout]:
        shapes = (read_type(output.type)[1] for output in self.skeleton.proto.graph.output)
        fixed = all(shape and all(isinstance(n, int) for n in shape) for shape in shapes)
        return find_layouts(self.declared, self.judge, fixed)

    def judge(self, layout: Layout) -> tuple[float, int]:
        graph = self.model.graph
        return judge(graph, self.trace, likely_lengths(graph, self.arrays), layout)

    def other_readings(self) -> Iterator[Self]:
        """Yield the model under each less likely layout."""
        for layout in itertools.islice(self._layouts(), 1, None):
            other = self.edited(self.skeleton.proto)
            other.layout, other.copies = layout, self.copies
            yield other

    @property
    def declared_batch(self) -> int | None:
        """The number of rows that the inputs are declared with, if it is fixed."""
        if (rows := self.layout.fixed_size) and rows > MAX_DECLARED_ROWS:
            raise UnsupportedModelError(
                f"The model is declared to take {rows:,} rows at a time, and the limit is "
                f"{MAX_DECLARED_ROWS:,}. Export it with a dynamic batch axis."
            )
        return rows

    @cached_property
    def inputs(self) -> dict[str, RowType]:
        """The type of a row of each input, without the axis that holds the rows."""
        return self.layout.row_types()

    def trace(
        self,
        g: Builder,
        given: Tensors,
        mode: TrainMode | None = None,
        hook: Hook | None = None,
        kernels: bool = False,
        **options: Any,
    ) -> dict[str, Value]:
        """Build the model's tensors in its precision, and in inference mode if `mode` is None.

        With `kernels`, fused nodes are not read as their formulas, and so have no gradient.
        """

        def build(
            node: ir.Node, inputs: list[Value], attributes: dict[str, Any]
        ) -> Sequence[Value] | None:
            results = hook(node, inputs, attributes) if hook else None
            if self.pasts and node.op_type == "Concat":  # Joining an empty past would copy.
                inputs[:] = [x for x in inputs if 0 not in (x.shape or ())] or inputs
            if kernels and not results:
                results = build_kernel(g, node, inputs, attributes)
            return results or build_in_mode(g, node, inputs, attributes, mode)

        # A weight trains in one precision, but is read in whichever its part of the model uses.
        given = self._tied(given, lambda x: g.Transpose(x, perm=[1, 0])) | dict(given)
        stored = {name: self.arrays[name].dtype for name in given if name in self.arrays}
        cast = {name: g.cast(given[name], self.precision.get(d, d)) for name, d in stored.items()}
        for name in (name for name in self.quantized if name in cast):
            weight, known = self.quantized[name], given[name].constant
            cast[name] = (
                weight.codes(g, cast[name]) if known is None else g.constant(weight.encode(known))
            )
        fixed = {n: g.constant(x, self.precision.get(x.dtype)) for n, x in self.constants.items()}
        given = {**fixed, **given, **cast}
        given = self._empty_pasts(g, given) | given
        return super().trace(g, given, hook=build, precision=self.precision, **options)

    def _empty_pasts(self, g: Builder, given: Tensors) -> dict[str, Value]:
        if not self.pasts:
            return {}
        rows = g.dim(given[ids := ids_input(self.declared) or ""], self.layout.axes[ids])
        dtypes = {name: self.precision.get(d, d) for name, d in self.dtypes.items()}
        return {
            name: g.Expand(g.constant(0, dtypes[name]), g.sizes(past_sizes(shape, rows)))
            for name, shape in self.pasts.items()
        }

    def _tied(self, weights: Mapping[str, _T], transpose: Callable[[_T], _T]) -> dict[str, _T]:
        """Give the values of the tensors that follow any of these."""
        ties = ((copy, name) for copy, name in self.ties.items() if name in weights)
        return {
            copy: transpose(weights[name]) if copy in self._transposed else weights[name]
            for copy, name in ties
        }

    @cached_property
    def _transposed(self) -> set[str]:
        pairs = {copy: (self.arrays[copy], self.arrays[name]) for copy, name in self.ties.items()}
        square = {copy for copy, (a, _) in pairs.items() if a.shape == a.shape[::-1]}
        return {
            copy
            for copy, (a, b) in pairs.items()
            if a.shape != b.shape or (a.ndim == 2 and copy in square and not np.array_equal(a, b))
        }

    def with_tensors(self, arrays: Arrays) -> Skeleton:
        arrays = {**self._tied(arrays, np.transpose), **arrays}
        codes = {n: x.encode(arrays[n]) for n, x in self.quantized.items() if n in arrays}
        return super().with_tensors(arrays | codes)

    def trace_declared(self, g: Builder, given: Tensors, **options: Any) -> dict[str, Value]:
        inputs = self.layout.declare(g, self.declared_batch or "rows")
        return super().trace_declared(g, {**inputs, **given}, **options)

    @cached_property
    def tensors(self) -> dict[str, Value]:
        """Every tensor of the main graph, for inputs of the declared shapes."""
        return self.trace_declared(Builder(bounded=True), {})

    @property
    def outputs(self) -> dict[str, Value]:
        return {
            output.name: self.tensor(output.name) for output in self.skeleton.proto.graph.output
        }

    def tensor(self, name: str) -> Value:
        return self.find(self.tensors, name)

    def ending(self, output: str | None, classifies: bool, log: bool = False) -> Ending:
        """Find the scores behind the tensor named `output`, or behind the model's outputs."""
        chosen = None if output is None else self.tensor(output)
        if classifies:
            return class_scores(self.outputs, chosen)
        return regression_output(self.outputs, chosen, log)

    def name_of(self, value: Value, last: bool = False) -> str:
        """Find the name of a value of `tensors`, or of the nearest one that it was made from.

        Behind an Identity or a Dropout a value has several: this is the first, or the `last`.
        """
        items = self.tensors.items()
        names = {tensor: name for name, tensor in (items if last else reversed(items))}
        while value not in names and value.op is not None:
            value = value.op.input
        return names[value]
