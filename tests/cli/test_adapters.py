"""LoRA, quantized files, and models over 2 GB, whose limit is lowered here."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.cli.samples import metrics_of, weights_of
from tests.support import normal, parse

X = normal(12, 128)
Y = X[:, 0]
QUICK = "--target y --learning-rate adam:eta0=0.003 --max-iter 3 --validation-fraction 0 --no-jit"
FIT = f"fit model.onnx data.npz -o out.onnx {QUICK}"


@pytest.fixture(autouse=True)
def _files(_in_empty_folder):
    np.savez("data.npz", x=X, y=Y)
    model = parse(
        """g (float[N, 128] x) => (float[N, 1] y) {
            a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) y = MatMul(c, k) }""",
        u=normal(128, 128) / 11, v=normal(128, 128, seed=1) / 11, k=normal(128, 1) / 11,
    )  # fmt: skip
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx.data")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("onnxtrain.graph.limits.MAX_MODEL_BYTES", 60_000)
    monkeypatch.setattr("onnxtrain.graph.io.load._LEAST_TO_MAP", 0)
    monkeypatch.setattr("onnxtrain.runtime.ort.constants.TOO_MANY_BYTES", 0)


def predictions(path, options=None):
    return ort.InferenceSession(path).run(None, {"x": X}, options)[0][:, 0]


def loss_of(path, options=None):
    return pytest.approx(np.mean((predictions(path, options) - Y) ** 2) / 2, rel=1e-4)


def check_use(succeed, fitted):
    """Compare what the commands say of both files with plain onnxruntime."""
    before, after = metrics_of(fitted.out)["loss"]
    assert after < before
    assert [before, after] == [loss_of("model.onnx"), loss_of("out.onnx")]
    assert metrics_of(succeed("score out.onnx data.npz").out)["loss"] == [loss_of("out.onnx")]
    succeed("predict out.onnx data.npz -o p.npz")
    np.testing.assert_allclose(np.load("p.npz")["prediction"], predictions("out.onnx"), atol=1e-5)


def test_lora_changes_its_targets_by_its_rank(succeed):
    succeed(f"{FIT} --adapter lora:rank=2,alpha=4 --adapter-targets u --adapter-targets [k]")
    old, new = weights_of("model.onnx"), weights_of("out.onnx")
    ranks = {name: np.linalg.matrix_rank(new[name] - old[name], 1e-5) for name in new}
    assert ranks == {"u": 2, "v": 0, "k": 1}


def test_an_onnxruntime_without_adapter_files_is_noticed_before_training(fail, monkeypatch):
    monkeypatch.delattr(ort, "AdapterFormat", raising=False)
    monkeypatch.delattr("onnxtrain.cli.commands.fit.fit_model")
    assert "1.20 or later" in fail(f"{FIT} --adapter lora --save-adapter out.onnx_adapter")


@pytest.mark.skipif(not hasattr(ort, "LoraAdapter"), reason="needs onnxruntime 1.20")
def test_an_adapter_file_holds_all_that_was_learned(succeed):
    fitted = succeed(f"{FIT} --adapter lora --save-adapter out.onnx_adapter")
    assert "saved out.onnx and out.onnx_adapter." in fitted.out
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load("out.onnx_adapter")
    options.add_active_adapter(adapter)
    assert metrics_of(fitted.out)["loss"] == [loss_of("out.onnx"), loss_of("out.onnx", options)]
    scored = succeed("score out.onnx data.npz")
    assert "without its adapter file" in scored.err
    assert metrics_of(scored.out)["loss"] == [loss_of("model.onnx")]


@pytest.mark.parametrize("flag", ["--adapter lora", "--train-quantized"])
def test_a_file_without_float_weights(succeed, flag):
    text = """g (float[N, 128] x) => (float[N, 1] y) {
        w = DequantizeLinear(codes, scale) y = Gemm(x, w) }"""
    codes = (20 * normal(128, 1)).astype(np.int8)
    onnx.save(parse(text, codes=codes, scale=np.float32(0.005)), "model.onnx")
    assert flag in succeed("inspect model.onnx").out
    assert succeed(f"inspect model.onnx {flag}").out.endswith("The model can be trained.\n")
    check_use(succeed, succeed(f"{FIT} {flag}"))


def test_a_large_model(succeed, large):
    fitted = succeed(f"{FIT} --adapter lora")
    assert "saved out.onnx and out.onnx.data." in fitted.out
    check_use(succeed, fitted)
    assert "has changed" not in succeed("inspect out.onnx").err


def test_a_link_is_refused_before_a_large_model_trains(fail, large, monkeypatch):
    monkeypatch.delattr("onnxtrain.cli.commands.fit._train")
    Path("target.onnx").touch()
    Path("out.onnx").symlink_to("target.onnx")
    assert "is a link" in fail(FIT)


@pytest.mark.slow
def test_the_outputs_of_a_large_model_are_checked_first(succeed, fail, large):
    assert "keeps its weights" in fail(f"{FIT} -o model.onnx.data")
    assert "will keep its weights" in fail(f"{FIT} --adapter lora --save-adapter out.onnx.data")
    assert "over 2 GB" in fail("export-step model.onnx data.npz --target y -o step.onnx")
    Path("out.onnx.data").touch()  # The weights then get another name, and go with their model.
    succeed(FIT)
    shutil.copy("out.onnx", "model.onnx")
    assert "would remove out.onnx." in fail(FIT)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FIT} --adapter dora", "--adapter must be lora"),
        (f"{FIT} --adapter lora:r=4", "lora has no 'r'"),
        (f"{FIT} --adapter lora:rank=0", "--adapter: rank"),
        (f"{FIT} --adapter lora:targets=u --adapter-targets v", "has targets already"),
        (f"{FIT} --adapter-targets u", "--adapter-targets needs --adapter"),
        (f"{FIT} --save-adapter a.onnx_adapter", "--save-adapter needs --adapter"),
        (f"{FIT} --adapter lora --save-adapter out.onnx", "Two results"),
        (f"{FIT} --adapter lora --save-adapter model.onnx", "the model that is being read"),
        (f"{FIT} --adapter lora --save-adapter no/a.onnx_adapter", "does not exist"),
        ("fit data.npz --target y -o out.onnx --adapter lora", "--adapter needs a MODEL"),
    ],
)
def test_flags_are_refused_by_name(fail, line, message):
    assert message in fail(line)
    assert not Path("out.onnx").exists()
