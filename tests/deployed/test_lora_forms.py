"""LoRA beside quantized layers and on language models, and what `inspect_model` says of it."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxtrain import LearningRateAdam, LoRA, OrtClassifier, inspect_model
from tests.deployed import language_models
from tests.deployed.quantized_files import FORMS, X, Y, network, quantized
from tests.support import parse, run

QUICK = ("QOperator", "dynamic", "MatMulNBits")
EACH_FORM = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FORMS]


def fit(model, X=X, y=Y, **options):
    steps = {"learning_rate": LearningRateAdam(0.01), "batch_size": 16, "max_iter": 8, "tol": None}
    return OrtClassifier(model, adapter=LoRA(2), random_state=0, **steps | options).fit(X, y)


@pytest.mark.parametrize("form", EACH_FORM)
def test_a_side_branch_learns_what_the_float_layer_does_and_leaves_the_codes(form):
    model = quantized(form)
    plain, trainer = fit(network()), fit(model)
    assert [x.shape for x in trainer.trained_coef_.values()] == [
        x.shape for x in plain.trained_coef_.values()
    ]
    assert trainer.loss_curve_[-1] < 0.8 * trainer.loss_curve_[0]
    np.testing.assert_allclose(trainer.loss_curve_[:3], plain.loss_curve_[:3], rtol=0.1)
    saved = trainer.get_trained_onnx()
    assert all(tensor in saved.graph.initializer for tensor in model.graph.initializer)
    np.testing.assert_allclose(trainer.decision_function(X), run(saved, X)[0], atol=1e-4)


@pytest.mark.skipif(not hasattr(ort, "LoraAdapter"), reason="needs onnxruntime 1.20")
def test_an_adapter_file_serves_a_quantized_base(tmp_path):
    trainer = fit(model := quantized("MatMulNBits"), max_iter=1)
    trainer.save_trained_onnx(base := tmp_path / "base.onnx", adapter=tmp_path / "a.onnx_adapter")
    session, adapter, options = ort.InferenceSession(base), ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], run(model, X)[0], atol=1e-5)
    adapted = session.run(None, {"x": X}, options)[0]
    np.testing.assert_allclose(adapted, trainer.decision_function(X), atol=1e-4)


@pytest.mark.slow
def test_a_file_with_side_branches_is_adapted_again_from_where_it_stands():
    first = fit(quantized("MatMulNBits"))
    second = fit(first.get_trained_onnx(), batch_size=len(X), max_iter=1)
    assert len(second.trained_coef_) == len(first.trained_coef_)
    assert second.loss_curve_[0] == pytest.approx(first.losses(X, Y).mean(), rel=1e-3)
    saved = run(second.get_trained_onnx(), X)[0]
    np.testing.assert_allclose(second.decision_function(X), saved, atol=1e-4)


def test_a_decoder_is_adapted_but_for_its_tied_output_layer():
    model, ids = language_models.genai(), language_models.texts()
    trainer = fit(model, ids, None, learning_loss="next_token", max_iter=2)
    assert {name.partition(".")[0] for name in trainer.trained_coef_} == {"Wqkv", "Wo"}
    saved = trainer.get_trained_onnx()
    assert saved.graph.node == model.graph.node
    again = OrtClassifier(saved, learning_rate=0.1, max_iter=1, tol=None).fit(ids)
    assert again.loss_curve_[0] == pytest.approx(trainer.losses(ids).mean(), rel=1e-4)


def test_inspect_model_counts_each_option_as_fit_trains_it():
    report = inspect_model(model := quantized("dynamic"), "*")
    options = {
        "as given": {"weights_to_train": "*"},
        "adapter=LoRA()": {"adapter": LoRA()},
        "train_quantized=True": {"train_quantized": True},
    }
    assert list(report.options) == list(options)
    for name, given in options.items():
        trainer = OrtClassifier(model, learning_rate=1.0, max_iter=1, tol=None, **given).fit(X, Y)
        shapes = {key: x.shape for key, x in trainer.trained_coef_.items()}
        assert inspect_model(model, **given).trained == shapes
        assert report.options[name][0] == sum(map(np.prod, shapes.values()))


def test_the_estimate_counts_the_weights_and_what_the_backward_pass_keeps():
    text = "g (float[N, 10] x) => (float[N, 3] y) { h = MatMul(x, w) a = Tanh(h) y = MatMul(a, v) }"
    model = parse(text, w=np.ones((10, 50), "f"), v=np.ones((50, 3), "f"))
    values, fixed, per_row = inspect_model(model).options["as given"]
    assert (values, fixed, per_row) == (650, model.ByteSize() + 4 * 4 * 650, 4 * (50 + 2 * 3))


def test_a_file_with_nothing_to_train_names_the_options():
    model = parse(
        "g (float[N, 4] x) => (float[N, 4] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }",
        q=np.eye(4, dtype=np.int8),
        s=np.float32(0.1),
    )
    onnx.checker.check_model(model)
    assert str(inspect_model(model)).endswith("Pass adapter=LoRA() or train_quantized=True.")


def test_a_new_head_is_the_one_last_layer_of_a_quantized_body():
    model, head = quantized("dynamic"), {"head.weight", "head.bias"}
    adapted = fit(model, head="append", max_iter=1).trained_coef_
    assert {name for name in adapted if "lora" not in name} == head
    for selection in (1, "*"):
        plain = OrtClassifier(model, selection, head="append", learning_rate=0.1, max_iter=1)
        assert set(plain.fit(X, Y).trained_coef_) == head
