"""The path that all GPUs share, against the CPU. `.ci/webgpu-env` sets up a software adapter."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neural_network import MLPClassifier, MLPRegressor

from onnxtrain import (
    DeviceError,
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
    OrtRegressor,
    SquareLearningLoss,
    utils,
)
from onnxtrain.autodiff import OrtGradientForwardBackward
from onnxtrain.data import batches
from onnxtrain.graph import Builder
from onnxtrain.runtime import Device, Session, Stateful, devices
from tests.support import normal, parse

X = normal(70, 5)
Y = X @ normal(5) / 2
CLASSES = np.digitize(Y, [-0.5, 0.5])


@functools.cache
def why_unusable(name):
    g = Builder()
    x = g.input("x", np.float32, [1])
    try:
        Session.compile(g, {"x": x}, {"y": x + 1}, Device.parse(name))
    except DeviceError as error:
        return str(error)
    return None


def need(name):
    if reason := why_unusable(name):
        required = os.environ.get(f"ONNXTRAIN_REQUIRE_{name.upper()}") == "1"
        (pytest.fail if required else pytest.skip)(reason)
    return name


@pytest.fixture(params=["webgpu", "cuda"])
def device(request):
    return need(request.param)


@pytest.fixture
def placements(monkeypatch):
    """A function that lists the operators which the sessions opened so far run on the host."""
    opened, configure, start = [], Device.configure, Session.__init__

    def recording(self, options):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return configure(self, options)

    def listed(self, *args, **kwargs):
        start(self, *args, **kwargs)
        if not self.device.is_cpu:
            opened.append(self.native)

    def on_host():
        parts = [part for s in opened for part in s.get_provider_graph_assignment_info()]
        assert parts
        hosted = (part for part in parts if part.ep_name == "CPUExecutionProvider")
        return [node.op_type for part in hosted for node in part.get_nodes()]

    monkeypatch.setattr(Device, "configure", recording)
    monkeypatch.setattr(Session, "__init__", listed)
    return on_host


def mlp(y, activation="relu", **options):
    """70 rows in batches of 16 leave a short last batch."""
    classifies = y.dtype.kind == "i"
    trainer, model = (OrtClassifier, MLPClassifier) if classifies else (OrtRegressor, MLPRegressor)
    settings = {"max_iter": 3, "batch_size": 16, "random_state": 0, "learning_rate": "adam"}
    return trainer(model(hidden_layer_sizes=(8,), activation=activation), **settings | options)


def assert_same_fit(found, expected, tolerance=2e-5):
    assert_allclose(found.train_losses_, expected.train_losses_, rtol=tolerance)
    for name, weight in expected.trained_coef_.items():
        assert_allclose(found.trained_coef_[name], weight, atol=tolerance)


REGRESSION = ["absolute_error", "elastic_error", "huber", "squared_epsilon_insensitive"]
MARGINS = ["hinge", "perceptron", "modified_huber"]
FITS = {
    "sgd": (Y, {"learning_rate": LearningRateSGD(0.05)}),
    "momentum": (Y, {"learning_rate": LearningRateSGDNesterov(nesterov=False)}),
    "nesterov": (Y, {"learning_rate": LearningRateSGDNesterov(clip_norm=0.1, warmup_steps=3)}),
    "adam": (Y, {"activation": "tanh"}),
    # In float32, 1 - 0.999^t has four good digits, and long steps would show the rest.
    "adamw": (Y, {"learning_rate": LearningRateAdam(0.01, beta_2=0.99, weight_decay=0.1)}),
    "multiclass": (CLASSES, {"class_weight": "balanced"}),
    "binary": (CLASSES // 2, {"activation": "logistic"}),
    "l1": (Y, {"learning_rate": 0.1, "learning_penalty": ElasticLearningPenalty(0.2, 0.01)}),
    # These gradients can cancel exactly, and Adam would blow the rounding error up to a whole step.
    **{loss: (Y, {"learning_loss": loss, "learning_rate": 0.05}) for loss in REGRESSION},
    **{loss: (CLASSES, {"learning_loss": loss, "learning_rate": 0.05}) for loss in MARGINS},
}


@pytest.mark.parametrize("case", FITS)
@pytest.mark.slow
def test_a_fit_matches_the_cpu_with_no_node_on_the_host(device, case, placements):
    y, options = FITS[case]
    found, expected = (mlp(y, device=d, **options).fit(X, y) for d in (device, "cpu"))
    assert_same_fit(found, expected)
    assert_allclose(found.predict(X), expected.predict(X), atol=1e-4)
    assert placements() == []
    if case == "l1":
        zeros = found.trained_coef_["coefs_[0]"] == 0
        assert zeros.any()
        assert_array_equal(zeros, expected.trained_coef_["coefs_[0]"] == 0)


@pytest.mark.slow
def test_the_automatic_rate_on_unscaled_data(device, placements):
    x, y = 30 * X + 100, 50 * Y
    found, expected = (mlp(y, device=d, learning_rate="auto").fit(x, y) for d in (device, "cpu"))
    assert_allclose(found.train_losses_, expected.train_losses_, rtol=1e-3)
    assert_allclose(found.predict(x), expected.predict(x), atol=1e-3 * y.std())
    assert placements() == []


def test_early_stopping_restores_the_same_weights(device):
    options = {"early_stopping": True, "n_iter_no_change": 2, "max_iter": 30, "learning_rate": 0.5}
    found, expected = (mlp(CLASSES, device=d, **options).fit(X, CLASSES) for d in (device, "cpu"))
    assert found.n_iter_ == expected.n_iter_ < 30
    assert_allclose(found.validation_losses_, expected.validation_losses_, rtol=1e-4)
    assert_same_fit(found, expected)


def test_a_pickle_goes_on_with_its_optimizer_state(device):
    found, expected = (mlp(Y, device=d).partial_fit(X, Y) for d in (device, "cpu"))
    found = pickle.loads(pickle.dumps(found))
    assert_same_fit(found.partial_fit(X, Y), expected.partial_fit(X, Y))
    assert_allclose(found.set_params(device="cpu").predict(X), expected.predict(X), atol=1e-4)


def test_data_that_does_not_fit_is_sent_batch_by_batch(device, monkeypatch):
    monkeypatch.setitem(batches._DEVICE_BUDGET, device, 0)
    assert_same_fit(*(mlp(Y, device=d).fit(X, Y, abs(Y)) for d in (device, "cpu")))


NETWORKS = {
    "cnn": (
        """g (float[N,1,6,6] X) => (float[N,3] Y) {
            c = Conv<pads=[1,1,1,1]>(X, k, b)  r = Relu(c)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            d = Conv(p, j)  t = Tanh(d)  a = GlobalAveragePool(t)  f = Flatten(a)
            z = MatMul(f, w)  Y = Softmax(z) }""",
        {"k": normal(2, 1, 3, 3), "b": normal(2), "j": normal(4, 2, 2, 2) / 9, "w": normal(4, 3)},
        normal(70, 1, 6, 6),
    ),
    "embedding": (
        """g (int64[N,4] X) => (float[N,3] Y) {
            e = Gather(table, X)  n = LayerNormalization(e, s)  f = Flatten(n)
            z = MatMul(f, w)  Y = Softmax(z) }""",
        {"table": normal(6, 5), "s": 1 + normal(5) / 9, "w": normal(20, 3)},
        np.random.default_rng(0).integers(6, size=(70, 4)),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_onnx_networks(device, name):
    text, weights, x = NETWORKS[name]
    options = {"learning_rate": 0.1, "max_iter": 2, "batch_size": 16, "random_state": 0}
    found, expected = (
        OrtClassifier(parse(text, **weights), device=d, **options).fit(x, CLASSES)
        for d in (device, "cpu")
    )
    assert_same_fit(found, expected)
    assert_allclose(found.predict_proba(x), expected.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "resnet", "encoder", "decoder", "hybrid"])
def test_the_networks_whose_placement_is_checked_on_cuda(name):
    need("cuda")
    from tests.runtime.cuda.networks import fit

    fits = (fit(name, 23, device=d, learning_rate=0.05) for d in ("cuda", "cpu"))
    assert_same_fit(*fits, tolerance=1e-4)


def test_an_epoch_reads_back_only_its_loss(device, monkeypatch):
    reads, uploads, fed, held = [], [], set(), set()
    numpy, upload, run = ort.OrtValue.numpy, Device.upload, Stateful.run

    def watched_run(self, program, feeds):
        fed.update(name for name, x in feeds.items() if not isinstance(x, ort.OrtValue))
        values = [*self.current.values.values(), feeds["input.X"], feeds["target"]]
        held.update(value.device_name() for value in values)
        run(self, program, feeds)

    monkeypatch.setattr(Stateful, "run", watched_run)
    monkeypatch.setattr(ort.OrtValue, "numpy", lambda x: reads.append(x.shape()) or numpy(x))
    monkeypatch.setattr(Device, "upload", lambda d, x: uploads.append(x.shape) or upload(d, x))
    counts = []
    for n_epochs in (2, 5):
        del reads[:], uploads[:]
        mlp(Y, device=device, max_iter=n_epochs).fit(X, Y)
        assert reads[:n_epochs] == [[]] * n_epochs
        counts.append((len(reads) - n_epochs, len(uploads)))
    assert counts[0] == counts[1]
    assert uploads.count(X.shape) == 1
    assert held == {device}
    assert fed == {"share", "rows", "count"}


def test_state_that_a_node_on_the_host_reads_stays_current(device):
    g, place = Builder(), Device.parse(device)
    x = g.input("x", np.float32, [1, 1])
    # No GPU has a kernel for Det.
    program = Session.compile(g, {"x": x}, {"next.x": g.reshape(g.Det(x) + 1, [1, 1])}, place)
    state = Stateful({"x": np.ones((1, 1), np.float32)}, place)
    for _ in range(5):
        state.run(program, {})
    assert_allclose(state.current.read("x"), [[6]])


def test_a_hand_written_loop(device):
    model = mlp(Y).fit(X, Y).get_trained_onnx()

    def train(name):
        place = utils.get_ort_device(name)
        assert utils.ort_device_to_string(place) == name
        network = OrtGradientForwardBackward(model, device=place)
        loss, rule, penalty = SquareLearningLoss(), LearningRateAdam(), ElasticLearningPenalty()
        x, y = (utils.numpy_to_ort_value(array, place) for array in (X, Y))
        for _ in range(3):
            total, slope = loss.loss_gradient(place, y, *network.forward(x, training=True))
            gradients = network.backward(slope)
            rule.update_all_weights(place, network.weights, gradients, len(X))
            for index, weight in enumerate(network.weights.values()):
                penalty.update_weights(index, place, weight, eta=0.01)
        results = [penalty.penalty_loss(place, total, weight), *network.weights.values()]
        assert {value.device_name() for value in (*results, *gradients.values())} == {name}
        return [value.numpy() for value in results]

    for found, expected in zip(train(device), train("cpu"), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_float64_on_webgpu_is_refused():
    with pytest.raises(DeviceError, match=r"cannot compute in float64.*dtype='float32'"):
        mlp(Y, device=need("webgpu"), dtype="float64").fit(X, Y)


def test_float64_on_cuda():
    fits = (mlp(Y, device=d, dtype="float64").fit(X, Y) for d in (need("cuda"), "cpu"))
    assert_same_fit(*fits, tolerance=1e-9)


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(
        DeviceError, match=r"'cuda:99' cannot be used.*pip install 'onnxruntime-gpu"
    ):
        mlp(Y, device="cuda:99").fit(X, Y)


@pytest.mark.parametrize("installed", [["onnxruntime"], ["onnxruntime", "onnxruntime_gpu"]])
def test_the_advice_for_cuda_removes_both_packages(installed, tmp_path, monkeypatch):
    for name in installed:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
        with pytest.raises(DeviceError) as caught:
            Device("cuda").require()
    message = str(caught.value)
    assert "pip uninstall -y onnxruntime onnxruntime-gpu && pip install" in message
    assert ("Both onnxruntime and onnxruntime-gpu are installed" in message) == (len(installed) > 1)


def test_a_session_that_fell_back_to_the_cpu_is_an_error(monkeypatch):
    monkeypatch.setattr(Device, "configure", lambda self, options: ["CPUExecutionProvider"])
    model = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }").SerializeToString()
    with pytest.raises(DeviceError, match="could not start it"):
        Session(model, Device("cuda"))


def test_the_cpu_does_not_list_kernels_which_crashes_gpu_builds(monkeypatch):
    monkeypatch.delattr(devices.native, "get_all_opkernel_def", raising=False)
    g, z = Builder(), X.astype(np.float64)
    x = g.input("x", z.dtype, z.shape)
    (found,) = Session.compile(g, {"x": x}, {"y": g.Softplus(x)}).run({"x": z})
    assert_allclose(found, np.logaddexp(0, z), rtol=1e-12)


def test_a_missing_webgpu_plugin_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(devices, "_webgpu_adapter", devices._webgpu_adapter.__wrapped__)
    with pytest.raises(DeviceError, match="pip install onnxruntime-ep-webgpu"):
        mlp(Y, device="webgpu").fit(X, Y)


@pytest.mark.skipif("VK_ICD_FILENAMES" not in os.environ, reason="the driver cannot be hidden")
@pytest.mark.slow
def test_a_missing_vulkan_driver_is_an_error(tmp_path):
    need("webgpu")
    code = "import numpy, onnxtrain.runtime as r; r.Device('webgpu').upload(numpy.ones(1, 'f'))"
    environment = {**os.environ, "VK_ICD_FILENAMES": str(tmp_path / "none.json")}
    child = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert "DeviceError: Device 'webgpu' cannot be used" in child.stderr
    assert "libvulkan1" in child.stderr
