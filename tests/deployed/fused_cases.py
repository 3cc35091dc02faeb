"""One node of each fused operator, over its attributes and optional inputs."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from tests.support import normal, parse

RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
#: For cases that the kernels of onnxruntime 1.19 lack or get wrong.
NEW = (1, 32)
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
#: Rows, new positions, past positions, both together, the positions of another sequence, 2 B.
SIZES = {"B": 2, "S": 5, "P": 3, "T": 8, "L": 6, "D": 4}


@dataclass
class Fused:
    """A node, and its inputs: sizes for random floats, or sizes and their integers."""

    node: str
    inputs: dict
    #: The oldest onnxruntime that is known to compute it in this way.
    since: tuple = (1, 19)

    def __str__(self):
        return " ".join(self.node.split())

    @property
    def op_type(self):
        return re.search(r"= (\w+)", self.node)[1]

    def dims(self, sizes):
        specs = {k: spec if isinstance(spec, str) else spec[0] for k, spec in self.inputs.items()}
        return {k: [sizes.get(d) or int(d) for d in spec.split()] for k, spec in specs.items()}

    def feeds(self):
        return {
            name: normal(*shape, seed=seed) * np.float32(0.7)
            if isinstance(spec := self.inputs[name], str)
            else np.reshape(spec[1], shape)
            for seed, (name, shape) in enumerate(self.dims(SIZES).items())
        }

    def model(self):
        domain = "" if self.op_type == "SimplifiedLayerNormalization" else "com.microsoft."
        model = parse(f"{HEADER} g () => () {{ {self.node.replace('= ', '= ' + domain, 1)} }}")
        for name, array in self.feeds().items():
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
        outputs = filter(None, model.graph.node[0].output)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        if "qk" in model.graph.node[0].output:  # onnxruntime infers no type for it.
            model.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model


def ints(dims, *values, dtype=np.int32):
    return dims, np.array(values, dtype)


def ids(dims, limit, dtype=np.int32):
    shape = [SIZES.get(d) or int(d) for d in dims.split()]
    return dims, np.random.default_rng(limit).integers(limit, size=shape).astype(dtype)


X = {"x": "B S 8"}
MATRICES = {"a": "B 3", "b": "3 4", "c": "4"}
IMAGE = {"x": "B 4 S 4", "w": "6 4 3 3", "b": "6"}
SKIP = X | {"skip": "B S 8", "gamma": "8"}
EMBED = {"ids": ids("B S", 11), "words": "11 8", "places": "9 8", "gamma": "8", "beta": "8"}
PADDED = ints("B S", 1, 1, 1, 1, 1, 1, 1, 1, 0, 0)

LAYERS = [
    Fused("y = FusedMatMul(x, w)", X | {"w": "8 3"}),
    Fused("y = FusedMatMul<alpha=0.5, transA=1>(a, b)", {"a": "B 3 S", "b": "B 3 4"}),
    Fused("y = FusedMatMul<transB=1>(a, b)", {"a": "B S 3", "b": "4 3"}),
    Fused("y = FusedMatMul<transB=1>(a, b)", {"a": "B S 3", "b": "3"}),
    Fused("y = FusedMatMul<transBatchA=1>(a, b)", {"a": "S B 2 3", "b": "B 2 3 4"}),
    Fused("y = FusedMatMul<transBatchB=1, transB=1>(a, b)", {"a": "B S 3", "b": "4 B 3"}),
    Fused("y = TransposeMatMul<alpha=2.0, transB=1>(a, b)", {"a": "B S 3", "b": "B 4 3"}),
    *(
        Fused(f'y = FusedGemm<activation="{name}"{more}>(a, b, c)', MATRICES)
        for name, more in {
            **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ""),
            **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ", activation_alpha=0.3"),
            **dict.fromkeys(
                ["HardSigmoid", "ParametricSoftplus", "ScaledTanh"],
                ", activation_alpha=0.6, activation_beta=0.4",
            ),
            "Selu": ", activation_alpha=0.6, activation_gamma=1.4",
        }.items()
    ),
    Fused(
        'y = FusedGemm<activation="Tanh", alpha=0.5, beta=2.0, transA=1, transB=1>(a, b, c)',
        {"a": "3 B", "b": "4 3", "c": "1 4"},
    ),
    Fused('y = FusedGemm<activation="Tanh">(a, b)', {"a": "B 3", "b": "3 4"}),
    *(
        Fused(f'y = FusedConv<activation="{name}"{more}, strides=[2, 2]>(x, w, b)', IMAGE)
        for name, more in {
            **dict.fromkeys(["Relu", "Sigmoid", "Tanh"], ""),
            "Clip": ", activation_params=[-0.5, 2.0]",
            "HardSigmoid": ", activation_params=[0.3, 0.4]",
            "LeakyRelu": ", activation_params=[0.3]",
        }.items()
    ),
    Fused('y = FusedConv<activation="HardSwish", strides=[2, 2]>(x, w, b)', IMAGE, NEW),
    Fused(
        'y = FusedConv<activation="Tanh", auto_pad="SAME_UPPER">(x, w, b, z)',
        IMAGE | {"z": "B 6 S 4"},
    ),
    Fused(
        "y = FusedConv<group=2, pads=[1, 2], dilations=[2], kernel_shape=[3]>(x, w)",
        {"x": "B 4 S", "w": "6 2 3"},
    ),
    Fused("y = Gelu(x)", X),
    Fused("y = BiasGelu(x, b)", X | {"b": "8"}),
    Fused("y = FastGelu(x)", X),
    Fused("y = FastGelu(x, b)", X | {"b": "8"}),
    Fused("y = QuickGelu(x)", X),
    Fused("y = QuickGelu<alpha=1.0>(x)", X),
    Fused("y = SimplifiedLayerNormalization<stash_type=1>(x, w)", X | {"w": "8"}),
    Fused(
        "y, f = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, w)", {"x": "B 3 4", "w": "3 4"}
    ),
    Fused("y = SkipLayerNormalization(x, skip, gamma)", SKIP),
    Fused("y = SkipLayerNormalization(x, skip, gamma)", SKIP | {"skip": "S 8"}),
    Fused(
        'y, "", "", sum = SkipLayerNormalization<epsilon=0.1>(x, skip, gamma, beta, bias)',
        SKIP | {"beta": "8", "bias": "8"},
    ),
    Fused("y, mean, f = SkipLayerNormalization(x, skip, gamma)", SKIP, NEW),
    Fused("y = SkipSimplifiedLayerNormalization(x, skip, gamma)", SKIP | {"skip": "1 S 8"}),
    Fused(
        'y, "", "", sum = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, gamma, bias)',
        SKIP | {"bias": "8"},
        NEW,
    ),
    Fused("y, mean, f = SkipSimplifiedLayerNormalization(x, skip, gamma)", SKIP, NEW),
    Fused('y, n = EmbedLayerNormalization(ids, "", words, places, "", gamma, beta)', EMBED),
    Fused(
        """y, n, sum = EmbedLayerNormalization<epsilon=0.1, mask_index_type=1>
        (ids, kinds, words, places, segments, gamma, beta, mask, at)""",
        EMBED | {"kinds": ids("B S", 2), "segments": "2 8", "mask": PADDED, "at": ids("B S", 9)},
    ),
    Fused(
        'y, n = EmbedLayerNormalization(ids, "", words, places, "", gamma, beta, mask, at)',
        EMBED | {"mask": ids("B S", 2), "at": ids("1 S", 9)},
    ),
]

PROJECTED = X | {"w": "8 24", "b": "24"}
CROSS = {"q": "B S 8", "k": "B L 8", "v": "B L 12"}
SELF = {"q": "B S 8", "k": "B S 8", "v": "B S 8"}
PASTS = {"pk": "B 2 P 4", "pv": "B 2 P 4"}
TABLES = {"cos": "12 4", "sin": "12 4"}
AT = {"at": ids("B S", 12, np.int64)}

ATTENTION = [
    Fused("y = Attention<num_heads=2>(x, w, b)", PROJECTED),
    Fused("y = Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3>(x, w, b)", PROJECTED),
    *(
        Fused(f"y = Attention<num_heads=2{more}>(x, w, b, {name})", PROJECTED | {name: mask})
        for name, mask in {
            "ends": ints("B", 5, 3),
            "bounds": ints("D", 5, 4, 0, 2),
            "padded": PADDED,
            "pairs": ids("B S S", 3),
        }.items()
        for more in ("", ", unidirectional=1, mask_filter_value=-2.0")
    ),
    Fused('y = Attention<num_heads=2>(x, w, b, "", "", bias)', PROJECTED | {"bias": "B 2 S S"}),
    Fused(
        "y, present = Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)",
        PROJECTED | {"mask": ints("B T", *[1] * 8, 0, *[1] * 7), "past": "2 B 2 P 4"},
    ),
    Fused(
        'y, present = Attention<num_heads=2, unidirectional=1>(x, w, b, "", empty)',
        PROJECTED | {"empty": "2 B 2 0 4"},
    ),
    Fused("y = MultiHeadAttention<num_heads=2>(q, k, v)", CROSS),
    Fused("y = MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, b)", CROSS | {"b": "28"}),
    Fused("y, pk, pv = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", SELF),
    Fused("y = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", CROSS, NEW),
    *(
        Fused(
            f'y = MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>(q, k, v, "", {name})',
            CROSS | {name: mask},
            NEW,
        )
        for name, mask in {
            "ends": ints("B", 6, 3),
            "padded": ids("B L", 2),
            "pairs": ids("B S L", 2),
        }.items()
    ),
    Fused(
        'y = MultiHeadAttention<num_heads=2>(q, k, v, "", "", bias)',
        CROSS | {"bias": "1 2 S L"},
        NEW,
    ),
    Fused(
        "y = MultiHeadAttention<num_heads=2>(q, cached, v, b)",
        {"q": "B S 8", "cached": "B 2 L 4", "v": "B 2 L 4", "b": "24"},
    ),
    Fused(
        """y, nk, nv = MultiHeadAttention<num_heads=2, unidirectional=1>
        (q, k, v, b, mask, "", pk, pv)""",
        SELF | PASTS | {"b": "24", "mask": ints("B T", *[1] * 8, 0, *[1] * 7)},
    ),
    Fused(
        """y, nk, nv, qk = MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>
        (q, k, v, "", mask, bias, pk, pv)""",
        SELF | PASTS | {"mask": ids("B T", 2), "bias": "B 1 S T"},
        NEW,
    ),
    Fused("y = RotaryEmbedding(x, at, cos, sin)", {"x": "B S 16"} | AT | TABLES),
    Fused("y = RotaryEmbedding<interleaved=1>(x, at, cos, sin)", {"x": "B 3 S 8"} | AT | TABLES),
    Fused(
        "y = RotaryEmbedding<scale=1.0>(x, first, cos, sin)",
        {"x": "B S 16", "first": ints("1", 2, dtype=np.int64)} | TABLES,
    ),
    *(
        Fused(
            f"""y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=8, interleaved={way}>
            (x, at, cos, sin)""",
            {"x": "B S 24"} | AT | TABLES,
        )
        for way in (0, 1)
    ),
]


def grouped(attributes="", more="", since=(1, 19), outputs="y, nk, nv", **inputs):
    """A prompt with 4 query heads and 2 key heads of width 16, unless `inputs` say otherwise."""
    given = {"q": "B S 64", "k": "B S 32", "v": "B S 32", "pk": "B 2 0 16", "pv": "B 2 0 16"}
    given |= {"last": ints("B", 4, 4), "total": ints("", 5)}
    names = ", ".join(name if (given | inputs)[name] else '""' for name in given)
    heads = ", ".join(filter(None, ["num_heads=4, kv_num_heads=2", attributes]))
    node = f"{outputs} = GroupQueryAttention<{heads}>({names}{more})"
    return Fused(node, {name: spec for name, spec in (given | inputs).items() if spec}, since)


ROTARY = {"more": ", cos, sin", "cos": "12 8", "sin": "12 8"}
PLACED = ROTARY | AT | {"more": ", cos, sin, at"}
ROOMY = {"pk": "B 2 T 16", "pv": "B 2 T 16"}
SHORT = {"last": ints("B", 4, 2)}
ONE_STEP = {"q": "B 1 64", "k": "B 1 32", "v": "B 1 32", "pk": "B 2 P 16", "pv": "B 2 P 16"}
ONE_ROW = {"q": "1 S 64", "k": "1 S 32", "v": "1 S 32", "pk": "1 2 P 16", "pv": "1 2 P 16"}

GROUPED = [
    grouped(),
    grouped(pk=None, pv=None),
    grouped("do_rotary=1", q="B S 128", k=None, v=None, **ROTARY),
    grouped("do_rotary=1, rotary_interleaved=1", **ROTARY),
    grouped("do_rotary=1", q="B S 256", k=None, v=None, pk="B 2 0 32", pv="B 2 0 32", **ROTARY),
    grouped("scale=0.1, softcap=0.5", since=NEW),
    grouped("local_window_size=2", since=NEW),
    grouped("smooth_softmax=1", since=NEW),
    grouped("do_rotary=1", since=NEW, **SHORT, **ROTARY),
    grouped("local_window_size=2", since=NEW, last=ints("B", 4, 0)),
    grouped("causal=0", since=NEW, **SHORT),
    grouped("do_rotary=1", since=NEW, **PLACED),
    grouped(
        "do_rotary=1",
        since=NEW,
        **PLACED | ONE_ROW | {"at": ids("1 S", 12, np.int64)},
        last=ints("1", 7),
        total=ints("", 8),
    ),
    grouped(
        "do_rotary=1",
        since=NEW,
        **PLACED | {"more": ', cos, sin, at, "", "", "", "", "", "", n'},
        **ROOMY,
        n=ints("B", 5, 5),
        last=ints("B", 7, 5),
        total=ints("", 8),
    ),
    grouped(
        "do_rotary=1",
        since=NEW,
        **PLACED | {"more": ', cos, sin, at, "", "", "", "", "", "", n'},
        n=ints("B", 5, 5),
    ),
    grouped(
        "do_rotary=1",
        since=NEW,
        **ROTARY | {"more": ', cos, sin, "", "", "", "", "", "", "", n'},
        **ROOMY,
        n=ints("B", 5, 5),
        last=ints("B", 4, 6),
        total=ints("", 8),
    ),
    *(
        grouped(
            f"qk_output={mode}, softcap=0.5",
            ', "", "", "", bias',
            NEW,
            "y, nk, nv, qk",
            bias="1 4 S S",
            **SHORT,
        )
        for mode in (1, 2)
    ),
    grouped("softcap=0.5", ', "", "", "", bias', NEW, bias="B 1 S S"),
    grouped("", ', "", "", "", "", sink', NEW, sink="4", **SHORT),
    grouped("do_rotary=1", **ONE_STEP, **ROTARY, last=ints("B", 3, 1), total=ints("", 4)),
    grouped("", **ONE_STEP, last=ints("B", 1, 0), total=ints("", 2)),
    grouped("do_rotary=1", since=NEW, **ONE_ROW, **ROTARY, last=ints("1", 7), total=ints("", 8)),
    grouped("local_window_size=3", since=NEW, **ONE_ROW, last=ints("1", 7), total=ints("", 8)),
    grouped("do_rotary=1", since=NEW, **ROOMY, **SHORT, **ROTARY),
]

CASES = LAYERS + ATTENTION + GROUPED
