"""Check that a result can be written, and will not replace an input by accident."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from onnxtrain.atomic import is_stream
from onnxtrain.cli.tables.formats import Format
from onnxtrain.graph.io.external import external_tensors
from onnxtrain.graph.io.load import load_model
from onnxtrain.graph.io.save import check_place_for_data


def check_outputs(arguments: Namespace) -> None:
    """Raise now, before any long work, if a result could not or should not be written."""
    flags = vars(arguments)
    outputs = [arguments.output, flags.get("plot"), flags.get("save_adapter")]
    data = [arguments.data, flags.get("validation_data")]
    inputs = {} if arguments.overwrite_input else _inputs(arguments.model, data)
    paths: dict[str, Path] = {}
    for output in (output for output in outputs if output is not None):
        if (path := Path(output).resolve()) in paths.values():
            raise ValueError(f"Two results cannot both be written to {output}.")
        paths[output] = path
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


def check_model_name(path: str, content: str = "a model", ending: str = ".onnx") -> None:
    """Refuse to save a model under a name that promises a table or a compressed file."""
    form = Format.of(path)
    if form.compression or (form.ending and form.kind):
        raise ValueError(f"Cannot write {path}: the result is {content}. Use the ending {ending}.")


def check_data_file(arguments: Namespace) -> None:
    """Do as `check_outputs` does, for the file in which a model over 2 GB gets its weights."""
    check_place_for_data(Path(output := arguments.output))
    first, adapter = Path(f"{output}.data"), arguments.save_adapter
    if adapter is not None and Path(adapter).resolve() == first.resolve():
        raise ValueError(f"{adapter} is where {output} will keep its weights. Choose another name.")
    if arguments.overwrite_input or not Path(output).is_file():
        return
    # No data file is ever written over, but one of this name goes with the model that it replaces.
    replaced = re.compile(rf"{re.escape(Path(output).name)}\.\w+\.data")
    for data in data_files(arguments.model):
        if replaced.fullmatch(data.name) and data.parent.samefile(first.parent):
            raise ValueError(
                f"Replacing {output} would remove {data}, where {arguments.model} keeps its "
                "weights. Choose another name, or pass --overwrite-input."
            )


def data_files(model: str) -> list[Path]:
    """List the files that hold a model's external data."""
    tensors = external_tensors(load_model(model, weights=False))
    names = (e.value for tensor in tensors for e in tensor.external_data if e.key == "location")
    return [Path(model).parent / name for name in dict.fromkeys(names)]


def _inputs(model: str | None, data: Sequence[str | None]) -> dict[Path, str]:
    tables = {Path(path): "the data" for path in data if path is not None}
    if model is None:
        return tables
    external = dict.fromkeys(data_files(model), f"where {model} keeps its weights")
    return {**external, **tables, Path(model): "the model that is being read"}
