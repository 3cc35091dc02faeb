"""Tune language models beside PyTorch and PEFT, and compare the time of a step and the memory.

Run ``python -m benchmarks.language`` on Linux, with Debian's package ``fortunes``. Each fit has a
fresh process that imports only its own library, and its memory is that whole process's peak, mapped
files included. The models are exported once, into ``--folder``, where they take 6 GB.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

GPT2 = "distilbert/distilgpt2"
RANK, STEP_SIZE = 8, 1e-4
#: Each job, with the rows of 128 tokens in its batches.
JOBS = {"lora": [4], "full": [4], "large": [2, 4]}
#: With random weights, this architecture takes 2.5 GB.
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 4}

Figures = dict[str, float]
_T = TypeVar("_T")


@dataclass
class Timed:
    """A loader that notes when each batch is asked for."""

    batches: np.ndarray
    asked: list[float] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in self.batches:
            self.asked.append(time.perf_counter())
            yield batch, batch
        self.asked.append(time.perf_counter())

    def figures(self, started: float, loss: float) -> Figures:
        """The last steps of the second epoch are timed: onnxtrain reads the first one ahead."""
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        step = float(np.median(np.diff(self.asked)[-3:]))
        whole = time.perf_counter() - started
        return {"step": step, "whole": whole, "peak": int(peak) / 1024, "loss": loss}


def with_onnxtrain(path: Path, lora: bool, rows: np.ndarray) -> Figures:
    from onnxtrain import LearningRateAdam, LoRA, OrtClassifier

    started, batches = time.perf_counter(), Timed(rows)
    trainer = OrtClassifier(
        path,
        adapter=LoRA(RANK) if lora else None,
        learning_loss="next_token",
        learning_rate=LearningRateAdam(STEP_SIZE, learning_rate="constant"),
        max_iter=2,
        tol=None,
        random_state=0,
    ).fit_batches(batches)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_trained_onnx(Path(folder, "model.onnx"))
    return batches.figures(started, trainer.train_losses_[-1])


def with_torch(source: str, lora: bool, rows: np.ndarray) -> Figures:
    import torch._dynamo  # The first optimizer would import it, which takes seconds.

    if lora:
        from peft import LoraConfig, get_peft_model

    started, batches, losses = time.perf_counter(), Timed(rows), []
    model = pretrained(source)
    if lora:
        config = LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear")
        model = get_peft_model(model, config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, STEP_SIZE, fused=True)
    for ids in (torch.from_numpy(batch) for _ in range(2) for batch, _ in batches):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    return batches.figures(started, float(np.mean(losses[len(losses) // 2 :])))


def pretrained(source: str) -> Any:
    """Load a model in float32 and without dropout, as its ONNX file has it."""
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def export_with_torch(source: str, path: Path) -> None:
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = pretrained(source)

        def forward(self, input_ids: Any) -> Any:
            return self.model(input_ids, use_cache=False).logits

    example, sizes = torch.ones(2, 8, dtype=torch.int64), [{0: "batch", 1: "length"}]
    torch.onnx.export(Logits().eval(), (example,), path, dynamic_shapes=sizes, verbose=False)


def write_large_model(like: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(like, **LARGE)).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)


def alone(function: Callable[[], _T]) -> _T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def fits_for(job: str, folder: Path, n_batches: int, size: int) -> dict[str, Callable[[], Figures]]:
    """Export a job's models, and name its fits. The last is the one to compare with."""
    from smollm_lora import REPOSITORY, download, export, rows_of_tokens

    source = download(GPT2 if job == "full" else REPOSITORY)
    rows = rows_of_tokens(source)[: n_batches * size].reshape(n_batches, size, -1)
    if job == "full":
        if not (path := folder / "distilgpt2.onnx").exists():
            alone(partial(export_with_torch, source, path))
        return {
            "distilgpt2, all weights: onnxtrain": partial(with_onnxtrain, path, False, rows),
            "distilgpt2, all weights: PyTorch": partial(with_torch, source, False, rows),
        }
    paths = {}
    if job == "large":
        if not (drawn := folder / "large").exists():
            alone(partial(write_large_model, source, drawn))
        path, source = export(drawn, folder / "large_fp32", "fp32"), str(drawn)
        size = sum(each.stat().st_size for each in path.glob("model.onnx*")) / 2**20
        paths["fp32"], title = path, f"A Llama of {size:,.0f} MiB"
    else:
        paths = {kind: export(source, folder / kind, kind) for kind in ("int4", "fp32")}
        title = "SmolLM2-135M"
    ours = {
        f"{title}, LoRA: onnxtrain, {kind}": partial(
            with_onnxtrain, path / "model.onnx", True, rows
        )
        for kind, path in paths.items()
    }
    return ours | {f"{title}, LoRA: PEFT, fp32": partial(with_torch, source, True, rows)}


def table_rows(fits: dict[str, Callable[[], Figures]], size: int, rounds: int) -> Iterator[str]:
    runs = [[alone(fit) for fit in fits.values()] for _ in range(rounds)]
    found = [
        {key: float(np.median([run[key] for run in own])) for key in own[0]}
        for own in zip(*runs, strict=True)
    ]
    for name, own in zip(fits, found, strict=True):
        step, whole, peak = (f"{own[x] / found[-1][x]:.2f}×" for x in ("step", "whole", "peak"))
        yield (
            f"| {name} | {size} | {own['step']:.2f} s | {step} | {own['whole']:.0f} s | {whole} "
            f"| {own['peak']:,.0f} MiB | {peak} | {own['loss']:.3f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], help=f"among {[*JOBS]}")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "language"))
    parser.add_argument("--batches", type=int, default=5, help="in each of two epochs")
    parser.add_argument("--rounds", type=int, default=3, help="but one for the large model")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| fit | rows | step | ratio | load, fit and save | ratio | peak memory | ratio | loss |")
    print("| --- | --: | --: | --: | --: | --: | --: | --: | --: |")
    for job in arguments.jobs:
        for size in JOBS[job]:
            fits = fits_for(job, arguments.folder, arguments.batches, size)
            rounds = 1 if job == "large" else arguments.rounds
            print(*table_rows(fits, size, rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
