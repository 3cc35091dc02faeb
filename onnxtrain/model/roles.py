"""Tell what each stored tensor is for, from the operators that read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from onnxtrain.graph import Array, Arrays, Op, Tensors, Value
from onnxtrain.graph.control import feedback
from onnxtrain.graph.importer.domains import refusal
from onnxtrain.graph.importer.domains.quantized import FORMULAS
from onnxtrain.graph.importer.domains.quantized.layers import (
    DEQUANTIZE,
    LAYERS,
    QUANTIZE,
    float_kind,
)
from onnxtrain.graph.schemas import ELEMENTWISE, RESHAPES, split_kind
from onnxtrain.graph.values import is_float, look_past, values_after
from onnxtrain.model.flow import Flow, is_vector, with_bodies

Kind: TypeAlias = Literal["kernel", "bias", "scale", "statistic", "fixed"]

_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "DeformConv", "Einsum"})
_RECURRENT: dict[int, Kind] = {1: "kernel", 2: "kernel", 3: "bias", 7: "kernel"}
_NORMALIZATION: dict[int, Kind] = {1: "scale", 2: "bias", 3: "statistic", 4: "statistic"}
_EMBEDDINGS: dict[int, Kind] = {2: "kernel", 3: "kernel", 4: "kernel", 5: "scale", 6: "bias"}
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
    **{kind: {layer.kernel: "kernel"} for kind, layer in LAYERS.items()},
    **{k: {at.kernel: "kernel", at.bias: "bias"} for k, at in LAYERS.items() if at.bias},
    "com.microsoft::DynamicQuantizeLSTM": _RECURRENT,
    "com.microsoft::QAttention": {1: "kernel", 2: "bias"},
    "com.microsoft::QEmbedLayerNormalization": _EMBEDDINGS,
}
_ON_CODES = {f"com.microsoft::QLinear{name}": name for name in ("Add", "Mul")}
_ROW_OPERANDS = frozenset({("MatMul", 0), ("Gemm", 0), ("Gemm", 2)})
# The first input that is a setting, as all later ones are. Any other tensor may be a weight.
_SETTINGS_FROM = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], 0),
    **dict.fromkeys(["Max", "Min", "NonMaxSuppression", "OneHot", "Scan"], 0),
    **dict.fromkeys(["CastLike", "Clip", "GridSample", "MaxRoiPool", "Resize", "RoiAlign"], 1),
    **dict.fromkeys(["RotaryEmbedding", "com.microsoft::RotaryEmbedding", "STFT", "Upsample"], 1),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], 2),
    "com.microsoft::GroupQueryAttention": 7,
}

PREPROCESSING = "it is preprocessing, ahead of the first layer"
AFTER_FROZEN_LAYER = "it follows a layer that is not trained"
_SCALING = "it is a scale or a zero point of quantization"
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
    #: Whether it may well be a weight, so that `reason` is a limit of ours. `fit` warns of these.
    missed: bool = False
    #: Whether it is among the model's `arrays`. If not, even its name cannot make it train.
    named: bool = True
    #: Whether it is concatenated to the input, where only its values tell it from padding.
    token: bool = False
    #: The nodes that read it.
    readers: tuple[Op, ...] = ()


@dataclass(frozen=True)
class Unnamed:
    """A stored tensor that is not among the model's `arrays`, with the reason."""

    label: str
    value: Value
    array: Array
    reason: str


def find_roles(
    scores: Value,
    tensors: Tensors,
    arrays: Arrays,
    batch: int | None = None,
    unnamed: Sequence[Unnamed] = (),
) -> dict[str, Role]:
    """Find the role of each of `tensors` in computing `scores`, in the order of the layers.

    `batch` is the number of rows, if the model fixes it. Those of `unnamed` that look like weights
    get a role too.
    """
    stored = {value: arrays[name] for name, value in tensors.items()}
    graph = _Graph(scores, stored | {each.value: each.array for each in unnamed}, batch)
    roles = {name: graph.role(value, arrays[name]) for name, value in tensors.items()}
    for each in unnamed:
        role = graph.role(each.value, each.array)
        if role.missed or not (role.reason or (role.loose and not _looks_learned(each.array))):
            role = replace(role, reason=each.reason, missed=True, named=False)
            roles.setdefault(each.label, role)
    # What seemed to be ahead of the first layer may come after one that we could not tell.
    unknown = (role.op for role in roles.values() if role.missed and role.op and not role.loose)
    later = values_after((y for op in unknown for y in op.outputs), graph.ops)
    for name, role in roles.items():
        if role.reason == PREPROCESSING and role.op and role.op.output in later:
            roles[name] = replace(role, reason=AFTER_FROZEN_LAYER, missed=True)
    return dict(sorted(roles.items(), key=lambda item: item[1].layer))


