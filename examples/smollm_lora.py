"""Tune the int4 SmolLM2-135M on fortunes about computers, with LoRA, and let it write some.

It needs onnxruntime-genai, which exports the model and generates from the result, and Debian's
package ``fortunes``. Perplexity is measured on held-out text, on plain onnxruntime.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from scipy.special import log_softmax
from tokenizers import Tokenizer

from onnxtrain import LearningRateAdam, LoRA, OrtClassifier

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/games/fortunes/computers")
LENGTH = 128


def download(repository: str = REPOSITORY) -> str:
    return snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def export(source: str | Path, folder: Path, precision: str) -> Path:
    """Have onnxruntime-genai export a model, unless it has already."""
    if not (folder / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        places = ["-i", str(source), "-o", str(folder), "-c", str(folder / "cache")]
        subprocess.run([*builder, *places, "-p", precision], check=True, capture_output=True)
    return folder


def rows_of_tokens(folder: str | Path) -> np.ndarray:
    """Cut the text into rows of `LENGTH` tokens."""
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    ids = tokenizer.encode(TEXT.read_text(errors="replace")).ids
    return np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH))


def perplexity(folder: Path, rows: np.ndarray) -> float:
    session, losses = onnxruntime.InferenceSession(folder / "model.onnx"), []
    pasts = [x for x in session.get_inputs() if "past" in x.name]
    empty = {x.name: np.zeros((1, x.shape[1], 0, 64), np.float32) for x in pasts}
    for row in rows:
        feeds = {"input_ids": row[None], "attention_mask": np.ones_like(row[None]), **empty}
        logits = session.run(["logits"], feeds)[0][0, :-1]
        losses.append(-log_softmax(logits, 1)[np.arange(LENGTH - 1), row[1:]])
    return float(np.exp(np.mean(losses)))


def generate(folder: Path, prompt: str) -> str:
    import onnxruntime_genai as genai

    tokenizer = genai.Tokenizer(model := genai.Model(str(folder)))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=70, do_sample=True, top_k=20, random_seed=0)
    generator = genai.Generator(model, options)
    generator.append_tokens(tokenizer.encode(prompt))
    while not generator.is_done():
        generator.generate_next_token()
    return str(tokenizer.decode(generator.get_sequence(0)))


def main() -> None:
    original, tuned = export(download(), Path("smollm_int4"), "int4"), Path("smollm_tuned")
    rows = rows_of_tokens(original)
    train, test = rows[:160], rows[-32:]
    print(f"Held-out perplexity before: {perplexity(original, test):.1f}")

    trainer = OrtClassifier(
        original / "model.onnx",
        adapter=LoRA(rank=8),
        learning_loss="next_token",
        learning_rate=LearningRateAdam(1e-3, learning_rate="cosine"),
        batch_size=4,
        max_iter=1,
        tol=None,
        random_state=0,
        verbose=1,
    ).fit(train)
    shutil.copytree(original, tuned, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
    trainer.save_trained_onnx(tuned / "model.onnx")

    print(f"Held-out perplexity after: {perplexity(tuned, test):.1f}")
    for folder in (original, tuned):
        print(f"\n{folder}: {generate(folder, 'A good programmer is')}")


if __name__ == "__main__":
    main()
