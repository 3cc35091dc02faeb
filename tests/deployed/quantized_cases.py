"""Small graphs from a float ``x`` to a float ``y``, with a case for each quantized operator."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

from tests.support import normal, parse

INT4, UINT4 = (onnx.helper.tensor_dtype_to_np_dtype(number) for number in (22, 21))
IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24)
f32, u8, i8 = np.float32, np.uint8, np.int8


def codes(*shape, dtype=u8, low=0, high=256, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def weights(*shape, seed=0):
    """Codes of 7 bits, with which no processor's kernels saturate."""
    return codes(*shape, dtype=i8, low=-64, high=64, seed=seed)


def scales(*shape, size=0.003):
    return f32(size * (1.5 + np.tanh(normal(*shape, seed=3))))


def model_of(nodes, shape, **stored):
    """``ms.`` is short for com.microsoft, and tensors that no node reads are left out."""
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    read = {name: stored[name] for name in stored.keys() & re.findall(r"\w+", nodes)}
    nodes = nodes.replace("ms.", "com.microsoft.")
    return parse(f"{header} g (float{list(shape)} x) => (y) {{ {nodes} }}", **read)


def run_kernels(model, x, **others):
    """Run the nodes as they are. onnxruntime's optimizer would fuse some, and round their input."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(None, {"x": x} | others)
    except (
        native.Fail,
        native.InvalidArgument,
        native.InvalidGraph,
        native.NotImplemented,
        native.RuntimeException,
    ):
        if not IS_OLD:
            raise
        pytest.skip("this onnxruntime lacks the kernel")


#: Ranges that hold every number of the cases: s and z for inputs, t and u for results.
RANGES = {"s": f32(0.03), "z": u8(120), "t": f32(0.05), "u": u8(130)}


@dataclass
class Case:
    nodes: str
    shape: tuple
    stored: dict
    #: By how much rounding may part the kernel from the formula.
    tolerance: float

    @property
    def model(self):
        return model_of(self.nodes, self.shape, **RANGES | self.stored)

    @property
    def x(self):
        return np.clip(normal(*self.shape, seed=7), -2, 2)


def floats(nodes, shape, tolerance=1e-5, **stored):
    return Case(nodes, shape, stored, tolerance)


def static(nodes, shape, **stored):
    """A case of nodes from the codes ``q`` to the codes ``r``, which may differ by one."""
    whole = f"q = QuantizeLinear(x, s, z) {nodes} y = DequantizeLinear(r, t, u)"
    return Case(whole, shape, stored, 0.0501)


def pair(shape, s, z, attributes="", domain=""):
    nodes = f"""q = {domain}QuantizeLinear{attributes}(x, s, z)
        y = {domain}DequantizeLinear{attributes}(q, s, z)"""
    return floats(nodes, shape, s=s, z=z)


def nbits(bits, k, zeros="", bias="", block=16, n=5):
    count = -(-k // block)
    return floats(
        f"""y = ms.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}>
            (x, w, s, "{zeros}", "", "{bias}")""",
        (2, 3, k),
        w=codes(n, count, block * bits // 8),
        s=scales(n, count, size=0.5**bits),
        packed=codes(n, -(-count * bits // 8), seed=1),
        real=scales(n, count, size=2),
        b=normal(n),
    )


def bnb4(kind, k, n):
    return floats(
        f"y = ms.MatMulBnb4<K={k}, N={n}, block_size=16, quant_type={kind}>(x, w, s)",
        (2, 3, k),
        w=codes((k * n + 1) // 2),
        s=scales(-(-k * n // 16), size=0.3),
    )


def gather(attributes, zeros, shape, **stored):
    nodes = f"""e = ms.GatherBlockQuantized<block_size=16, {attributes}>(w, ids, s, "{zeros}")
        y = Mul(e, x)"""
    return floats(nodes, shape, ids=np.int64([[2, 0], [2, -1]]), **stored)


DYNAMIC = "q, a, c = DynamicQuantizeLinear(x) "
RESCALED = " f = Cast<to=1>(i) m = Mul(a, k) y = Mul(f, m)"
DENSE = {"w": weights(6, 4), "k": scales(4), "n": np.zeros(4, i8), "b": normal(4)}
FILTERS = {"w": weights(4, 1, 3, 3), "k": scales(4), "n": np.zeros(4, i8)}
WINDOW = "group=2, pads=[1, 0, 1, 1], strides=[2, 1]"
BIAS = codes(4, dtype=np.int32, low=-3000, high=3000)
IMAGE = (2, 2, 5, 5)
OTHER = {"o": codes(6), "k": f32(0.01), "n": u8(100)}

CASES = {
    "a pair": pair((3, 4), f32(0.03), u8(120)),
    "a pair by axis": pair((3, 4, 2), scales(4, size=0.04), weights(4) // 8),
    "a pair by block": pair(
        (3, 5), scales(3, 3, size=0.04), weights(3, 3) // 8, "<axis=1, block_size=2>"
    ),
    "a pair of 4 bits": pair((3, 4), f32(0.4), np.array(1, INT4)),
    "a pair of 16 bits": pair((3, 4), f32(0.001), np.uint16(30000), domain="ms."),
    "a pair without a zero point": floats(
        "a = Abs(x) q = QuantizeLinear(a, s) y = DequantizeLinear(q, s)", (3, 4)
    ),
    "stored codes": floats(
        "d = DequantizeLinear<axis=1>(w, k, n) e = Transpose<perm=[1, 0]>(d) "
        "y = Gemm<transB=1>(x, e)",
        (3, 6), **DENSE,
    ),
    "stored filters": floats(
        f"d = DequantizeLinear<axis=0>(w, k, n) y = Conv<{WINDOW}>(x, d)", IMAGE, **FILTERS
    ),
    "stored blocks of 4 bits": floats(
        "d = DequantizeLinear<axis=0, block_size=4>(w, k) y = MatMul(x, d)",
        (3, 6), w=codes(6, 4, dtype=INT4, low=-8, high=8), k=scales(2, 4, size=0.1),
    ),
    "MatMulInteger": floats(
        DYNAMIC + "i = MatMulInteger(q, w, c, n)" + RESCALED,
        (2, 3, 6), **DENSE | {"n": weights(4) // 8},
    ),
    "ConvInteger": floats(
        DYNAMIC + f"i = ConvInteger<{WINDOW}>(q, w, c, n)" + RESCALED,
        IMAGE, w=codes(4, 1, 3, 3), k=f32(0.003), n=u8(100),
    ),
    "MatMulIntegerToFloat": floats(
        DYNAMIC + "y = ms.MatMulIntegerToFloat(q, w, a, k, c, n, b)", (2, 3, 6), **DENSE
    ),
    "DynamicQuantizeMatMul": floats(
        "y = ms.DynamicQuantizeMatMul(x, w, k, n, b)", (2, 3, 6), **DENSE
    ),
    "QLinearMatMul": static("r = QLinearMatMul(q, s, z, w, k, n, t, u)", (2, 3, 6), **DENSE),
    "QLinearMatMul of a tensor with itself": static(
        "r = QLinearMatMul(q, s, z, q, s, z, t, u)", (2, 2)
    ),
    "QLinearConv": static(
        f"r = QLinearConv<{WINDOW}>(q, s, z, w, k, n, t, u, b)", IMAGE, **FILTERS, b=BIAS
    ),
    "QLinearConv, channels last": static(
        f"r = ms.QLinearConv<{WINDOW}, channels_last=1>(q, s, z, w, k, n, t, u)",
        (2, 5, 4, 2), **FILTERS,
    ),
    "QGemm": static(
        "r = ms.QGemm<transB=1, alpha=0.5>(q, s, z, w, k, n, b, t, u)",
        (3, 6), **DENSE | {"w": weights(4, 6), "b": BIAS},
    ),
    "QGemm to floats": floats(
        "q = QuantizeLinear(x, s, z) y = ms.QGemm<transA=1>(q, s, z, w, k, n)", (6, 3), **DENSE
    ),
    "QLinearAdd": static("r = ms.QLinearAdd(o, k, n, q, s, z, t, u)", (3, 6), **OTHER),
    "QLinearMul": static("r = ms.QLinearMul(q, s, z, o, k, n, t, u)", (3, 6), **OTHER),
    "QLinearWhere": static(
        "r = ms.QLinearWhere(c, q, s, z, o, k, n, t, u)", (3, 6), c=normal(3, 6) > 0, **OTHER
    ),
    "QLinearConcat": static("r = ms.QLinearConcat<axis=0>(t, u, o, k, n, q, s, z)", (5,), **OTHER),
    "QLinearSigmoid": static("r = ms.QLinearSigmoid(q, s, z, t, u)", (3, 6)),
    "QLinearLeakyRelu": static("r = ms.QLinearLeakyRelu<alpha=0.3>(q, s, z, t, u)", (3, 6)),
    **{
        f"QLinearSoftmax of opset {opset}": static(
            f"r = ms.QLinearSoftmax<axis=1, opset={opset}>(q, s, z, t, u)",
            (2, 3, 2), t=f32(1 / 256), u=u8(0),
        )
        for opset in (11, 13)
    },
    "QLinearAveragePool": static(
        """r = ms.QLinearAveragePool<kernel_shape=[2, 3], pads=[0, 1, 1, 1], strides=[2, 2]>
            (q, s, z, t, u)""",
        IMAGE,
    ),
    "QLinearGlobalAveragePool": static(
        "r = ms.QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, u)", (2, 2, 3, 4)
    ),
    "NhwcMaxPool": static("r = ms.NhwcMaxPool<kernel_shape=[2, 2]>(q)", (1, 3, 4, 2)),
    "MaxPool on codes": static(
        "r = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(q)", (1, 2, 4, 4)
    ),
    "codes that are moved": static(
        """a = Transpose(q) b = Reshape(a, flat) c = Concat<axis=0>(b, o) d = Gather(c, ids)
        e = Pad(d, pads, z) f, r = Split<num_outputs=2>(e)""",
        (3, 2), flat=[-1], ids=[0, 7, 3, 3, 1, 4], pads=[1, 1], **OTHER,
    ),
    "codes that cross a Scan": static(
        """last, r = Scan<num_scan_inputs=1, body=g (uint8[2] state, uint8[2] row)
            => (uint8[2] next, uint8[2] out) {
            next = ms.QLinearAdd(state, t, u, row, s, z, t, u)
            first = Gather(q, zero) out = ms.QLinearAdd(next, t, u, first, s, z, t, u) }>(o, q)""",
        (2, 2), o=u8([130, 131]), zero=np.int64(0),
    ),
    "MatMulNBits": nbits(4, 64, block=32),
    "MatMulNBits with a bias and a short block": nbits(4, 40, "packed", "b"),
    "MatMulNBits with float zero points": nbits(4, 32, "real"),
    "MatMulNBits of 2 bits": nbits(2, 48, "packed"),
    "MatMulNBits of 8 bits": nbits(8, 40, "packed"),
    "MatMulNBits of 8 bits without zero points": nbits(8, 32),
    "MatMulBnb4 of FP4": bnb4(0, 32, 4),
    "MatMulBnb4 of NF4": bnb4(1, 9, 5),
    "GatherBlockQuantized": gather("bits=4", "", (32,), w=codes(4, 16), s=scales(4, 2)),
    "GatherBlockQuantized with zero points": gather(
        "bits=4", "n", (48,), w=codes(4, 24), s=scales(4, 3), n=codes(4, 2)
    ),
    "GatherBlockQuantized of 8 bits": gather("bits=8", "", (20,), w=codes(4, 20), s=scales(4, 2)),
    "GatherBlockQuantized of int4": gather(
        "gather_axis=1", "n", (2,), w=codes(3, 20, dtype=INT4, low=-8, high=8), s=scales(3, 2),
        n=codes(3, 2, dtype=INT4, low=-8, high=8),
    ),
    "QAttention": floats(
        DYNAMIC + "y = ms.QAttention<num_heads=2>(q, w, b, a, k, ends, c, n)",
        (2, 3, 4), w=weights(4, 12), b=normal(12), k=scales(12, size=0.01), n=np.zeros(12, i8),
        ends=np.int32([3, 2]),
    ),
    "QEmbedLayerNormalization": floats(
        """e, ends = ms.QEmbedLayerNormalization<epsilon=1e-5>
            (ids, "", w, p, "", o, o, "", s, t, "", k, k, z, u, "", n, n) y = Mul(e, x)""",
        (6,), ids=np.int32([[1, 0, 1]]), w=codes(2, 6), p=codes(4, 6), **OTHER,
    ),
    "DynamicQuantizeLSTM": floats(
        """y, h, c = ms.DynamicQuantizeLSTM<hidden_size=2>
            (x, w, r, b, "", "", "", "", k, n, k, n)""",
        (3, 2, 4), 0.01, w=weights(1, 4, 8), r=weights(1, 2, 8), b=normal(1, 16),
        k=scales(1, 8, size=0.005), n=np.zeros((1, 8), i8),
    ),
}  # fmt: skip
