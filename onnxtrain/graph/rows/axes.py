"""For each operator, where an axis of an input goes in the outputs.

A rule takes the operator, the index of the input and the axis. It gives None if the operator works
along that axis, so that one entry's result can depend on another entry or on its own place.
"""

from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias, TypeVar

import numpy as np

from onnxtrain.graph.schemas import ELEMENTWISE
from onnxtrain.graph.shapes import spell_out
from onnxtrain.graph.values import Op, Value

#: The result is the axis of every output, or a tuple with one for each.
AxisRule: TypeAlias = Callable[[Op, int, int], int | tuple[int, ...] | None]
AXIS_RULES: dict[str, AxisRule] = {}
_Rule = TypeVar("_Rule", bound=AxisRule)


def _rule(standard: str, ml: str = "", microsoft: str = "") -> Callable[[_Rule], _Rule]:
    """Register a rule for the operators that are listed, by domain, with spaces between them."""

    def register(rule: _Rule) -> _Rule:
        for prefix, names in (("", standard), ("ai.onnx.ml::", ml), ("com.microsoft::", microsoft)):
            AXIS_RULES.update({prefix + name: rule for name in names.split()})
        return rule

    return register


def _rank(x: Value) -> int:
    """An operator without shape inference is taken to give a matrix."""
    return 2 if x.shape is None else x.rank


def _positive(axes: Iterable[int], x: Value) -> list[int]:
    return [axis % _rank(x) for axis in axes]


def _listed(op: Op, index: int, default: Iterable[int]) -> list[int]:
    """Read the axes that an input lists. If it is not known, it may list any."""
    if (axes := op.optional(index)) is None:
        return list(default)
    every = range(_rank(op.input))
    return _positive(every if axes.constant is None else axes.constant.ravel().tolist(), op.input)


def _unless(axis: int, along: Collection[int]) -> int | None:
    return None if axis in along else axis


@_rule(
    " ".join(ELEMENTWISE)
    + """ Acos Acosh Asin Asinh Atan Atanh Bernoulli BitCast BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor CastLike Celu Cosh DequantizeLinear Dropout Elu Expand Expm1 Gelu HardSwish
    IsInf IsNaN Log1p Mean Mish PRelu QuantizeLinear RandomNormalLike RandomUniformLike
    RegexFullMatch Round Selu Shrink Sinh Softsign StringConcat Swish Tan ThresholdedRelu""",
    ml="Binarizer CategoryMapper Imputer LabelEncoder Scaler",
    microsoft="""BiasGelu DequantizeLinear FastGelu Gelu QLinearAdd QLinearLeakyRelu QLinearMul
    QLinearSigmoid QLinearWhere QuantizeLinear QuickGelu""",
)
def broadcast_axis(op: Op, index: int, axis: int) -> int:
    x, y = op.inputs[index], op.output
    return axis if x.shape is None or y.shape is None else axis + y.rank - x.rank


@_rule("DynamicQuantizeLinear")
def _requantize(op: Op, index: int, axis: int) -> tuple[int]:
    """The scale follows the whole batch, but it changes only how the numbers are rounded."""
    return (axis,)


@_rule(
    """AffineGrid Attention AveragePool CausalConvWithState Col2Im DeformConv DepthToSpace
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample LpPool LRN MaxPool MaxUnpool Multinomial
    RotaryEmbedding SpaceToDepth STFT StringNormalizer StringSplit TfIdfVectorizer Det""",
    ml="""FeatureVectorizer Normalizer OneHotEncoder SVMClassifier SVMRegressor TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor ZipMap LinearClassifier LinearRegressor""",
    microsoft="""Attention EmbedLayerNormalization GroupQueryAttention Inverse MultiHeadAttention
    MurmurHash3 NhwcMaxPool QAttention QEmbedLayerNormalization QLinearAveragePool
    QLinearGlobalAveragePool RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization Tokenizer""",
)
def _batched(op: Op, index: int, axis: int) -> int | None:
    return None if axis else 0


