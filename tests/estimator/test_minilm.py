"""A published transformer's .onnx file trains as its PyTorch twin does."""

import numpy as np
import pytest

from onnxtrain import LearningRateAdam, OrtClassifier
from tests.support import run

pytestmark = [pytest.mark.slow, pytest.mark.download]

TEXTS = {
    "food": ["The soup needs more salt.", "Bake it", "We had rice for dinner", "Ripe pears"],
    "sport": ["She won the race by a yard!", "Half time", "The keeper saved it", "Match point"],
    "weather": ["Rain is due by noon.", "Thick fog", "It has not snowed for years", "A cold wind"],
}


def test_the_whole_model_follows_its_pytorch_twin():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch([text for texts in TEXTS.values() for text in texts])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    X = {name: np.array([getattr(e, field) for e in encodings]) for name, field in fields.items()}
    y = np.repeat(list(TEXTS), 4)

    # A first step on the head alone gives both sides the same head to start from.
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    trainer = OrtClassifier(path, "head.*", head="append", learning_rate=0.1, random_state=0)
    trainer.set_params(n_threads=1).partial_fit(X, y, classes=list(TEXTS))
    kernel, bias = (torch.tensor(w, requires_grad=True) for w in trainer.trained_coef_.values())
    trainer.set_params(weights_to_train=None, learning_rate=LearningRateAdam(2e-5))

    torch.set_num_threads(1)
    twin = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    optimizer = torch.optim.Adam([*twin.parameters(), kernel, bias], 2e-5)

    def logits(batch):
        tensors = {name: torch.from_numpy(x) for name, x in batch.items()}
        mask = tensors["attention_mask"][..., None]
        return (twin(**tensors).last_hidden_state * mask).sum(1) / mask.sum(1) @ kernel + bias

    expected = []
    for step in range(10):
        rows = np.arange(step % 2, len(y), 2)
        batch = {name: x[rows] for name, x in X.items()}
        trainer.partial_fit(batch, y[rows])
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(batch), torch.from_numpy(rows // 4))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    assert expected[-1] < 0.9 * expected[1]
    np.testing.assert_allclose(trainer.train_losses_[1:], expected, rtol=1e-4)
    chances = logits(X).softmax(1).detach().numpy()
    np.testing.assert_allclose(run(trainer.get_trained_onnx(), **X)[1], chances, atol=1e-4)
