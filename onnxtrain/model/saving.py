"""Write a trained model to its files."""

import os
from collections.abc import Callable
from pathlib import Path

from onnxtrain.atomic import atomic_write
from onnxtrain.graph import Arrays
from onnxtrain.graph.io.save import save_model
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.model.source import Source
from onnxtrain.runtime.ort.adapter_file import adapter_bytes


def save_trained(
    source: Source,
    params: Arrays,
    record: Callable[[Skeleton], object],
    path: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
) -> None:
    """Save the model, once `record` has written its metadata, and any `adapter` file."""
    if adapter is None:
        record(model := source.to_skeleton(params))
        save_model(model, path)
        return
    if Path(adapter).resolve() == Path(path).resolve():
        raise ValueError("The adapter needs another file than the model.")
    model, factors = source.to_base_and_adapter(params)
    record(model)
    content = adapter_bytes(factors)
    save_model(model, path)
    with atomic_write(adapter) as file:
        file.write(content)
