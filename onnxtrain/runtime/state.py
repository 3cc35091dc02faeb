"""Run a graph again and again on its own results, which never leave the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxtrain.graph import Array, Arrays
from onnxtrain.runtime.backup import Backup
from onnxtrain.runtime.devices import Device, DeviceValue
from onnxtrain.runtime.feeds import Feeds, Gathered
from onnxtrain.runtime.ort.session import Session, bind_inputs


def next_name(name: str) -> str:
    """Name the output that holds the next value of the state input `name`."""
    return f"next.{name}"


@dataclass(eq=False)
class Buffers:
    """One set of tensors in a device's memory."""

    values: dict[str, DeviceValue]
    #: On the CPU, the same memory as arrays. Elsewhere, nothing.
    views: dict[str, Array]

    def read(self, name: str) -> Array:
        """Bring a tensor to the host. On the CPU the result is the buffer itself."""
        return self.views[name] if self.views else self.values[name].numpy()

    def write(self, name: str, array: Array) -> None:
        if self.views:
            self.views[name][...] = array
        else:
            self.values[name].update_inplace(array)


@dataclass(frozen=True, eq=False)
class Resident(Arrays):
    """Some tensors of `buffers`, which come to the host only when they are looked up."""

    buffers: Buffers
    #: Each name in this mapping, with the name of its buffer.
    names: Mapping[str, str]

    def __getitem__(self, name: str) -> Array:
        return self.buffers.read(self.names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def as_feeds(tensors: Arrays) -> Mapping[str, Array | DeviceValue]:
    """Prepare tensors for a session, and leave those that are `Resident` on their device."""
    if not isinstance(tensors, Resident):
        return tensors
    return {name: tensors.buffers.values[key] for name, key in tensors.names.items()}


class Stateful:
    """Named tensors that each run of a session replaces by its `next_name` outputs.

    Sets of buffers take turns, because onnxruntime corrupts one that is both input and output.
    """

    def __init__(self, state: dict[str, Array], device: Device) -> None:
        """On the CPU, the arrays of `state` become the buffers. They must be contiguous."""
        self.device = device
        self._types = {name: (array.shape, array.dtype) for name, array in state.items()}
        self.current = self._allocate(state)
        #: A set that runs leave alone, so that an earlier state can be kept without a copy.
        self.pinned: Buffers | None = None
        self._sets, self._backup = [self.current], Backup()
        # A binding must not keep the session of a dropped program, and all its memory, alive.
        self._bindings = WeakKeyDictionary[object, dict[tuple[Buffers, Buffers], Any]]()

    def _allocate(self, arrays: dict[str, Array]) -> Buffers:
        values = {name: self.device.upload(array) for name, array in arrays.items()}
        return Buffers(values, arrays if self.device.is_cpu else {})

    def spare(self) -> Buffers:
        """Give a set into which the next state can be written."""
        for buffers in self._sets:
            if buffers is not self.current and buffers is not self.pinned:
                return buffers
        self._sets.append(self._allocate({k: np.empty(*spec) for k, spec in self._types.items()}))
        return self._sets[-1]

    def in_place(self) -> Arrays:
        """Give the arrays on the CPU, to be overwritten. A pin on them gets a copy instead."""
        if (pinned := self.pinned) is self.current:
            # Earlier states read through the pinned object, so it is that which must move.
            copy = self._allocate(self._backup.copy(pinned.views))
            self.current = Buffers(pinned.values, pinned.views)
            pinned.values, pinned.views = copy.values, copy.views
            self.pinned, self._sets = None, [self.current]
            self._bindings.clear()
        return self.current.views

    def run(self, session: Session, feeds: Feeds) -> None:
        """Advance the state. If the run fails or is interrupted, the state stays as it was."""
        target = self.spare()
        bindings = self._bindings.setdefault(session.native, {})
        if (binding := bindings.get((self.current, target))) is None:
            binding = session.binding()
            bind_inputs(binding, self.current.values)
            for name, value in target.values.items():
                binding.bind_ortvalue_output(next_name(name), value)
            bindings[self.current, target] = binding
        elif not self.device.is_cpu:
            # A tensor that a node on the host reads is copied there when bound, and goes stale.
            bind_inputs(binding, self.current.values)
        taken = {k: np.asarray(x) if isinstance(x, Gathered) else x for k, x in feeds.items()}
        bind_inputs(binding, taken)
        session.run_bound(binding)
        self.current = target
