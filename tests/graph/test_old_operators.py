"""Operators that ONNX has dropped or changed, against plain onnxruntime."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from onnxtrain import OrtRegressor, UnsupportedModelError
from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.trace import read_model
from tests.backward.checking import differentiate
from tests.graph.comparing import assert_traces_faithfully
from tests.support import normal, parse, run

X = normal(3, 2, 4, 5)
CONSTANTS = {
    "starts": np.int32([1, -4]),
    "ends": np.int32([9, -1]),
    "axes": np.int32([2, 3]),
    "gain": normal(4, 5),
    "places": np.zeros((3, 1, 4, 5), np.int64),
    "updates": normal(3, 1, 4, 5),
}
NODES = [
    (7, "Affine<alpha=2.0, beta=-1.0>(x)"),
    (7, "Affine(x)"),
    (7, "Crop<border=[1, 0, 2, 1]>(x)"),
    (7, "Crop<border=[0, 1, 0, 0]>(x)"),
    (9, "Crop<border=[2, 1, 0, 0], scale=[2, 3]>(x)"),
    (9, "DynamicSlice(x, starts, ends, axes)"),
    (9, "DynamicSlice(x, starts, ends)"),
    (8, "ImageScaler<scale=0.5, bias=[1.0, -1.0]>(x)"),
    (8, "MeanVarianceNormalization(x)"),
    (8, "MeanVarianceNormalization<across_channels=1>(x)"),
    (7, "MeanVarianceNormalization<normalize_variance=0>(x)"),
    (13, "MemcpyFromHost(x)"),
    (13, "MemcpyToHost(x)"),
    (7, "ParametricSoftplus<alpha=2.0, beta=0.5>(x)"),
    (7, "Scale<scale=3.0>(x)"),
    (7, "ScaledTanh<alpha=2.0, beta=0.5>(x)"),
    (9, "Scatter<axis=1>(x, places, updates)"),
    (17, "SimplifiedLayerNormalization<axis=2, epsilon=0.1>(x, gain)"),
    (7, "ThresholdedRelu<alpha=0.5>(x)"),
    (7, "Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)"),
    (6, "Tanh(x)"),
    (1, "Transpose<perm=[0, 2, 1, 3]>(x)"),
]


def model_of(opset, node):
    used = {name: array for name, array in CONSTANTS.items() if f" {name}" in node}
    return parse(f"g (float[3, 2, 4, 5] x) => (y) {{ y = {node} }}", opset, **used)


@pytest.mark.parametrize(("opset", "node"), NODES)
def test_values_and_gradients_are_those_of_onnxruntimes_kernel(opset, node):
    model = model_of(opset, node)
    assert_traces_faithfully(model, {"x": X}, "symbolic")
    seed, direction = normal(*run(model, X)[0].shape, seed=1), normal(*X.shape, seed=2)
    gradient = differentiate(model, {"x": X}, [seed], dtype=np.float32)[1]["x"]
    ahead, behind = (run(model, X + h * direction)[0] for h in (1e-3, -1e-3))
    slope = np.vdot(seed, (ahead - behind) / 2e-3)
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=2e-3, abs=2e-3)


def test_every_kernel_that_onnx_does_not_define_has_a_case():
    kernels = get_all_opkernel_def()
    on_cpu = {k.op_name for k in kernels if not k.domain and k.provider == "CPUExecutionProvider"}
    own = {name for name in on_cpu if not onnx.defs.has(name)}
    assert "Crop" in own
    assert own <= {node.partition("(")[0].partition("<")[0] for _, node in NODES}


@pytest.mark.parametrize("fill", [1, 0])
@pytest.mark.parametrize("width", [5, 300])
def test_counting_by_non_zero(width, fill):
    text = f"""g (float[{width}] x) => (y) {{
        s = Shape(x) c = ConstantOfShape<value=int64[1] {{{fill}}}>(s) y = NonZero(c) }}"""
    model, g = parse(text, 9), Builder()
    assert_traces_faithfully(model, {"x": normal(width)}, "symbolic")
    y = trace(g, read_model(model), {"x": g.input("x", np.float32, [width])})["y"]
    assert y.static_shape == ((1, width) if fill else None)


def test_a_model_with_crop_trains():
    text = """g (float[N, 2, 4, 5] x) => (float[N, 1] y) {
        c = Conv(x, K) d = Crop<border=[1, 1, 1, 1]>(c) f = Flatten(d) y = MatMul(f, W) }"""
    model, y = parse(text, 7, K=normal(1, 2, 1, 1), W=normal(6, 1)), normal(3, 1)
    estimator = OrtRegressor(model, learning_rate=0.01, max_iter=3).fit(X, y)
    assert set(estimator.trained_coef_) == {"K", "W"}
    assert estimator.train_losses_[0] == pytest.approx(np.mean((run(model, X)[0] - y) ** 2) / 2)
    saved = run(estimator.get_trained_onnx(), X)[0]
    np.testing.assert_allclose(estimator.predict(X), saved, rtol=1e-5)


@pytest.mark.parametrize(
    ("opset", "node", "message"),
    [
        (7, "Crop<border=[1, 1]>(h)", "Crop node.*4 numbers"),
        (7, "ScaledTanh(h)", "ScaledTanh node.*alpha"),
        (6, "Add(h, h)", "opset 6.*Add nodes.*version_converter"),
    ],
)
def test_what_onnxruntime_cannot_run_is_refused_by_name(opset, node, message):
    text = f"g (float[N, 2, 4, 5] x) => (y) {{ h = Conv(x, K) y = {node} }}"
    with pytest.raises(UnsupportedModelError, match=message):
        OrtRegressor(parse(text, opset, K=normal(1, 2, 1, 1))).fit(X, normal(3))
