"""Run graphs: devices, sessions, threads and IO binding. The only importer of onnxruntime."""

from onnxtrain.runtime.backend import Backend
from onnxtrain.runtime.devices import CPU, Device, DeviceValue
from onnxtrain.runtime.ort.session import ExecutionError, Session
from onnxtrain.runtime.state import Stateful

__all__ = ["CPU", "Backend", "Device", "DeviceValue", "ExecutionError", "Session", "Stateful"]
