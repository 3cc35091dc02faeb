"""Run graphs: devices, sessions, threads and IO binding. The only importer of onnxruntime."""

from onnxtrain.runtime.backend import Backend
from onnxtrain.runtime.devices import CPU, Device, DeviceValue
from onnxtrain.runtime.ort.session import ExecutionError, Session
from onnxtrain.runtime.ort.state import Buffers, Stateful
from onnxtrain.runtime.threads import choose_threads

__all__ = [
    "CPU",
    "Backend",
    "Buffers",
    "Device",
    "DeviceValue",
    "ExecutionError",
    "Session",
    "Stateful",
    "choose_threads",
]
