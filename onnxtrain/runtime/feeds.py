"""What a step is fed: arrays, tensors on a device, or rows that have yet to be gathered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxtrain.graph import Array, DType
from onnxtrain.runtime.devices import DeviceValue


@dataclass(frozen=True, eq=False)
class Gathered:
    """Stands for ``table[index]``. A compiled step reads those rows when it needs them."""

    table: Array
    index: Array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.table.take(self.index, axis=0), dtype)


Feeds: TypeAlias = Mapping[str, Array | Gathered | DeviceValue]
