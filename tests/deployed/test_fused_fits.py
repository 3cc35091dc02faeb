"""Fits of files with fused nodes, and what is refused in them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnxtrain import LearningRateSGD, OrtRegressor, UnsupportedModelError
from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.domains import FUSED, SETTINGS, refusal
from onnxtrain.graph.importer.trace import declared_inputs, read_model
from tests.deployed.fused_cases import (
    AT,
    HEADER,
    MATRICES,
    NEW,
    PROJECTED,
    RUNTIME,
    SELF,
    TABLES,
    Fused,
    X,
    grouped,
    ids,
)  # fmt: skip
from tests.support import normal, parse, run

STEP = 0.05
SGD = {"learning_rate": LearningRateSGD(STEP, learning_rate="constant"), "max_iter": 1}
POOLED = "m = ReduceMean<keepdims=0>(h, axis) y = MatMul(m, last)"


def model_of(inputs, nodes, **shapes):
    weights = {name: normal(*shape, seed=n) / 2 for n, (name, shape) in enumerate(shapes.items())}
    text = f"g ({inputs}) => (float[N, 2] y) {{ {nodes.replace('ms.', 'com.microsoft.')} }}"
    return parse(HEADER + text, axis=[1], one=np.int32(1), **weights)


def encoder():
    model = model_of(
        "int32[N, S] ids, int32[N, S] mask",
        f"""e, ends = ms.EmbedLayerNormalization(ids, "", words, places, "", g0, b0, mask)
        a = ms.Attention<num_heads=2>(e, qkv, b1, ends)
        s = ms.SkipLayerNormalization(a, e, g1, b2, b3)
        u = ms.FusedMatMul<transB=1>(s, up) h = ms.BiasGelu(u, b4) {POOLED}""",
        **dict.fromkeys(["g0", "g1", "b0", "b2", "b3", "b4"], (8,)),
        words=(11, 8), places=(9, 8), qkv=(8, 24), b1=(24,), up=(8, 8), last=(8, 2),
    )  # fmt: skip
    return model, padded(6, 5)


def decoder():
    model = model_of(
        "int32[N, S] ids, int32[N, S] mask",
        f"""sizes = Shape<start=1>(mask) total = Cast<to=6>(sizes)
        counts = ReduceSum<keepdims=0>(mask, axis) ends = Sub(counts, one)
        e = Gather(words, ids) n = SimplifiedLayerNormalization(e, g0) p = MatMul(n, qkv)
        a, k, v = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1>
            (p, "", "", "", "", ends, total)
        s = ms.SkipSimplifiedLayerNormalization(a, e, g1) h = ms.QuickGelu(s) {POOLED}""",
        words=(11, 16), g0=(16,), g1=(16,), qkv=(16, 32), last=(16, 2),
    )  # fmt: skip
    return model, padded(6, 5, shortest=1 if RUNTIME >= NEW else 5)


def convolutional():
    model = model_of(
        "float[N, 2, 4] x",
        """c = ms.FusedConv<activation="Tanh">(x, filters, b0) f = Flatten(c)
        y = ms.FusedGemm<activation="Tanh", transB=1>(f, last, b1)""",
        filters=(3, 2, 3), b0=(3,), last=(2, 6), b1=(2,),
    )  # fmt: skip
    return model, {"x": normal(6, 2, 4)}


def padded(n_rows, length, shortest=1):
    rng = np.random.default_rng(length)
    mask = np.arange(length) < rng.integers(shortest, length + 1, (n_rows, 1))
    return {"ids": rng.integers(11, size=mask.shape, dtype=np.int32), "mask": mask.astype(np.int32)}


def weights_of(model):
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: array for name, array in stored.items() if array.dtype.kind == "f"}


def loss_of(model, inputs, y, **changed):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        if tensor.name in changed:
            tensor.CopyFrom(numpy_helper.from_array(changed[tensor.name], tensor.name))
    return np.sum((run(model, **inputs)[0].astype(np.float64) - y) ** 2) / 2 / len(y)


@pytest.mark.parametrize("make", [encoder, decoder, convolutional])
def test_a_step_moves_each_weight_of_the_fused_nodes_down_the_files_slope(make):
    (model, inputs), y = make(), normal(6, 2)
    trainer = OrtRegressor(model, **SGD).fit(inputs, y)
    saved = trainer.get_trained_onnx()
    assert saved.graph.node == model.graph.node
    assert trainer.train_losses_[0] == pytest.approx(loss_of(model, inputs, y), rel=1e-5)
    np.testing.assert_allclose(trainer.predict(inputs), run(saved, **inputs)[0], atol=1e-5)
    for name, before in weights_of(model).items():
        gradient = (before - weights_of(saved)[name]) / STEP
        nudge = 1e-2 * gradient / np.linalg.norm(gradient)
        ahead, behind = (loss_of(model, inputs, y, **{name: before + d}) for d in (nudge, -nudge))
        assert (ahead - behind) / 2e-2 == pytest.approx(np.linalg.norm(gradient), rel=5e-3), name


@pytest.mark.slow
@pytest.mark.parametrize("make", [encoder, decoder, convolutional])
def test_only_kernels_are_penalized(make):
    (model, inputs), y = make(), normal(6, 2)
    plain, decayed = (
        OrtRegressor(model, learning_penalty=penalty, **SGD).fit(inputs, y).trained_coef_
        for penalty in (None, "elastic")
    )
    moved = {name for name in plain if not np.allclose(plain[name], decayed[name], atol=1e-6)}
    assert moved == {name for name, array in weights_of(model).items() if array.ndim > 1}


@pytest.mark.slow
@pytest.mark.parametrize("make", [encoder, decoder])
def test_batches_of_many_lengths_train_as_they_do_one_by_one(make):
    model, _ = make()
    batches = [(padded(3, n, 1 if RUNTIME >= NEW else n), normal(3, 2)) for n in range(2, 10)]
    together = OrtRegressor(model, **SGD).fit_batches(batches)
    for inputs, y in batches:
        model = OrtRegressor(model, **SGD).fit(inputs, y).get_trained_onnx()
    for name, expected in weights_of(model).items():
        np.testing.assert_allclose(together.trained_coef_[name], expected, atol=1e-4)


REFUSED = {
    "attribute of_next_year": Fused("y = Gelu<of_next_year=1>(x)", X),
    "attribute transC": Fused("y = FusedMatMul<transC=1>(x, w)", X | {"w": "8 3"}),
    "attribute x": Fused("y = Gelu<x=1>(x)", X),
    "input 2, 'gate'": Fused("y = BiasGelu(x, b, gate)", X | {"b": "8", "gate": "8"}),
    "output 1": Fused("y, z = Gelu(x)", X),
    "attribute activation='Mish'": Fused('y = FusedGemm<activation="Mish">(a, b, c)', MATRICES),
    "attribute do_rotary=1": Fused("y = Attention<num_heads=2, do_rotary=1>(x, w, b)", PROJECTED),
    "attribute unidirectional=2": Fused(
        "y = Attention<num_heads=2, unidirectional=2>(x, w, b)", PROJECTED
    ),
    "input mask_index with 4 axes": Fused(
        "y = Attention<num_heads=2>(x, w, b, m)", PROJECTED | {"m": ids("B 1 S S", 2)}
    ),
    "input query with packed": Fused("y = MultiHeadAttention<num_heads=2>(q)", {"q": "B S 2 3 4"}),
    "input cache_indirection": Fused(
        'y = MultiHeadAttention<num_heads=2>(q, k, v, "", "", "", "", "", "", c)',
        SELF | {"c": ids("B 1 S", 1)},
    ),
    "attribute scale=2": Fused("y = RotaryEmbedding<scale=2.0>(x, at, cos, sin)", X | AT | TABLES),
    "attribute rotary_embedding_dim=4": Fused(
        "y = RotaryEmbedding<num_heads=1, rotary_embedding_dim=4>(x, at, cos, sin)", X | AT | TABLES
    ),
    "attribute k_quant_type='PER_TENSOR'": grouped('k_quant_type="PER_TENSOR"'),
    "attribute sliding_window_cache=1": grouped("sliding_window_cache=1"),
    "attribute local_window_size=0": grouped("local_window_size=0"),
    "attribute qk_output=3": grouped("qk_output=3"),
    "input q_norm_weight": grouped("", ', "", "", "", "", "", "", "", a, b', a="16", b="16"),
    "input key with another length": grouped(k="B 0 32", v="B 0 32"),
}


@pytest.mark.parametrize(("part", "case"), REFUSED.items(), ids=REFUSED)
def test_what_is_not_handled_is_refused_by_name(part, case):
    g, model = Builder(), read_model(case.model())
    inputs = declared_inputs(g, model)
    y = trace(g, model, inputs)["y"]
    assert y.op.kind == f"com.microsoft::{case.op_type}"
    assert refusal(y.op).startswith(f"onnxtrain does not handle its {part}")
    with pytest.raises(UnsupportedModelError, match=f"{case.op_type} node.* its {part}"):
        gradients(g, [y], [g.like(y)], [next(iter(inputs.values()))])


def test_a_head_trains_on_a_node_that_stays_fused():
    nodes = "p = MatMul(x, first) h = ms.Attention<num_heads=2, unidirectional=2>(p, qkv, b) "
    model = model_of(
        "float[N, 5, 8] x", nodes + POOLED, first=(8, 8), qkv=(8, 24), b=(24,), last=(8, 2)
    )
    inputs, y = {"x": normal(6, 5, 8)}, normal(6, 2)
    trainer = OrtRegressor(model, "last", **SGD).fit(inputs, y)
    assert trainer.train_losses_[0] == pytest.approx(loss_of(model, inputs, y), rel=1e-5)
    assert loss_of(trainer.get_trained_onnx(), inputs, y) < trainer.train_losses_[0]
    for weights in ("first", "qkv"):
        with pytest.raises(UnsupportedModelError, match="attribute unidirectional=2"):
            OrtRegressor(model, [weights, "last"], **SGD).fit(inputs, y)


def test_a_blocked_layout_is_refused_with_advice(tmp_path):
    model = model_of(
        "float[N, 16, 4, 4] x",
        "c = Conv(x, filters) r = Relu(c) f = Flatten(r) y = MatMul(f, last)",
        filters=(16, 16, 3, 3), last=(64, 2),
    )  # fmt: skip
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "all.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    blocked = onnx.load(tmp_path / "all.onnx")
    kernels = [n.input[1] for n in blocked.graph.node if "nchwc" in n.domain and n.input[1:]]
    if not kernels:
        pytest.skip("onnxruntime has no blocked layout for this processor")
    x, y = normal(6, 16, 4, 4), normal(6, 2)
    with pytest.raises(UnsupportedModelError, match=r"NCHWc.*ORT_ENABLE_EXTENDED or lower"):
        OrtRegressor(blocked, [*kernels, "last"], **SGD).fit(x, y)
    head = OrtRegressor(blocked, "last", **SGD).fit(x, y)
    assert head.train_losses_[0] == pytest.approx(loss_of(model, {"x": x}, y), rel=1e-4)


@pytest.mark.parametrize(
    "node",
    [
        "h = ms.RotaryEmbedding(p, at, cos, sin)",
        """h, k, v = ms.GroupQueryAttention<num_heads=1, kv_num_heads=1, do_rotary=1>
        (p, p, p, "", "", ends, total, cos, sin)""",
    ],
    ids=["RotaryEmbedding", "GroupQueryAttention"],
)
def test_rotary_caches_do_not_train(node):
    nodes = f"""p = MatMul(x, first) at = Constant<value=int64[1] {{0}}>() n = Shape<end=1>(x)
        ends = ConstantOfShape<value=int32[1] {{4}}>(n) total = Constant<value=int32 {{5}}>()
        {node} {POOLED}"""
    model = model_of("float[N, 5, 3] x", nodes, first=(3, 16), cos=(9, 8), sin=(9, 8), last=(16, 2))
    trainer = OrtRegressor(model, **SGD).fit(normal(6, 5, 3), normal(6, 2))
    assert set(trainer.trained_coef_) == {"first", "last"}


@pytest.mark.skipif(not hasattr(native, "get_all_operator_schema"), reason="lists no schemas")
def test_the_settings_are_the_rotary_caches():
    schemas = [s for s in native.get_all_operator_schema() if f"{s.domain}::{s.name}" in FUSED]
    caches = {
        f"{s.domain}::{s.name}": tuple(
            i for i, x in enumerate(s.inputs) if x.name in ("cos_cache", "sin_cache")
        )
        for s in schemas
    }
    assert {kind: found for kind, found in caches.items() if found} == SETTINGS