@_rule(
    """Conv ConvInteger ConvTranspose GroupNormalization InstanceNormalization QLinearConv""",
    microsoft="CDist FusedConv FusedGemm GroupNorm NhwcFusedConv QGemm QLinearConv",
)
def _batched_with_weights(op: Op, index: int, axis: int) -> int | None:
    return None if index or axis or op.get("transA") else 0


@_rule("", ml="ArrayFeatureExtractor")
def _extract(op: Op, index: int, axis: int) -> int | None:
    return None if index else _unless(axis, [_rank(op.input) - 1])


@_rule("BatchNormalization")
def _batch_normalization(op: Op, index: int, axis: int) -> int | None:
    return None if index or op.get("training_mode") else _unless(axis, [1])


@_rule(
    """Concat GatherElements Hardmax LogSoftmax LpNormalization ScatterElements Softmax Split
    TopK""",
    microsoft="QLinearConcat QLinearSoftmax",
)
def _along_axis(op: Op, index: int, axis: int) -> int | None:
    return _unless(axis, _positive([op.get("axis", -1)], op.inputs[index]))


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _from_axis_on(op: Op, index: int, axis: int) -> int | None:
    axis = broadcast_axis(op, index, axis)
    return axis if axis < op.get("axis", -1) % _rank(op.input) else None


@_rule("MeanVarianceNormalization")
def _mean_variance(op: Op, index: int, axis: int) -> int | None:
    return _unless(axis, _positive(op["axes"], op.input))


@_rule("CumProd CumSum")
def _cumulative(op: Op, index: int, axis: int) -> int | None:
    return None if index else _unless(axis, _listed(op, 1, []))


@_rule("DFT")
def _fourier(op: Op, index: int, axis: int) -> int | None:
    last = _rank(op.input) - 1
    return None if index else _unless(axis, [last, *_listed(op, 2, [last - 1])])


@_rule("Trilu")
def _triangle(op: Op, index: int, axis: int) -> int | None:
    return axis if not index and axis < _rank(op.input) - 2 else None


@_rule(
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""
)
def _reduction(op: Op, index: int, axis: int) -> int | None:
    along = _positive([op["axis"]], op.input) if op.kind.startswith("Arg") else _listed(op, 1, [])
    if index or axis in along or not (along or op["noop_with_empty_axes"]):
        return None
    return axis if op["keepdims"] else axis - sum(other < axis for other in along)


@_rule("Slice")
def _slice(op: Op, index: int, axis: int) -> int | None:
    count = (op.inputs[1].static_shape or (_rank(op.input),))[0]
    if index or axis not in _listed(op, 3, range(count)):
        return None if index else axis
    steps = op.optional(4)
    forward = steps is None or (steps.constant is not None and bool((steps.constant > 0).all()))
    return axis if forward and _keeps_size(op, axis) else None


