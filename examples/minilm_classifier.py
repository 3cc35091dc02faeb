"""Fine-tune the sentence encoder all-MiniLM-L6-v2 into a text classifier, from its .onnx file.

The texts are fortune cookies, and the labels are the collections that their editors filed them in.
Get them with ``apt-get install fortunes``, or set FORTUNES to a folder with those files.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from sklearn.model_selection import train_test_split
from tokenizers import Tokenizer

from onnxtrain import LearningRateAdam, OrtClassifier

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOPICS = ["education", "food", "law", "literature", "love", "perl", "sports", "startrek"]


def load():
    """Texts and their topics: train_texts, test_texts, y_train, y_test."""
    folder = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
    if not all((folder / topic).is_file() for topic in TOPICS):
        raise SystemExit(f"{folder} lacks some of {TOPICS}.\n{__doc__}")
    texts, topics = [], []
    for topic in TOPICS:
        for cookie in (folder / topic).read_text("utf-8").split("\n%\n"):
            # The attribution would give the topic away.
            if text := " ".join(cookie.partition("\t-- ")[0].split()):
                texts.append(text)
                topics.append(topic)
    return train_test_split(texts, np.array(topics), stratify=topics, random_state=0)


def tokenize(texts, length=48):
    """The model's three inputs, by name."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def main():
    train_texts, test_texts, y_train, y_test = load()
    X_train, X_test = tokenize(train_texts), tokenize(test_texts)

    # With only the head to train, the body sees each text once.
    quantized = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    trainer = OrtClassifier(quantized, "head.*", head="append", early_stopping=True, random_state=0)
    trainer.fit(X_train, y_train)
    print(f"A head on the quantized model: {trainer.score(X_test, y_test):.1%}")

    trainer = OrtClassifier(
        hf_hub_download(REPOSITORY, "onnx/model.onnx"),
        head="append",
        learning_rate=LearningRateAdam(2e-4, learning_rate="cosine", warmup_steps=15),
        batch_size=16,
        max_iter=2,
        tol=None,
        random_state=0,
        verbose=1,
    ).fit(X_train, y_train)
    print(f"The whole float model with a head: {trainer.score(X_test, y_test):.1%}")

    onnx.save(trainer.get_trained_onnx(), "minilm_classifier.onnx")
    (labels,) = onnxruntime.InferenceSession("minilm_classifier.onnx").run(["label"], X_test)
    print(f"The saved file on plain onnxruntime: {(labels == y_test).mean():.1%}")


if __name__ == "__main__":
    main()