def producer(value: Value) -> Op | None:
    """Find the operator behind `value`, looking past those that only change its shape or type."""
    return look_past(value, *RESHAPES).op


class _Graph(Flow):
    def __init__(self, scores: Value, stored: Mapping[Value, Array], batch: int | None) -> None:
        super().__init__(scores, set(stored))
        self.batch = batch
        self.position = {op: index for index, op in enumerate(self.ops)}
        #: Values that come after a layer with weights.
        self.learned = {
            op.output
            for value, array in stored.items()
            for op, _ in self.uses(value)
            if op.kind == "Concat" and _looks_learned(array)
        }
        for op in self.ops:
            after = any(value in self.learned for value in op.operands)
            if op.output not in self.stored and (after or self.is_layer(op) or _is_deviation(op)):
                self.learned.update(op.outputs)
            for body in op.bodies:
                self.learned.update(body.inputs, op.outputs)
            if op.kind in ("Loop", "Scan"):  # It is one layer, as an LSTM is.
                self.position |= dict.fromkeys(with_bodies([op]), self.position[op])

    def is_layer(self, op: Op) -> bool:
        kinds = _BY_POSITION.get(op.kind, {})
        return op.kind in LAYERS or any(
            x in self.stored and i in kinds for i, x in enumerate(op.inputs)
        )

    def role(self, value: Value, array: Array) -> Role:
        uses = list(self.uses(value))
        if not uses:
            return Role("fixed", "it is not used for the output that the loss reads")
        found = [self.role_at(op, index, array) for op, index in uses]
        # One use as a statistic or as a plain constant rules out training it as anything else.
        role = max(found, key=lambda role: (bool(role.reason), role.kind == "kernel"))
        layers = [self.position[each.op] for each in found if each.op]
        weights = [each for each in found if each.missed or not (each.reason or each.loose)]
        if role.reason and not role.missed and weights and array.size > 1:
            reason = f"{role.reason}, though {weights[0].op!r} reads it as it would a weight"
            role = replace(role, reason=reason, missed=True)
        if not role.reason and self.is_per_row(value, array):
            reason = "it has a copy for each row of the fixed batch"
            role = replace(role, reason=reason, missed=_looks_learned(array))
        readers = tuple(sorted({op: None for op, _ in uses}, key=self.position.__getitem__))
        aliases = tuple(op.name for op, _ in uses if op.name)
        return replace(role, layer=max(layers), aliases=aliases, readers=readers)

    def is_per_row(self, value: Value, array: Array) -> bool:
        """Trained, such a first state would make a row's result depend on its place in a batch."""
        if array.ndim < 2 or not 1 < len(array) == self.batch or (array != array[0]).any():
            return False
        return any(
            any(len(y.shape or ()) == array.ndim for y in op.outputs)
            and (
                op.kind in ELEMENTWISE
                or op.kind == "Loop"
                or (op.kind, index) in _ROW_OPERANDS
                or (op.kind == "Concat" and op["axis"] % array.ndim > 0)
            )
            for op, index in self.readers[value]
        )

    def is_angle(self, product: Op, index: int) -> bool:
        """Tell whether whole numbers are multiplied here, only to take their sines and cosines."""
        if len(product.inputs) != 2 or is_float(
            look_past(product.inputs[1 - index], *RESHAPES).dtype
        ):
            return False
        values, kinds = [product.output], set()
        for op, _ in (reader for value in values for reader in self.readers[value]):
            if op.kind in (*RESHAPES, "Concat", "Transpose"):
                values.append(op.output)
            else:
                kinds.add(op.kind)
        return kinds == {"Cos", "Sin"}

    def role_at(self, op: Op, index: int, array: Array) -> Role:
        if op.kind in ("MatMul", "Einsum") and self.is_angle(op, index):
            return Role("fixed", "it holds the frequencies of a rotary embedding", op)
        if kind := _BY_POSITION.get(op.kind, {}).get(index):
            if kind == "statistic":
                return Role(kind, "it is a running statistic", op)
            # Exporters expand a 0 or a 1 to stand for a bias or a scale that a layer lacks.
            return Role(kind, "" if array.ndim or op.kind == "PRelu" else _NUMBER, op)
        if op.kind in _ON_CODES and index in (0, 3):
            return self.arithmetic_role(op, _ON_CODES[op.kind], op.inputs[3 - index], array)
        # The other inputs of a quantized operator are its data, which come as codes.
        if self.is_scaling(op, index) or (op.kind in FORMULAS and is_float(array.dtype)):
            return Role("fixed", _SCALING, op)
        if op.kind == "Concat":
            return self.token_role(op, index, array)
        recurrent = op.kind in ("LSTM", "GRU", "RNN") and index in (5, 6) and array.ndim > 0
        looped = index in feedback(op).values() and (array != array.ravel()[:1]).any()
        if (recurrent and array.any()) or looped:
            return Role("bias", op=op, loose=True)  # A first state that is not zero was learned.
        if op.kind not in ("Add", "Sub", "Mul", "Div", "Sum") or len(op.inputs) != 2:
            return self.other_role(op, index, array)
        return self.arithmetic_role(op, op.kind, op.inputs[1 - index], array)

    def arithmetic_role(self, op: Op, kind: str, other: Value, array: Array) -> Role:
        before = producer(self.unscaled(other))
        after_product = before and float_kind(before) in _PRODUCTS and self.is_layer(before)
        added = after_product and kind in ("Add", "Sum") and not _is_mask(array, "bias")
        if before and added and (array.size > 1 or self.is_lone_bias(before, other, array)):
            return Role("bias", op=before)
        factors = before.inputs if before and before.kind == "Mul" else ()
        if before and kind == "Add" and any(x in self.stored and is_vector(x) for x in factors):
            return self.loose_role("bias", before, array, other)
        return self.loose_role("scale" if kind in ("Mul", "Div") else "bias", op, array, other)

    def unscaled(self, value: Value) -> Value:
        """Look past the nodes that quantize or dequantize a result."""
        value = look_past(value, *QUANTIZE, *DEQUANTIZE)
        scaling = value.made_by("Mul")
        return scaling.input if scaling and self.is_scaling(scaling, 1) else value

    def is_lone_bias(self, product: Op, result: Value, number: Array) -> bool:
        """Tell whether a number that is added to the `result` of `product` is that layer's bias."""
        widths = (result.shape or ())[1:] or (1,)
        if product.kind == "MatMul" and product.inputs[1] in self.stored:
            kernel = product.inputs[1].shape or ()
            widths = kernel[-1:] if len(kernel) > 1 and isinstance(kernel[-1], int) else widths
        kinds = _BY_POSITION[product.kind]
        biases = (x for i, x in enumerate(product.inputs) if kinds.get(i) == "bias")
        biased = any(x in self.stored and x.shape != () for x in biases)
        return 1 in (widths[0], widths[-1]) and not biased and not _is_epsilon(number)

    def token_role(self, concat: Op, index: int, array: Array) -> Role:
        """Tell a learned token, such as a vision transformer's, from padding."""
        role = self.loose_role("bias", concat, array, concat.output)
        shape, axis = concat.inputs[index].shape or (), concat["axis"]
        if role.reason == PREPROCESSING and len(shape) > 2 and not array.any():
            reason = "it is all zero, so it may be padding or a token that is not yet trained"
            if 0 < axis % len(shape) < len(shape) - 1:
                return replace(role, reason=reason, missed=True)
        return replace(role, token=self.learned.isdisjoint(concat.inputs))

    def other_role(self, op: Op, index: int, array: Array) -> Role:
        """Tell a setting from what may be a weight, at an input for which we know of no role."""
        domain, _ = split_kind(op.kind)
        setting = Role("fixed", f"it is a setting of {op.kind}, not a weight", op)
        if array.size == 1 or domain == "ai.onnx.ml":
            return setting
        if op.kind in FORMULAS:
            return setting
        if index >= _SETTINGS_FROM.get(op.kind, len(op.inputs)):
            return setting
        if domain:  # The scales and biases of a new layer are all ones or all zeros.
            if _is_mask(array, "bias") or _is_mask(array, "scale"):
                return Role("fixed", "it is a mask", op)
            reason = refusal(op) or f"onnxtrain does not know {op.kind}"
            return Role("fixed", reason, op, missed=True)
        if not _looks_learned(array):
            return setting
        return Role("fixed", f"onnxtrain cannot tell what it is to {op.kind}", op, missed=True)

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


def _looks_learned(array: Array) -> bool:
    """Tell trained values from fillers, masks and counts, which are all equal or all whole."""
    # In most weights the first few values settle it.
    parts = (part.astype(np.float64) for part in (array.flat[:16], array))
    return any((x != x.flat[0]).any() and (x != np.floor(x)).any() for x in parts)


def _is_epsilon(number: Array) -> bool:
    """Tell whether it is a small number that somebody typed, which no training would arrive at."""
    size = float(number.item())
    typed = [float(f"{size:.0e}"), *(np.finfo(f"f{n}").eps for n in (2, 4, 8)), np.finfo("f4").tiny]
    return 0 < size < 2e-3 and size in np.array(typed, np.float64).astype(number.dtype).tolist()


def _is_mask(array: Array, kind: Kind) -> bool:
    zero = array == 0
    if kind == "scale":
        return bool(zero.any() and not zero.all() and (zero | (array == 1)).all())
    return bool(not zero.all() and (zero | (array.astype(np.float64) <= -1e4)).all())
