"""Bring batches of a dataset to the device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxtrain.data.tables import Dataset, row_bytes, types_of
from onnxtrain.graph import Array, Builder
from onnxtrain.runtime import Device, DeviceValue, Session
from onnxtrain.training.step import input_key

# The most bytes of data that are kept on a device. WebGPU promises no larger buffer.
_DEVICE_BUDGET = {"cuda": 2**31, "webgpu": 2**27}
# What Gather takes on each device. Anything else would be copied whole to the host for each batch.
_GATHERED = {
    "cuda": {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"},
    "webgpu": {"float16", "float32", "int32"},
}


class Loader:
    """Gives the inputs and targets of the rows asked for. Data that fits stays on a GPU."""

    def __init__(self, data: Dataset, device: Device) -> None:
        self.data = data
        self._resident: dict[str, DeviceValue] = {}
        if device.is_cpu:
            return
        types = types_of(self._from_host(slice(0, 1)))
        fits = row_bytes(types) * len(data.features) <= _DEVICE_BUDGET[device.kind]
        if fits and all(spec.dtype.name in _GATHERED[device.kind] for spec in types.values()):
            arrays = self._from_host(slice(None))
            self._resident = {name: device.upload(array) for name, array in arrays.items()}
            g = Builder()
            inputs = {name: g.input(name, a.dtype, a.shape) for name, a in arrays.items()}
            index = g.input("index", np.int32, ["rows"])
            outputs = {f"batch.{name}": g.Gather(value, index) for name, value in inputs.items()}
            self._gather = Session.compile(g, {**inputs, "index": index}, outputs, device)

    def _from_host(self, index: Array | slice) -> dict[str, Array]:
        features = self.data.features.take(index)
        return {input_key(name): x for name, x in features.items()} | self.data.target.take(index)

    def load(self, index: Array) -> Mapping[str, Array | DeviceValue]:
        """`index` has the rows of one batch, or on the CPU a row of them for each of several."""
        if self._resident:
            values = self._gather.run_on_device({**self._resident, "index": index.astype(np.int32)})
            return dict(zip(self._resident, values, strict=True))
        arrays = self._from_host(index.ravel())
        return {name: x.reshape(index.shape + x.shape[1:]) for name, x in arrays.items()}
