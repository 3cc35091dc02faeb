"""Check that a result can be written, and will not replace an input by accident."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import Message

from onnxtrain.atomic import is_stream
from onnxtrain.graph.io.load import load_model


def check_outputs(
    outputs: Sequence[str | None], model: str, data: Sequence[str | None], overwrite_input: bool
) -> None:
    """Raise now, before any long work, if a result could not or should not be written."""
    inputs = {} if overwrite_input else _inputs(model, data)
    paths = {output: Path(output).resolve() for output in outputs if output is not None}
    if len(set(paths.values())) < len(outputs) - outputs.count(None):
        raise ValueError(f"Two results cannot both be written to {outputs[0]}.")
    for output, path in paths.items():
        for source, role in inputs.items():
            if path.is_file() and source.exists() and path.samefile(source):
                raise ValueError(
                    f"{output} is {role}. Choose another name, or pass --overwrite-input."
                )
        if path.is_dir() or output.endswith(("/", os.sep)):
            raise ValueError(f"Cannot write {output}: it is a folder. Give the name of a file.")
        if is_stream(output):
            continue
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write {output}: the folder {path.parent} does not exist.")
        if not all(os.access(part, os.W_OK) for part in (path.parent, path) if part.exists()):
            raise ValueError(f"Cannot write {output}: permission denied.")


def _inputs(model: str, data: Sequence[str | None]) -> dict[Path, str]:
    external = {
        Path(model).parent / location: f"where {model} keeps its weights"
        for location in _external_files(load_model(model, weights=False))
    }
    tables = {Path(path): "the data" for path in data if path is not None}
    return {**external, **tables, Path(model): "the model that is being read"}


def _external_files(message: Message) -> Iterator[str]:
    """Tensors can sit in attributes, subgraphs and functions, so this looks everywhere."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _external_files(part)