@_rule("Pad")
def _pad(op: Op, index: int, axis: int) -> int | None:
    if index or (pads := op.inputs[1].constant) is None:
        return _resize(op, index, axis)
    axes = _listed(op, 3, range(pads.size // 2))
    return _unless(
        axis, [a for a, ends in zip(axes, pads.reshape(2, -1).T, strict=False) if any(ends)]
    )


@_rule("CenterCropPad Resize Tile Upsample")
def _resize(op: Op, index: int, axis: int) -> int | None:
    known = isinstance((op.output.shape or "?" * (axis + 1))[axis], int)
    return axis if not index and (_keeps_size(op, axis) if known else not axis) else None


def _keeps_size(op: Op, axis: int) -> bool:
    before, after = op.input.shape, op.output.shape
    return before is not None and after is not None and before[axis] == after[axis]


@_rule("Transpose")
def _transpose(op: Op, index: int, axis: int) -> int:
    return list(op.get("perm") or range(_rank(op.input))[::-1]).index(axis)


@_rule("Squeeze")
def _squeeze(op: Op, index: int, axis: int) -> int:
    ones = (other for other, size in enumerate(op.input.shape or ()) if size == 1)
    return axis - sum(other < axis for other in _listed(op, 1, ones))


@_rule("Unsqueeze OneHot")
def _insert(op: Op, index: int, axis: int) -> int | None:
    new = np.array(op["axis"]) if op.kind == "OneHot" else op.inputs[1].constant
    if index or new is None:
        return None
    rank = max(_rank(op.input), axis + 1) + new.size
    return [other for other in range(rank) if other not in new % rank][axis]


@_rule(
    "MatMul MatMulInteger QLinearMatMul",
    microsoft="DynamicQuantizeMatMul MatMulBnb4 MatMulIntegerToFloat MatMulNBits",
)
def _matrix_product(op: Op, index: int, axis: int) -> int | None:
    second = 3 if op.kind == "QLinearMatMul" else 1
    if index not in (0, second):
        return None
    rank, other = _rank(op.inputs[index]), _rank(op.inputs[second - index])
    if axis == (max(rank - 2, 0) if index else rank - 1):
        return None
    if other == 1:
        return axis - (axis == rank - 1)
    return axis + max(other - rank, 0) if "::" not in op.kind else axis


@_rule("Gemm")
def _gemm(op: Op, index: int, axis: int) -> int | None:
    if index == 2:
        return axis + 2 - _rank(op.inputs[2])
    return index if axis ^ bool(op["transB" if index else "transA"]) == index else None


@_rule("Einsum")
def _einsum(op: Op, index: int, axis: int) -> int | None:
    if any(x.shape is None for x in op.inputs):
        return None
    terms, result = spell_out(op)
    return result.index(letter) if (letter := terms[index][axis]) in result else None


@_rule("Gather", microsoft="GatherBlockQuantized")
def _gather(op: Op, index: int, axis: int) -> int | None:
    along: int = op.get("axis", 0) % _rank(op.input)
    if index:
        return along + axis
    return None if axis == along else axis + (axis > along) * (_rank(op.inputs[1]) - 1)


@_rule("GatherND ScatterND")
def _by_coordinates(op: Op, index: int, axis: int) -> int | None:
    """The indices have some leading axes, and on their last a coordinate for each of the data's."""
    indices = op.inputs[1]
    if indices.shape is None or isinstance(depth := indices.dims[-1], str):
        return None
    shared, leading = op.get("batch_dims", 0), indices.rank - 1
    if op.kind == "ScatterND":
        if index:
            return axis - leading + depth if index == 2 and axis >= leading else None
        return axis if axis >= depth else None
    if index or axis < shared:
        return axis if axis < leading else None
    return axis - shared - depth + leading if axis >= shared + depth else None


@_rule("GRU LSTM RNN")
def _recurrent(op: Op, index: int, axis: int) -> tuple[int, ...] | None:
    batch = 0 if op.get("layout") else 1
    expected = {0: batch, 4: 0, 5: batch, 6: batch}.get(index)
    return (2 * batch, batch, batch) if axis == expected else None


@_rule("ReverseSequence")
def _reverse(op: Op, index: int, axis: int) -> int | None:
    batch: int = op["batch_axis"]
    return batch if index or axis == batch else None


# In a sequence or an optional, an axis is that of the tensors inside.


@_rule("Optional OptionalGetElement SequenceAt SequenceConstruct SequenceErase SequenceInsert")
def _container(op: Op, index: int, axis: int) -> int:
    return axis


@_rule("SplitToSequence")
def _unbind(op: Op, index: int, axis: int) -> int | None:
    along, drops = op["axis"] % _rank(op.input), op.optional(1) is None and not op["keepdims"]
    return None if index or axis == along else axis - (drops and axis > along)


@_rule("ConcatFromSequence")
def _stack(op: Op, index: int, axis: int) -> int | None:
    if op["axis"] < 0 and op.output.shape is None:
        return None
    along: int = op["axis"] + (op.output.rank if op["axis"] < 0 else 0)
    return axis + (axis >= along) if op["new_axis"] else _unless(axis, [along])
