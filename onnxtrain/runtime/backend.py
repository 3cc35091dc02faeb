"""Choose where graphs run, and compile them there."""

from __future__ import annotations

from dataclasses import dataclass

from onnxtrain.runtime.devices import CPU, Device


@dataclass(frozen=True)
class Backend:
    """onnxruntime on one device."""

    device: Device = CPU
    #: None chooses from the cost of each graph, and -1 uses every core.
    n_threads: int | None = None
