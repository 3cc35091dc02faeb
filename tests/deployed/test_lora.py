"""LoRA on float layers: the updates, the merged file, the adapter file and the refusals."""

import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge

from onnxtrain import LearningRateSGD, LoRA, OrtClassifier, OrtRegressor, UnsupportedModelError
from tests.support import normal, parse, run

X, Y = normal(24, 6), normal(24, 3, seed=1)
W, V, BIAS = normal(6, 5) / 3, normal(5, 3) / 3, normal(5)
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
#: Each computes ``tanh(2·x·W + b)``, from W or from its transpose.
FIRST_LAYERS = {
    "MatMul": ("p = MatMul(x, w) q = Mul(p, two) s = Add(q, b) h = Tanh(s)", W),
    "Gemm": ("s = Gemm<alpha=2.0, transB=1>(x, w, b) h = Tanh(s)", W.T),
    "Transpose": ("t = Transpose(w) s = Gemm<alpha=2.0>(x, t, b) h = Tanh(s)", W.T),
    "fused": ('h = com.microsoft.FusedGemm<activation="Tanh", alpha=2.0, transB=1>(x, w, b)', W.T),
    "branch": (
        """s = If<then_branch=a () => (float[N, 5] p) { p = Gemm<alpha=2.0>(x, w, b) },
                  else_branch=c () => (float[N, 5] p) { p = MatMul(x, w) }>(go) h = Tanh(s)""",
        W,
    ),
}


def network(form="MatMul"):
    layer, w = FIRST_LAYERS[form]
    text = f"{HEADER} g (float[N, 6] x) => (float[N, 3] y) {{ {layer} y = MatMul(h, v) }}"
    return parse(text, w=w, v=V, b=BIAS, two=np.float32(2), go=True)


def regressor(model, **options):
    rule = LearningRateSGD(0.1, learning_rate="constant")
    settings = {"learning_rate": rule, "max_iter": 4, "tol": None, "random_state": 0}
    return OrtRegressor(model, **{"adapter": LoRA(2, 3), **settings, **options})


def tensors(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}


def without_values(model):
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    return model


def by_hand(a, c, n_steps):
    """Gradient descent on the factors of both layers."""
    b, d, scale = np.zeros((2, 5)), np.zeros((2, 3)), 3 / 2
    for _ in range(n_steps):
        h = np.tanh(2 * X @ (W + scale * a @ b) + BIAS)
        dy = (h @ (v := V + scale * c @ d) - Y) / len(X)
        dv, dw = scale * h.T @ dy, 2 * scale * X.T @ (dy @ v.T * (1 - h**2))
        a, b = a - 0.1 * dw @ b.T, b - 0.1 * a.T @ dw
        c, d = c - 0.1 * dv @ d.T, d - 0.1 * c.T @ dv
    return W + scale * a @ b, V + scale * c @ d


@pytest.mark.parametrize("form", FIRST_LAYERS)
def test_the_merged_file_has_the_same_graph_and_the_weights_of_the_formula(form):
    model = network(form)
    first = regressor(model, max_iter=1).fit(X, Y).trained_coef_  # A does not move while B is 0.
    assert set(first) == {"w.lora_A", "w.lora_B", "v.lora_A", "v.lora_B"}
    fitted = regressor(model).fit(X, Y)
    trained, (w, v) = fitted.get_trained_onnx(), by_hand(first["w.lora_A"], first["v.lora_A"], 4)
    stored = tensors(trained)
    np.testing.assert_allclose(stored["w"], w if stored["w"].shape == w.shape else w.T, atol=1e-5)
    np.testing.assert_allclose(stored["v"], v, atol=1e-5)
    np.testing.assert_array_equal(stored["b"], BIAS)
    np.testing.assert_allclose(run(trained, X)[0], fitted.predict(X), atol=1e-5)
    assert model == network(form)
    assert without_values(trained) == without_values(model)


