"""A published transformer trains alike as it was exported and as onnxruntime's tools leave it."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxtrain import LearningRateAdam, OrtClassifier
from tests.estimator.test_minilm import TEXTS
from tests.support import run

pytestmark = [pytest.mark.slow, pytest.mark.download]

LABELS = np.repeat(list(TEXTS), 4)


def fetch(name):
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def saved_by_a_session(level, source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = path, 4
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def saved_by_the_optimizer(multi_head, source, path):
    pytest.importorskip("torch")  # The optimizer imports it.
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    if multi_head:
        options.use_raw_attention_mask()
    optimize_model(source, "bert", 12, 384, options).save_model_to_file(path)


FORMS = {
    "basic": (saved_by_a_session, "ORT_ENABLE_BASIC", set()),
    "extended": (saved_by_a_session, "ORT_ENABLE_EXTENDED", {"BiasGelu"}),
    "all": (saved_by_a_session, "ORT_ENABLE_ALL", {"BiasGelu"}),
    "Attention": (saved_by_the_optimizer, False, {"Attention", "SkipLayerNormalization"}),
    "MultiHeadAttention": (saved_by_the_optimizer, True, {"MultiHeadAttention"}),
}


@functools.cache
def tokens():
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(fetch("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch([text for texts in TEXTS.values() for text in texts])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(e, key) for e in encodings]) for name, key in fields.items()}


def ten_steps(path):
    rule = LearningRateAdam(2e-5)
    trainer = OrtClassifier(path, head="append", learning_rate=rule, max_iter=10, random_state=0)
    return trainer.set_params(batch_size=len(LABELS), n_threads=1).fit(tokens(), LABELS)


@pytest.fixture(scope="module")
def plain():
    trainer = ten_steps(fetch("onnx/model.onnx"))
    assert trainer.train_losses_[-1] < 0.9 * trainer.train_losses_[0]
    return trainer.train_losses_, sum(w.size for w in trainer.trained_coef_.values())


@pytest.mark.parametrize(("save", "option", "fused"), FORMS.values(), ids=FORMS)
def test_an_optimized_form_follows_the_plain_file(save, option, fused, plain, tmp_path):
    save(option, fetch("onnx/model.onnx"), path := str(tmp_path / "optimized.onnx"))
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert fused <= set(kinds)

    trainer, (losses, n_weights) = ten_steps(path), plain
    assert sum(w.size for w in trainer.trained_coef_.values()) == n_weights
    np.testing.assert_allclose(trainer.train_losses_, losses, rtol=1e-3)
    saved = trainer.get_trained_onnx()
    assert fused <= {node.op_type for node in saved.graph.node}
    np.testing.assert_allclose(
        run(saved, **tokens())[1], trainer.predict_proba(tokens()), atol=1e-4
    )
