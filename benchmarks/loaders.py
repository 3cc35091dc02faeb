"""Tune MiniLM on texts batched by length and padded to one length, and watch its memory.

Run ``python -m benchmarks.loaders`` on Linux, with Debian's package ``fortunes``. Each fit has a
fresh process, forked after the imports. Its time includes loading the model and compiling, and is
the median of the rounds. All weights are trained, by Adam, to tell fortunes on computers.
"""

import argparse
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.sparse import (
    ON_COMPUTERS,
    Figures,
    in_fresh_process,
    medians,
    peak_megabytes,
    read_fortunes,
)
from benchmarks.workloads import MINILM, MINILM_ONNX, STEP_SIZE, minilm_folder
from onnxtrain import LearningRateAdam, OrtClassifier

BATCH, MOST_TOKENS = 16, 128
#: Texts are sorted by length within this many batches, so that a loader never holds more.
POOL = 20

Batch = tuple[dict[str, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Texts:
    """A loader that tokenizes its texts as it goes, and pads each batch to its longest."""

    tokenizer: Tokenizer
    texts: Sequence[str]
    labels: np.ndarray

    def __iter__(self) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        for start in range(0, len(self.texts), POOL * BATCH):
            tokens = self.tokens(self.texts[start : start + POOL * BATCH])
            order = np.argsort([*map(len, tokens)], kind="stable")
            batches = np.split(order, range(BATCH, len(order), BATCH))
            for rows in (batches[n] for n in rng.permutation(len(batches))):
                yield padded([tokens[row] for row in rows]), self.labels[start + rows]

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.tokenizer.encode_batch(list(texts))]

    def first(self, n_batches: int) -> "Texts":
        return Texts(self.tokenizer, self.texts[: (n := n_batches * BATCH)], self.labels[:n])


def padded(tokens: Sequence[list[int]]) -> dict[str, np.ndarray]:
    ids = np.zeros((len(tokens), max(map(len, tokens))), np.int64)
    for row, own in zip(ids, tokens, strict=True):
        row[: len(own)] = own
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def load_texts() -> Texts:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM_ONNX, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    texts, files = read_fortunes()
    order = np.random.default_rng(0).permutation(len(texts))
    labels = np.isin(files, ON_COMPUTERS).astype(np.int64)
    return Texts(tokenizer, [texts[n] for n in order], labels[order])


def estimator() -> OrtClassifier:
    return OrtClassifier(
        str(minilm_folder(MINILM_ONNX) / "onnx" / "model.onnx"),
        head="append",
        learning_rate=LearningRateAdam(STEP_SIZE["minilm"], learning_rate="constant"),
        max_iter=1,
        tol=None,
        random_state=0,
    )


def fit_by_length(data: Texts) -> Figures:
    started = time.perf_counter()
    loss = estimator().fit_batches(data, classes=[0, 1]).train_losses_[-1]
    return {"seconds": time.perf_counter() - started, "loss": loss, "peak": peak_megabytes()}


def fit_padded(data: Texts) -> Figures:
    """One length is the best case for `fit`, whose step is compiled for that shape alone."""
    started, X = time.perf_counter(), padded(data.tokens(data.texts))
    loss = estimator().set_params(batch_size=BATCH).fit(X, data.labels).train_losses_[-1]
    return {"seconds": time.perf_counter() - started, "loss": loss}


def fit_with_torch(data: Iterable[Batch]) -> Figures:
    import torch._dynamo  # The first optimizer would import it, which takes seconds.
    from transformers import BertModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    started, losses = time.perf_counter(), []
    torch.manual_seed(0)
    # No dropout, as in the ONNX file.
    body = BertModel.from_pretrained(minilm_folder(MINILM), add_pooling_layer=False).eval()
    head = torch.nn.Linear(body.config.hidden_size, 2)
    weights = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(weights, STEP_SIZE["minilm"], fused=True)
    for X, y in data:
        inputs = {name: torch.from_numpy(x) for name, x in X.items()}
        mask = inputs["attention_mask"][..., None]
        pooled = (body(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        loss = torch.nn.functional.cross_entropy(head(pooled), torch.from_numpy(y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"seconds": time.perf_counter() - started, "loss": float(np.mean(losses))}


def lengths(data: Texts) -> list[int]:
    return [X["input_ids"].shape[1] for X, _ in data]


def time_rows(data: Texts, rounds: int) -> Iterator[str]:
    each = lengths(data)
    varying = f"{min(each)} to {max(each)}, mean {np.mean(each):.0f}"
    fits = [
        ("onnxtrain, `fit_batches` by length", varying, fit_by_length),
        ("onnxtrain, `fit` padded to one length", max(each), fit_padded),
        ("PyTorch, by length", varying, fit_with_torch),
    ]
    found = medians([partial(fit, data) for *_, fit in fits], rounds)
    yield f"| {len(each)} batches of {BATCH} texts | tokens in a row | whole fit | ratio | loss |"
    yield "| --- | --: | --: | --: | --: |"
    for (name, tokens, _), own in zip(fits, found, strict=True):
        ratio = own["seconds"] / found[0]["seconds"]
        yield f"| {name} | {tokens} | {own['seconds']:.1f} s | {ratio:.2f}× | {own['loss']:.3f} |"


def memory_rows(data: Texts, n_batches: int) -> Iterator[str]:
    parts = [data.first(n_batches), data.first(10 * n_batches)]
    peaks = [in_fresh_process(partial(fit_by_length, part))["peak"] for part in parts]
    yield "| batches | different lengths | longest | peak memory | ratio |"
    yield "| --: | --: | --: | --: | --: |"
    for each, peak in zip(map(lengths, parts), peaks, strict=True):
        sizes = f"{len(each)} | {len(set(each))} | {max(each)}"
        yield f"| {sizes} | {peak:,.0f} MiB | {peak / peaks[0]:.2f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=40, help="in a timed fit")
    parser.add_argument("--rounds", type=int, default=2, help="of the timed fits, or 0 for none")
    parser.add_argument("--fewest", type=int, default=POOL, help="batches for the memory, or 0")
    arguments, data = parser.parse_args(), load_texts()
    for name in (MINILM, MINILM_ONNX):
        minilm_folder(name)
    if arguments.rounds:
        print(*time_rows(data.first(arguments.batches), arguments.rounds), "", sep="\n", flush=True)
    if arguments.fewest:
        print(*memory_rows(data, arguments.fewest), sep="\n")


if __name__ == "__main__":
    main()
