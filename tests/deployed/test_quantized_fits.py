"""Fits on a tiny network, in each form that onnxruntime's quantizers write."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier, OrtRegressor, inspect_model
from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.runtime.cost import count_products
from tests.deployed.quantized_files import FORMS, X, Y, network, quantize, quantized
from tests.support import normal, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUICK = ("QDQ", "QOperator by channel", "dynamic", "MatMulNBits")


def forms(names=FORMS, quick=QUICK):
    marked = [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]
    return pytest.mark.parametrize("form", marked)


def fit(model, weights="*", **options):
    steps = {"learning_rate": LearningRateAdam(0.01), "batch_size": 16, "max_iter": 8}
    return OrtClassifier(model, weights, random_state=0, **steps | options).fit(X, Y)


def changed(before, after):
    pairs = zip(before.graph.initializer, after.graph.initializer, strict=True)
    return {a.name for a, b in pairs if (to_array(a) != to_array(b)).any()}


def loss_of(model):
    scores = np.float64(run(model, X)[0])
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(Y)), Y])


@forms(quick=["QOperator"])
def test_the_float_tensors_train_and_the_quantized_ones_give_a_warning(form):
    model = quantized(form)
    with pytest.warns(UserWarning, match=r"dense\w+, last\w+: .*train_quantized=True or adapter"):
        trainer = fit(model, None)
    assert (
        {"gamma", "beta"} <= changed(model, trainer.get_trained_onnx()) == {*trainer.trained_coef_}
    )
    assert not any("scale" in name or "absmax" in name for name in trainer.trained_coef_)
    assert loss_of(trainer.get_trained_onnx()) < 0.9 * loss_of(model)


@forms([form for form in FORMS if form != "bnb4"])
def test_quantized_weights_train_and_the_file_keeps_its_nodes_and_size(form):
    model = quantized(form)
    trainer = fit(model, None, train_quantized=True)
    saved = trainer.get_trained_onnx()
    assert saved.graph.node == model.graph.node
    assert saved.ByteSize() <= model.ByteSize()
    moved = changed(model, saved)
    assert len(moved) == 8
    assert not any("scale" in name or "zero_point" in name for name in moved)
    assert loss_of(saved) < 0.4 * loss_of(model)
    np.testing.assert_allclose(trainer.decision_function(X), run(saved, X)[0], atol=1e-5)


@forms(QUICK, quick=["QOperator by channel"])
def test_a_fixed_batch_trains_as_a_free_one(form):
    options = {"train_quantized": True, "max_iter": 1}
    free, fixed = (fit(quantized(form, rows), **options) for rows in ("N", 4))
    np.testing.assert_allclose(fixed.loss_curve_, free.loss_curve_, rtol=0.02)


@forms(quick=["QOperator", "dynamic"])
def test_a_head_replaces_the_last_layer_and_reads_what_it_read(form):
    plain, trainer = (fit(x, "head.*", head="replace") for x in (network(), quantized(form)))
    saved = trainer.get_trained_onnx()
    assert not any("last" in tensor.name for tensor in saved.graph.initializer)
    assert trainer.trained_coef_["head.weight"].shape == (16, 3)
    np.testing.assert_allclose(trainer.loss_curve_, plain.loss_curve_, rtol=0.03)
    np.testing.assert_allclose(trainer.predict_proba(X), run(saved, X)[1], atol=1e-5)


@forms(["QDQ", "QOperator", "dynamic"], quick=[])
def test_a_head_replaces_a_last_convolution(form):
    model = parse(
        """g (float[N,1,6,6] x) => (float[N,5] y) {
            c = Conv(x, filters) r = Relu(c) d = Conv<strides=[2,2]>(r, last, bias)
            p = GlobalAveragePool(d) y = Flatten(p) }""",
        opset=17, filters=normal(4, 1, 3, 3), last=normal(5, 4, 2, 2), bias=normal(5),
    )  # fmt: skip
    plain, trainer = (fit(x, "head.*", head="replace") for x in (model, quantize(form, model)))
    assert trainer.trained_coef_["head.weight"].shape == (3, 4, 2, 2)
    np.testing.assert_allclose(trainer.loss_curve_, plain.loss_curve_, rtol=0.01)


@forms(QUICK, quick=["dynamic"])
def test_quantized_layers_count_as_layers(form):
    report = inspect_model(quantized(form), 1, train_quantized=True)
    assert {name[:4] for name in report.trained} == {"last", "bias"}


@forms(quick=FORMS)
def test_quantized_products_cost_as_much_as_float_ones(form):
    def products(model):
        g = Builder()
        x = g.input("x", np.float32, X.shape)
        return count_products([trace(g, read_model(model), {"x": x})["y"]])

    assert products(quantized(form)) == pytest.approx(products(network()))


@pytest.mark.slow
@pytest.mark.download
def test_quantized_minilm_takes_the_step_of_the_float_one():
    hub = pytest.importorskip("huggingface_hub")
    ids = np.random.default_rng(0).integers(1000, 5000, (8, 12))
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    name, steps = "embeddings.LayerNorm.bias", []
    for file in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
        model = onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
        trainer = OrtRegressor(
            model, name, learning_rate=LearningRateSGD(1e-4), max_iter=1, batch_size=8
        )
        before = next(to_array(x) for x in model.graph.initializer if x.name == name)
        steps.append(trainer.fit(tokens, normal(8, 12, 384)).trained_coef_[name] - before)
    # Quantization itself changes it by a quarter.
    assert np.linalg.norm(steps[1] - steps[0]) < 0.5 * np.linalg.norm(steps[0])


@forms(["QDQ", "QOperator"], quick=["QOperator"])
def test_rounded_probabilities_are_not_taken_for_scores(form):
    scores, probabilities = (fit(quantized(form, ending=x)) for x in ("Identity", "Softmax"))
    np.testing.assert_allclose(probabilities.loss_curve_, scores.loss_curve_, rtol=1e-3)
    (expected,) = run(probabilities.get_trained_onnx(), X)
    np.testing.assert_allclose(probabilities.predict_proba(X), expected, atol=0.01)
