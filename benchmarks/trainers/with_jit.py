"""onnxtrain as it comes, with the extra `jit` installed."""

import llvmlite
import llvmlite.binding  # The first fit would import it.

from benchmarks.trainers import with_onnxtrain


def start(device: str) -> str:
    return f"{with_onnxtrain.start(device)}, llvmlite {llvmlite.__version__}"


class Trainer(with_onnxtrain.Trainer):
    jit = "auto"
