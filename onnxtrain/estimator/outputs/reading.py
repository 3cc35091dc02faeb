"""Read y for each output, and join the outputs' targets into one dataset."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxtrain.data.conversion import column_names, is_dict
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.sample_weights import row_weights
from onnxtrain.data.tables import Dataset, Rows, side_by_side
from onnxtrain.data.targets import TARGET, Coding, check_rows, require_target
from onnxtrain.errors import listed, located
from onnxtrain.estimator.outputs.output import FileLoss, is_paired, key, partner_key
from onnxtrain.graph import Array
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.model.source import Source


def by_output(y: Any, frames: bool) -> dict[str, Any] | None:
    """Split a dict or a structured array by name, and with `frames` a frame too."""
    if is_dict(y):
        return dict(y)
    names = y.dtype.names if isinstance(y, np.ndarray) else column_names(y) if frames else None
    return {name: y[name] for name in names} if names else None


def about(name: str | None) -> AbstractContextManager[None]:
    """Say which of several outputs an error is about."""
    return nullcontext() if name is None else located(f"For the output {name!r}", ValueError)


@dataclass(frozen=True)
class Reader:
    """Reads the y of one output: as an array, as the rows of partners, or not at all."""

    source: Source
    schema: InputSchema
    coding: Coding
    #: The loss that the user has set, if any.
    loss: BaseLearningLoss | None

    @property
    def needs_y(self) -> bool:
        return not isinstance(self.loss, FileLoss)

    def read(self, rows: Rows, y: Any, label: str = "y") -> Any:
        if not self.needs_y:
            if y is not None:
                raise ValueError(
                    f"The model computes its own loss, so {label} would go unused. Put what the "
                    "loss reads in X, under the names of the model's inputs."
                )
            return None
        if not is_paired(self.loss):
            return self.coding.read_for(rows, y, label)
        require_target(y)
        try:
            y = self.source.read_features(self.schema, y)
        except ValueError as error:
            raise ValueError(f"{label} holds each row's partner, as X does. {error}") from None
        check_rows(rows, y)
        return y


def split_y(readers: Mapping[str | None, Reader], y: Any, label: str) -> dict[str | None, Any]:
    """Give each output its part of `y`."""
    if None in readers:
        return {None: y}
    wanted = {str(name) for name, reader in readers.items() if reader.needs_y}
    parts = by_output(y, frames=True) or {}
    if not wanted <= parts.keys() <= readers.keys():
        raise ValueError(
            f"{label} must be a dict with the targets of {listed(sorted(wanted))}, "
            f"but it {f'has {listed(parts)}' if parts else 'is no such dict'}."
        )
    return {name: parts.get(str(name)) for name in readers}


def read_all(
    readers: Mapping[str | None, Reader], rows: Rows, y: Any, label: str = "y"
) -> dict[str | None, Any]:
    found = {}
    for name, part in split_y(readers, y, label).items():
        with about(name):
            found[name] = readers[name].read(rows, part, label)
    return found


def dataset_of(
    readers: Mapping[str | None, Reader], rows: Rows, ys: Mapping[str | None, Any]
) -> Dataset:
    """Encode what `read_all` gave. Partners join the inputs."""
    features, targets, counts = [rows], [], None
    for name, reader in readers.items():
        if is_paired(reader.loss):
            features.append(ys[name].renamed({own: partner_key(name, own) for own in rows.types}))
        elif reader.needs_y:
            with about(name):
                encoded = reader.coding.encode(ys[name], reader.source.dtype)
            targets.append(encoded.renamed({TARGET: key(TARGET, name)}))
            counts = reader.coding.counts(ys[name])
    return Dataset(side_by_side(features), side_by_side(targets), counts=counts)


def weighted(data: Dataset, sample_weight: Array | None, factors: Array | None) -> Dataset:
    """Give each row its sample weight, times the factor of its class."""
    return replace(data, sample_weight=row_weights(data.targets, sample_weight, factors))


def classes_for(name: str | None, classes: Any) -> Any:
    """Give an output's part of the argument `classes`."""
    if classes is not None and isinstance(classes, Mapping) != (name is not None):
        raise ValueError("classes must be a dict by output if y is one, and else a list of labels.")
    return classes.get(name) if isinstance(classes, Mapping) else classes


def check_names(names: Collection[str | None], given: Collection[str], parameter: str) -> None:
    if unknown := [name for name in given if name not in names]:
        known = f"the outputs to train are {listed(names)}" if None not in names else "y is no dict"
        raise ValueError(f"{parameter} has {listed(unknown)}, but {known}.")
