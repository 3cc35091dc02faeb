"""Check that a result can be written, and will not replace an input by accident."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from onnxtrain.atomic import is_stream
from onnxtrain.cli.tables.formats import Format
from onnxtrain.graph.io.load import load_model
from onnxtrain.graph.io.protos import stored_tensors


def check_outputs(arguments: Namespace) -> None:
    """Raise now, before any long work, if a result could not or should not be written."""
    flags = vars(arguments)
    outputs = [arguments.output, flags.get("plot")]
    data = [arguments.data, flags.get("validation_data")]
    inputs = {} if arguments.overwrite_input else _inputs(arguments.model, data)
    paths = {output: Path(output).resolve() for output in outputs if output is not None}
    if len(set(paths.values())) < len(outputs) - outputs.count(None):
        raise ValueError(f"Two results cannot both be written to {outputs[0]}.")
    for output, path in paths.items():
        for source, role in inputs.items():
            if path.is_file() and source.exists() and path.samefile(source):
                raise ValueError(
                    f"{output} is {role}. Choose another name, or pass --overwrite-input."
                )
            if source.is_dir() and source.resolve() in path.parents:
                raise ValueError(
                    f"{output} would become part of {source}, which is {role}. Choose another "
                    "folder, or pass --overwrite-input."
                )
        if path.is_dir() or output.endswith(("/", os.sep)):
            raise ValueError(f"Cannot write {output}: it is a folder. Give the name of a file.")
        if is_stream(output):
            continue
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write {output}: the folder {path.parent} does not exist.")
        if not all(os.access(part, os.W_OK) for part in (path.parent, path) if part.exists()):
            raise ValueError(f"Cannot write {output}: permission denied.")


def check_model_name(path: str) -> None:
    """Refuse to save a model under a name that promises a table or a compressed file."""
    form = Format.of(path)
    if form.compression or (form.ending and form.kind):
        raise ValueError(f"Cannot write {path}: the result is a model. Use the ending .onnx.")


def _inputs(model: str | None, data: Sequence[str | None]) -> dict[Path, str]:
    tables = {Path(path): "the data" for path in data if path is not None}
    if model is None:
        return tables
    external = {
        Path(model).parent / entry.value: f"where {model} keeps its weights"
        for tensor in stored_tensors(load_model(model, weights=False))
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return {**external, **tables, Path(model): "the model that is being read"}
