"""Tune all-MiniLM-L6-v2 to find a function's code from its description, on pairs of the two.

The pairs are the documented functions of Python's standard library. A fifth of its modules are held
out, and recall is measured among all their functions, on plain onnxruntime.
"""

import ast
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnxtrain import LearningRateAdam, OrtGradientForwardBackwardOptimizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
Inputs = dict[str, np.ndarray]
Pair = tuple[str, str]

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_truncation(96)
tokenizer.enable_padding()  # To the longest text of each batch.


def pairs_in(path: Path) -> Iterator[Pair]:
    """Yield the first line of each docstring, with the function's code without it."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
            del node.body[0]
            if node.body and len((line := text.splitlines()[0]).split()) > 3:
                yield line, ast.unparse(node)


def load() -> tuple[list[Pair], list[Pair]]:
    """Give the pairs to train on and those to test on. No description occurs twice."""
    train, test = dict[str, str](), dict[str, str]()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        (train if zlib.crc32(path.name.encode()) % 5 else test).update(pairs_in(path))
    return [pair for pair in train.items() if pair[0] not in test], list(test.items())


def tokenize(texts: Sequence[str]) -> Inputs:
    encodings = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def by_length(pairs: list[Pair], size: int = 32) -> list[tuple[Inputs, ...]]:
    """Batch pairs whose code has about one length, so that little is padding, and shuffle those."""
    pairs = sorted(pairs, key=lambda pair: len(pair[1]))
    starts = np.random.default_rng(0).permutation(range(0, len(pairs), size))
    return [tuple(map(tokenize, zip(*pairs[at : at + size], strict=True))) for at in starts]


def recall(path: str, pairs: list[Pair]) -> str:
    session = onnxruntime.InferenceSession(path)

    def embed(inputs: Inputs) -> np.ndarray:
        if len(results := session.run(None, inputs)) > 1:
            return np.asarray(results[1])  # The output "embedding", which training has added.
        total = (results[0] * inputs["attention_mask"][..., None]).sum(1)
        return np.asarray(total / np.linalg.norm(total, axis=1, keepdims=True))

    sides = zip(*by_length(pairs), strict=True)
    descriptions, codes = (np.concatenate([*map(embed, side)]) for side in sides)
    similarities = descriptions @ codes.T
    n_ahead = (similarities >= similarities.diagonal()[:, None]).sum(1) - 1
    return f"recall@1 {(n_ahead < 1).mean():.1%}, recall@10 {(n_ahead < 10).mean():.1%}"


def main() -> None:
    train, test = load()
    print(f"{len(train)} pairs to train on, and {len(test)} to test on.")
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    print("Before:", recall(path, test))

    trainer = OrtGradientForwardBackwardOptimizer(
        path,
        learning_loss="contrastive",
        learning_rate=LearningRateAdam(1e-4, learning_rate="cosine", warmup_steps=8),
        max_iter=1,
        tol=None,
        verbose=1,
    ).fit_batches(by_length(train))
    onnx.save(trainer.get_trained_onnx(), "minilm_retrieval.onnx")
    print("After:", recall("minilm_retrieval.onnx", test))


if __name__ == "__main__":
    main()
