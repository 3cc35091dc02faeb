"""The graphs that are written for CUDA compute, on the CPU, what the plain ones do."""

import itertools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxtrain.graph import Builder, ops_behind, trace
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.runtime import Device, Session
from onnxtrain.runtime.ort import cuda, session
from onnxtrain.runtime.ort.cuda import for_cuda
from tests.runtime.test_devices import assert_same_fit
from tests.support import normal, parse, run


def write_for_cuda(monkeypatch):
    for_device = session.for_device
    monkeypatch.setattr(session, "for_device", lambda g, y, _: for_device(g, y, Device("cuda")))


def traced(model, x):
    g = Builder()
    value = g.input("x", x.dtype, x.shape)
    return g, value, trace(g, read_model(model), {"x": value})["y"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "resnet", "encoder", "decoder", "hybrid"])
def test_a_fit(name, monkeypatch):
    from tests.runtime.cuda.networks import NEWEST, fit

    expected = fit(name, NEWEST, learning_rate=0.05, jit=False)
    write_for_cuda(monkeypatch)
    assert_same_fit(fit(name, NEWEST, learning_rate=0.05, jit=False), expected)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_conv_transpose_with_any_pads(stride, dilation):
    x = normal(2, 2, 6, 3)
    for before, after, extra in itertools.product(range(3), range(4), range(stride)):
        layout = (
            f"strides=[{stride},2], dilations=[{dilation},1], pads=[{before},1,{after},0], "
            f"output_padding=[{extra},0], group=2"
        )
        text = f"g (float[2,2,6,3] x) => (y) {{ y = ConvTranspose<{layout}>(x, w, b) }}"
        model = parse(text, w=normal(2, 2, 3, 3), b=normal(4))
        g, value, y = traced(model, x)
        (y,), _ = for_cuda(g, [y])
        pads = ops_behind([y])[0]["pads"]
        assert pads[:2] == pads[2:]
        (found,) = Session.compile(g, {"x": value}, {"y": y}).run({"x": x})
        assert_allclose(found, run(model, x)[0], atol=1e-5, strict=True)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [[0], [-1], [0, 2]])
def test_reduce_max_for_older_releases(axes, keepdims, monkeypatch):
    monkeypatch.setattr(cuda, "_IS_OLD_RELEASE", True)
    g, x = Builder(), normal(2, 3, 4)
    x[0, 1] = -np.inf
    value = g.input("x", x.dtype, x.shape)
    (y,), _ = for_cuda(g, [g.ReduceMax(value, axes, keepdims=int(keepdims))])
    assert bool(y.made_by("ReduceMax")) == (len(axes) > 1)
    (found,) = Session.compile(g, {"x": value}, {"y": y}).run({"x": x})
    assert_array_equal(found, x.max(tuple(axes), keepdims=keepdims), strict=True)


def test_equal_for_older_releases(monkeypatch):
    monkeypatch.setattr(cuda, "_IS_OLD_RELEASE", True)
    g, x = Builder(), np.float32([0, -0.0, 1, np.inf, np.nan])
    value = g.input("x", x.dtype, x.shape)
    (y,), _ = for_cuda(g, [g.Equal(value, x[:, None])])
    assert not y.made_by("Equal")
    assert_array_equal(*Session.compile(g, {"x": value}, {"y": y}).run({"x": x}), x == x[:, None])


@pytest.mark.parametrize(
    ("nodes", "opset", "oldest"),
    [
        ("t = Transpose(x) y = Elu(t)", 28, 21),
        ("y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)", 25, 21),
        # The older shape would have a third window, which starts in the padding.
        ("y = MaxPool<kernel_shape=[3], strides=[3], pads=[1,1], ceil_mode=1>(x)", 25, 22),
        ("t = Transpose(x) y = RMSNormalization(t, t)", 28, 23),
        ("t = Elu(x) y = RMSNormalization(t, x)", 28, 21),
        ('h = Cast<to=10, round_mode="up">(x) y = Cast<to=1>(h)', 25, 24),
        ("t = Elu(x) y = Mod(x, t)", 28, 28),
        ("h = Cast<to=16>(x) s = Sin(h) y = Cast<to=1>(s)", 25, 22),
        (
            """m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <
            then_branch = a () => (p) { p = RMSNormalization(x, x) },
            else_branch = b () => (q) { q = Neg(x) }>""",
            25,
            23,
        ),
    ],
)
def test_the_opset_is_the_oldest_that_keeps_the_meaning(nodes, opset, oldest, monkeypatch):
    x, model = normal(2, 2, 5), parse(f"g (float[2,2,5] x) => (y) {{ {nodes} }}", opset)
    g, value, y = traced(model, x)
    assert for_cuda(g, [y])[1] == oldest
    if "to=16" not in nodes:  # The CPU has no Sin for bfloat16.
        write_for_cuda(monkeypatch)
        compiled = Session.compile(g, {"x": value}, {"y": y})
        assert onnx.load_from_string(compiled._model).opset_import[0].version == oldest
        assert_allclose(*compiled.run({"x": x}), *run(model, x), atol=1e-5, strict=True)


def test_an_opset_that_nobody_has_compared_is_kept():
    g = Builder(onnx.defs.onnx_opset_version() + 1)
    assert for_cuda(g, [g.Elu(g.input("x", np.float32, [1]))])[1] == g.opsets[""]
