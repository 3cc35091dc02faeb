"""LoRA on published models: MiniLM in each quantized form, and distilgpt2 beside PEFT."""

import numpy as np
import onnx
import pytest

from onnxtrain import LearningRateAdam, LoRA, OrtClassifier
from tests.deployed.test_optimized_minilm import LABELS, fetch, saved_by_the_optimizer, tokens
from tests.support import run

pytestmark = [pytest.mark.slow, pytest.mark.download]


def dynamic(source, path):
    from onnxruntime.quantization import quantize_dynamic

    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, path, per_channel=True, reduce_range=True, extra_options=types)


def optimized_and_dynamic(source, path):
    saved_by_the_optimizer(False, source, path)
    dynamic(path, path)


def static(form):
    def save(source, path):
        from onnxruntime import quantization as q

        class Reader(q.CalibrationDataReader):
            batches = iter([tokens()])

            def get_next(self):
                return next(self.batches, None)

        options = {"activation_type": q.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
        q.quantize_static(source, path, Reader(), q.QuantFormat[form], reduce_range=True, **options)

    return save


def in_blocks(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (tool := MatMulNBitsQuantizer(onnx.load(source), block_size=32)).process()
    tool.model.save_model_to_file(path)


def bnb4(source, path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    (tool := MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)).process()
    tool.model.save_model_to_file(path)


#: How each form is made, and an operator that it has.
FORMS = {
    "published": (
        lambda _, path: onnx.save(onnx.load(fetch("onnx/model_quantized.onnx")), path),
        "MatMulInteger",
    ),
    "dynamic": (dynamic, "MatMulInteger"),
    "optimized and dynamic": (optimized_and_dynamic, "QAttention"),
    "QDQ": (static("QDQ"), "DequantizeLinear"),
    "QOperator": (static("QOperator"), "QLinearMatMul"),
    "4-bit": (in_blocks, "MatMulNBits"),
    "bnb4": (bnb4, "MatMulBnb4"),
}


@pytest.mark.parametrize(("save", "kind"), FORMS.values(), ids=FORMS)
def test_a_quantized_minilm_trains_with_lora(save, kind, tmp_path):
    save(fetch("onnx/model.onnx"), path := str(tmp_path / "quantized.onnx"))
    assert kind in {node.op_type for node in onnx.load(path).graph.node}
    # The head hardly moves, so that the gain is LoRA's.
    rules = {"head.*": LearningRateAdam(1e-9), "*": LearningRateAdam(1e-3)}
    trainer = OrtClassifier(path, head="append", adapter=LoRA(targets="*"), learning_rate=rules)
    trainer.set_params(max_iter=10, tol=None, random_state=0).fit(tokens(), LABELS)
    # A QAttention has the query, key and value in it, and cannot take a side branch.
    assert len(trainer.trained_coef_) == 2 + 2 * 6 * (3 if kind == "QAttention" else 6)
    chances = run(trainer.get_trained_onnx(), **tokens())[1]
    np.testing.assert_allclose(chances, trainer.predict_proba(tokens()), atol=5e-3)
    loss = -np.log(chances[np.arange(len(LABELS)), np.searchsorted(trainer.classes_, LABELS)])
    assert loss.mean() < 0.6 * trainer.train_losses_[0]


def test_distilgpt2_follows_peft(tmp_path):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    twin = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = np.random.default_rng(0).integers(0, 5000, (2, 12))

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twin = twin

        def forward(self, input_ids):
            mask = torch.ones_like(input_ids)
            return self.twin(input_ids, attention_mask=mask, use_cache=False).logits

    path, sizes = tmp_path / "model.onnx", {"input_ids": {0: "batch", 1: "sequence"}}
    example, options = (torch.tensor(ids),), {"input_names": ["input_ids"], "dynamo": False}
    torch.onnx.export(Logits().eval(), example, path, dynamic_axes=sizes, **options)
    rule = LearningRateAdam(3e-4, learning_rate="constant")
    trainer = OrtClassifier(path, adapter=LoRA(), learning_loss="next_token", learning_rate=rule)
    trainer.set_params(max_iter=1, tol=None, warm_start=True).fit(ids)
    first = dict(trainer.trained_coef_)  # A does not move while B is 0.
    trainer.set_params(max_iter=9).fit(ids)

    twin = peft.get_peft_model(
        twin, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    weights = {name: w for name, w in twin.named_parameters() if w.requires_grad}
    assert len(weights) == len(first)
    for name in (name for name in weights if "lora_A" in name):
        layer = name.removeprefix("base_model.model.").partition(".lora_A")[0]
        weights[name].data = torch.tensor(first[f"twin.{layer}.weight.lora_A"].T)
    optimizer, expected = torch.optim.Adam(weights.values(), 3e-4), []
    for _ in range(10):
        loss = twin(*example, labels=example[0]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(trainer.train_losses_, expected, atol=1e-3)
