"""Tell what each stored tensor is for, from the operators that read it."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from onnxtrain.graph import Array, Arrays, Op, Tensors, Value
from onnxtrain.graph.control import feedback
from onnxtrain.graph.schemas import ELEMENTWISE, RESHAPES
from onnxtrain.graph.values import look_past
from onnxtrain.model.flow import Flow, is_vector, with_bodies

Kind: TypeAlias = Literal["kernel", "bias", "scale", "statistic", "fixed"]

_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "DeformConv", "Einsum"})
_RECURRENT: dict[int, Kind] = {1: "kernel", 2: "kernel", 3: "bias", 7: "kernel"}
_NORMALIZATION: dict[int, Kind] = {1: "scale", 2: "bias", 3: "statistic", 4: "statistic"}
_BY_POSITION: dict[str, dict[int, Kind]] = {
    "Conv": {1: "kernel", 2: "bias"},
    "ConvTranspose": {1: "kernel", 2: "bias"},
    "DeformConv": {1: "kernel", 3: "bias"},
    "CausalConvWithState": {1: "kernel", 2: "bias"},
    "Einsum": dict.fromkeys(range(8), "kernel"),
    "Gather": {0: "kernel"},
    "Gemm": {0: "kernel", 1: "kernel", 2: "bias"},
    "MatMul": {0: "kernel", 1: "kernel"},
    "PRelu": {1: "scale"},
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _RECURRENT),
    **{f"{n}Normalization": _NORMALIZATION for n in ("Batch", "Group", "Instance", "Layer", "RMS")},
}
_ROW_OPERANDS = frozenset({("MatMul", 0), ("Gemm", 0), ("Gemm", 2)})
_QUANTIZE = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})

PREPROCESSING = "it is preprocessing, ahead of the first layer"
_NUMBER = "it is a single number, such as an epsilon or a scale"


@dataclass(frozen=True)
class Role:
    """What a tensor is for. Only kernels are penalized."""

    kind: Kind
    #: Why the tensor is not trained by default; empty if it is.
    reason: str = ""
    #: The operator that reads it. That of a bias added after a product is the product.
    op: Op | None = None
    #: The position of its layer, from the input on.
    layer: int = -1
    #: What else a pattern can match: the nodes that read it, and its name in a PyTorch module.
    aliases: tuple[str, ...] = ()
    #: Whether it is only added or multiplied in, so that it may as well be a plain constant.
    loose: bool = False


def find_roles(
    scores: Value, tensors: Tensors, arrays: Arrays, batch: int | None = None
) -> dict[str, Role]:
    """Find the role of each of `tensors` in computing `scores`, in the order of the layers.

    `batch` is the number of rows, if the model fixes it.
    """
    graph = _Graph(scores, set(tensors.values()), batch)
    roles = {name: graph.role(value, arrays[name]) for name, value in tensors.items()}
    return dict(sorted(roles.items(), key=lambda item: item[1].layer))


def producer(value: Value) -> Op | None:
    """Find the operator behind `value`, looking past those that only change its shape or type."""
    return look_past(value, *RESHAPES).op


class _Graph(Flow):
    def __init__(self, scores: Value, stored: set[Value], batch: int | None) -> None:
        super().__init__(scores, stored)
        self.batch = batch
        self.position = {op: index for index, op in enumerate(self.ops)}
        #: Values that come after a layer with weights.
        self.learned: set[Value] = set()
        for op in self.ops:
            after = any(value in self.learned for value in op.operands)
            if op.output not in self.stored and (after or self.is_layer(op) or _is_deviation(op)):
                self.learned.update(op.outputs)
            for body in op.bodies:
                self.learned.update(body.inputs, op.outputs)
            if op.kind in ("Loop", "Scan"):  # It is one layer, as an LSTM is.
                self.position |= dict.fromkeys(with_bodies([op]), self.position[op])
        self.first_float_layer = self.find_first_float_layer()

    def find_first_float_layer(self) -> int:
        """Find where the quantized part ends, with the scales and biases that belong to it."""
        quantized = [i for i, op in enumerate(self.ops) if op.kind in _QUANTIZE]
        if not quantized:
            return 0
        later = range(quantized[-1], len(self.ops))
        floats = (i for i in later if self.ops[i].kind in _PRODUCTS and self.is_layer(self.ops[i]))
        return next(floats, len(self.ops))

    def is_layer(self, op: Op) -> bool:
        kinds = _BY_POSITION.get(op.kind, {})
        weighted = any(x in self.stored and i in kinds for i, x in enumerate(op.inputs))
        return weighted or op.kind in ("MatMulInteger", "ConvInteger")

    def role(self, value: Value, array: Array) -> Role:
        uses = list(self.uses(value))
        if not uses:
            return Role("fixed", "it is not used for the output that the loss reads")
        found = [self.role_at(op, index, array) for op, index in uses]
        # One use as a statistic or as a plain constant rules out training it as anything else.
        role = max(found, key=lambda role: (bool(role.reason), role.kind == "kernel"))
        layers = [self.position[each.op] for each in found if each.op]
        if not role.reason and min(layers) < self.first_float_layer:
            role = replace(role, reason="it belongs to the quantized part of the model")
        if not role.reason and self.is_per_row(value, array):
            role = replace(role, reason="it has a copy for each row of the fixed batch")
        return replace(role, layer=max(layers), aliases=tuple(op.name for op, _ in uses if op.name))

    def is_per_row(self, value: Value, array: Array) -> bool:
        """Trained, such a first state would make a row's result depend on its place in a batch."""
        if array.ndim < 2 or not 1 < len(array) == self.batch or (array != array[0]).any():
            return False
        return any(
            any(len(y.shape or ()) == array.ndim for y in op.outputs)
            and (op.kind in ELEMENTWISE or op.kind == "Loop" or (op.kind, index) in _ROW_OPERANDS)
            for op, index in self.readers[value]
        )

    def role_at(self, op: Op, index: int, array: Array) -> Role:
        if kind := _BY_POSITION.get(op.kind, {}).get(index):
            if kind == "statistic":
                return Role(kind, "it is a running statistic", op)
            # Exporters expand a 0 or a 1 to stand for a bias or a scale that a layer lacks.
            return Role(kind, "" if array.ndim or op.kind == "PRelu" else _NUMBER, op)
        if op.kind == "Concat":  # Such as the class token of a vision transformer.
            return self.loose_role("bias", op, array, op.output)
        recurrent = op.kind in ("LSTM", "GRU", "RNN") and index in (5, 6) and array.ndim > 0
        looped = index in feedback(op).values() and (array != array.ravel()[:1]).any()
        if (recurrent and array.any()) or looped:
            return Role("bias", op=op, loose=True)  # A first state that is not zero was learned.
        if op.kind not in ("Add", "Sub", "Mul", "Div", "Sum") or len(op.inputs) != 2:
            return Role("fixed", f"it is a setting of {op.kind}, not a weight", op)
        other = op.inputs[1 - index]
        before = producer(other)
        after_product = before and before.kind in _PRODUCTS and self.is_layer(before)
        if after_product and op.kind in ("Add", "Sum"):
            widths = (other.shape or ())[1:] or (1,)
            if array.size > 1 or 1 in (widths[0], widths[-1]):
                return Role("bias", op=before)
        factors = before.inputs if before and before.kind == "Mul" else ()
        if before and op.kind == "Add" and any(x in self.stored and is_vector(x) for x in factors):
            return self.loose_role("bias", before, array, other)
        return self.loose_role("scale" if op.kind in ("Mul", "Div") else "bias", op, array, other)

    def loose_role(self, kind: Kind, op: Op, array: Array, other: Value) -> Role:
        reason = ""
        if array.size == 1:
            reason = _NUMBER
        elif _is_mask(array, kind):
            reason = "it is a mask"
        elif other not in self.learned:
            reason = PREPROCESSING
        return Role(kind, reason, op, loose=True)


def _is_deviation(op: Op) -> bool:
    """Tell whether `op` is the ``sqrt(variance + epsilon)`` of a spelled-out normalization."""
    add = op.input.made_by("Add") if op.kind == "Sqrt" else None
    terms = (look_past(x, "Cast", "Max", "Sub") for x in (add.inputs if add else ()))
    return any(x.made_by("ReduceMean", "GlobalAveragePool") for x in terms)


def _is_mask(array: Array, kind: Kind) -> bool:
    zero = array == 0
    if kind == "scale":
        return bool(zero.any() and not zero.all() and (zero | (array == 1)).all())
    return bool(not zero.all() and (zero | (array.astype(np.float64) <= -1e4)).all())