@pytest.mark.skipif(not hasattr(ort, "LoraAdapter"), reason="needs onnxruntime 1.20")
@pytest.mark.parametrize("form", ["MatMul", "fused"])
def test_onnxruntime_switches_the_adapter_file_on_and_off(form, tmp_path):
    fitted = regressor(model := network(form)).fit(X, Y)
    fitted.save_trained_onnx(base := tmp_path / "base.onnx", adapter=tmp_path / "a.onnx_adapter")
    session, adapter, options = ort.InferenceSession(base), ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], run(model, X)[0], atol=1e-6)
    adapted = session.run(None, {"x": X}, options)[0]
    np.testing.assert_allclose(adapted, fitted.predict(X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"adapter": LoRA(targets="v*")}, {"v.lora_A", "v.lora_B"}),
        ({"adapter": LoRA(targets=["w"]), "weights_to_train": "b"}, {"w.lora_A", "w.lora_B", "b"}),
        ({"adapter": LoRA(targets=["w"]), "weights_to_train": 1}, {"w.lora_A", "w.lora_B", "v"}),
        ({"head": "replace"}, {"w.lora_A", "w.lora_B", "head.weight", "head.bias"}),
        ({"weights_to_train": "w"}, {"w", "w.lora_A", "w.lora_B", "v.lora_A", "v.lora_B"}),
    ],
)
def test_only_the_factors_a_new_head_and_what_is_named_train(options, names):
    fitted = regressor(network(), **options).fit(X, Y)
    assert set(fitted.trained_coef_) == names
    np.testing.assert_allclose(run(fitted.get_trained_onnx(), X)[0], fitted.predict(X), atol=1e-5)


def test_a_pickled_fit_goes_on_as_if_it_had_not_stopped():
    whole, half = (regressor(network(), max_iter=n, warm_start=True).fit(X, Y) for n in (4, 2))
    resumed = pickle.loads(pickle.dumps(half)).fit(X, Y)
    np.testing.assert_allclose(resumed.predict(X), whole.predict(X), atol=1e-6)
    with pytest.raises(ValueError, match="adapter has changed"):
        resumed.set_params(adapter__rank=3).fit(X, Y)
    assert clone(resumed).adapter.rank == 3


def test_a_layer_that_is_tied_to_an_embedding_is_left_out():
    text = """g (int64[N] x) => (float[N, 6] y) {
        e = Gather(table, x) h = MatMul(e, w) t = Transpose(table) y = MatMul(h, t) }"""
    model, ids = parse(text, table=W, w=normal(5, 5)), np.arange(6)
    settings = {"learning_rate": 0.1, "max_iter": 1}
    fitted = OrtClassifier(model, adapter=LoRA(), **settings).fit(ids, ids)
    assert set(fitted.trained_coef_) == {"w.lora_A", "w.lora_B"}
    with pytest.raises(ValueError, match="'table' cannot be adapted: it is tied to an embedding"):
        OrtClassifier(model, adapter=LoRA(targets="table"), **settings).fit(ids, ids)


def test_an_update_that_float16_cannot_hold_gives_a_warning():
    model = parse("g (float16[N, 6] x) => (float16[N, 5] y) { y = MatMul(x, w) }", w=np.float16(W))
    with pytest.warns(UserWarning, match="Rounding to the file's float16 loses most"):
        regressor(model, learning_rate=1e-6).fit(X, X[:, :5])
    fitted = regressor(model).fit(X, X[:, :5])
    saved = run(fitted.get_trained_onnx(), np.float16(X))[0]
    np.testing.assert_allclose(saved, fitted.predict(X), atol=5e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"adapter": "lora"}, TypeError, r"adapter must be LoRA\(\)"),
        ({"adapter": LoRA(rank=0)}, ValueError, "rank of LoRA"),
        ({"adapter": LoRA(targets=[])}, ValueError, "targets of LoRA is empty"),
        ({"adapter": LoRA(targets=["u*"])}, ValueError, "matches no linear layer"),
        ({"reinitialize": True}, ValueError, "leave reinitialize off"),
        ({"model": Ridge()}, ValueError, "adapter applies to ONNX models only"),
        (
            {
                "model": parse(
                    "g (float[N, 6] x) => (float[N, 3] y) { y = Gather<axis=1>(x, i) }", i=[0, 1, 2]
                )
            },
            UnsupportedModelError,
            "no linear layer for LoRA",
        ),
    ],
)
def test_bad_parameters_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        regressor(**{"model": network(), **options}).fit(X, Y)


def test_a_fit_without_lora_has_no_adapter_to_save(tmp_path):
    fitted = regressor(network(), adapter=None).fit(X, Y)
    with pytest.raises(ValueError, match="no adapter to save"):
        fitted.save_trained_onnx(tmp_path / "model.onnx", adapter=tmp_path / "a.onnx_adapter")
    assert not list(tmp_path.iterdir())
