"""onnxruntime's ``.onnx_adapter`` format."""

import tempfile
from pathlib import Path

import onnxruntime as ort

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Arrays
from onnxtrain.runtime.devices import CPU


def require_adapter_files() -> None:
    if not hasattr(ort, "AdapterFormat"):
        raise UnsupportedModelError("An adapter file needs onnxruntime 1.20 or later.")


def adapter_bytes(factors: Arrays) -> bytes:
    """Serialize the values of a model's inputs, for LoraAdapter to load."""
    require_adapter_files()
    adapter, values = ort.AdapterFormat(), {name: CPU.upload(x) for name, x in factors.items()}
    adapter.set_parameters(values)
    with tempfile.TemporaryDirectory() as folder:
        adapter.export_adapter(str(path := Path(folder, "lora.onnx_adapter")))
        return path.read_bytes()
