"""What an adapted model notes of its own edits, so that they can be undone.

The note is a metadata entry of the private copy that trains. No saved file has it.
"""

import json
from dataclasses import asdict, dataclass
from typing import Self

import onnx

_KEY = "onnxtrain.lora"


@dataclass(frozen=True)
class AdaptedLayer:
    """``kernel`` gains ``scale·down·up``, or the transpose of that."""

    kernel: str
    down: str
    up: str
    scale: float
    transposed: bool
    #: Whether the kernel holds floats, and so can take in its update.
    merges: bool
    #: The names of the nodes and initializers that were added.
    added: list[str]
    #: For each tensor that took a new name, the old one.
    renamed: dict[str, str]


@dataclass(frozen=True)
class Adaptation:
    layers: list[AdaptedLayer]
    #: The weights of a new head, which train in full.
    head: list[str]

    @property
    def factors(self) -> list[str]:
        return [name for layer in self.layers for name in (layer.down, layer.up)]

    @classmethod
    def find(cls, model: onnx.ModelProto) -> Self | None:
        for entry in (entry for entry in model.metadata_props if entry.key == _KEY):
            items = json.loads(entry.value)
            return cls([AdaptedLayer(**layer) for layer in items["layers"]], items["head"])
        return None

    def write(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=json.dumps(asdict(self)))

    @staticmethod
    def erase(model: onnx.ModelProto) -> None:
        for entry in [entry for entry in model.metadata_props if entry.key == _KEY]:
            model.metadata_props.remove(entry)
