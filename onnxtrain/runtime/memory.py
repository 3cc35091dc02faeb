"""Tensors that a caller holds in a device's memory."""

import functools
from typing import TypeAlias

import numpy as np
import onnxruntime as ort

from onnxtrain.graph import Array, Builder, DType, Value
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.runtime.devices import Device, DeviceValue
from onnxtrain.runtime.ort.session import Session

Tensor: TypeAlias = Array | DeviceValue


def is_device_value(tensor: object) -> bool:
    return isinstance(tensor, ort.OrtValue)


def dtype_of(tensor: Tensor) -> DType:
    return to_dtype(tensor.element_type()) if isinstance(tensor, ort.OrtValue) else tensor.dtype


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape()) if isinstance(tensor, ort.OrtValue) else np.shape(tensor)


def input_like(g: Builder, name: str, tensor: Tensor) -> Value:
    """Make a graph input with the dtype and shape of `tensor`."""
    return g.input(name, dtype_of(tensor), shape_of(tensor))


def as_feed(tensor: object, label: str, dtype: DType | None = None) -> Tensor:
    """Pass an OrtValue on, or else copy to a private array. Either has any `dtype` given."""
    if isinstance(tensor, ort.OrtValue):
        if dtype is not None and dtype_of(tensor) != dtype:
            raise TypeError(f"{label} must be {dtype}, but is an OrtValue of {dtype_of(tensor)}.")
        return tensor
    array = np.asarray(tensor)
    if dtype is not None and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{label} must be {dtype}, but is {array.dtype}.")
    return np.array(array, dtype, order="C")


def overwrite(target: DeviceValue, source: DeviceValue, device: Device) -> None:
    """Copy `source` into the memory of `target`, without leaving `device`."""
    session = _copier(device, dtype_of(source))
    binding = session.native.io_binding()
    binding.bind_ortvalue_input("source", source)
    binding.bind_ortvalue_output("target", target)
    session.run_bound(binding)


@functools.cache
def _copier(device: Device, dtype: DType) -> Session:
    # In older builds of onnxruntime, OrtValue.update_inplace takes only arrays on the host.
    g = Builder()
    source = g.input("source", dtype, None)
    return Session.compile(g, {"source": source}, {"target": source}, device)
