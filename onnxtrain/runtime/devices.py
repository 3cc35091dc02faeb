"""The devices that graphs run on, and their memory."""

import functools
import importlib.metadata
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from onnxtrain.errors import DeviceError, shortened
from onnxtrain.graph import Array, Builder, DType, to_model
from onnxtrain.graph.schemas import type_name
from onnxtrain.runtime.messages import cause_of

#: A tensor in a device's memory.
DeviceValue: TypeAlias = ort.OrtValue
#: onnxruntime's own description of a device.
NativeDevice: TypeAlias = native.OrtDevice

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_INSTALL = {
    "cuda": "It needs an NVIDIA GPU with its driver, and: "
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'",
    "webgpu": "It needs a GPU driver (on Linux also libvulkan1), and: "
    "pip install onnxruntime-ep-webgpu",
}
_NVIDIA = 0x10DE
# For each kind of GPU, the process that started its driver.
_started_by: dict[str, int] = {}


@dataclass(frozen=True)
class Device:
    """Where tensors are kept and graphs are run."""

    kind: str = "cpu"
    index: int = 0

    @classmethod
    def parse(cls, name: object) -> "Device":
        """Find the device with this name, or that onnxruntime describes by this `NativeDevice`."""
        if isinstance(name, native.OrtDevice):
            return cls._from_native(name)
        if (text := str(name).lower()) == "cpu":  # Each call of predict comes here.
            return CPU
        match = re.fullmatch(r"(webgpu)|(cuda)(?::(\d+))?", text)
        if match is None:
            given = shortened(repr(name), 100)
            raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'webgpu', not {given}.")
        return cls(match[1] or match[2], int(match[3] or 0))

    @classmethod
    def _from_native(cls, device: NativeDevice) -> Self:
        if device.device_type() == native.OrtDevice.cpu():
            return cls()
        # Both kinds of GPU have one device type. Builds without vendors have no WebGPU.
        vendor = device.vendor_id() if hasattr(device, "vendor_id") else _NVIDIA
        if device.device_type() != native.OrtDevice.cuda() or vendor not in (0, _NVIDIA):
            raise ValueError("The OrtDevice is neither the CPU, nor a CUDA or WebGPU device.")
        return cls("cuda", device.device_id()) if vendor else cls("webgpu")

    def to_native(self) -> NativeDevice:
        if self.kind == "webgpu" and not hasattr(native.OrtDevice, "webgpu"):
            raise self.unusable("this version of onnxruntime is too old")
        return ort.OrtDevice.make(self.kind, self.index)._get_c_device()

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def provider(self) -> str:
        return PROVIDERS[self.kind]

    def unusable(self, reason: object) -> DeviceError:
        cause = cause_of(reason)
        if self.kind == "cuda" and all(map(_is_installed, ("onnxruntime", "onnxruntime-gpu"))):
            cause += (
                ". Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each "
                "other's files"
            )
        return DeviceError(f"Device '{self}' cannot be used: {cause}. {_INSTALL[self.kind]}")

    def require(self, dtypes: Iterable[DType] = ()) -> None:
        """Raise DeviceError if this device is not installed, or cannot compute in `dtypes`."""
        if self.kind in _started_by and _started_by[self.kind] != os.getpid():
            raise DeviceError(
                f"Device '{self}' cannot be used in a process forked from one that used it. "
                "Start the process by multiprocessing's 'spawn' method, or use device='cpu'."
            )
        if self.kind == "cuda":
            if self.provider not in ort.get_available_providers():
                raise self.unusable("this build of onnxruntime has no CUDA support")
            _preload_cuda()
            _started_by[self.kind] = os.getpid()
        elif self.kind == "webgpu":
            _webgpu_adapter()
            _started_by[self.kind] = os.getpid()
            # onnxruntime would run every node on the CPU without a word.
            if any(dtype == np.float64 for dtype in dtypes):
                raise DeviceError(
                    f"Device '{self}' cannot compute in float64. Use float32 (dtype='float32' in "
                    "an estimator), or another device."
                )

    def configure(self, options: ort.SessionOptions) -> list[Any] | None:
        """Set `options` up for this device, and return the providers to open a session with."""
        self.require()
        if self.kind == "webgpu":
            options.add_provider_for_devices([_webgpu_adapter()], {})
            return None
        if self.is_cpu:
            return [self.provider]
        # TF32 keeps only 10 bits, and results would no longer follow the CPU's.
        return [(self.provider, {"device_id": self.index, "use_tf32": 0}), PROVIDERS["cpu"]]

    def has_kernel(self, op_type: str, dtype: DType, opset: int) -> bool:
        """Tell whether one of the operators that have a substitute is sure to run here as it is."""
        if self.kind != "webgpu":
            # onnxruntime is not asked: listing its kernels crashes a GPU build that finds no CUDA.
            return dtype == np.float32 or op_type in ("LogSoftmax", "Sign")
        return any(
            first <= opset <= last and type_name(dtype) in types
            for first, last, types in _webgpu_kernels().get(op_type, ())
        )

    def empty(self, shape: Sequence[int], dtype: DType) -> DeviceValue:
        return self.copy(np.zeros(shape, dtype))

    def copy(self, array: Array) -> DeviceValue:
        """Copy `array` to memory of this device that onnxruntime owns, as users' tensors need.

        What ``numpy()`` returns on the CPU is a view, and does not keep a shared array alive.
        """
        if not self.is_cpu:
            return self.upload(array)
        value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
        value.update_inplace(np.asarray(array, array.dtype.type, order="C"))
        return value

    def upload(self, array: Array) -> DeviceValue:
        """Put `array` on this device. On the CPU it shares the memory of a contiguous array."""
        array = np.asarray(array, order="C")
        if self.is_cpu:
            return ort.OrtValue.ortvalue_from_numpy(array)
        self.require()
        try:
            return ort.OrtValue.ortvalue_from_numpy(array, self.kind, self.index)
        except Exception as error:  # onnxruntime's errors have no common base class.
            raise self.unusable(error) from error


CPU = Device()


def _is_installed(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))


@functools.cache
def _webgpu_adapter() -> Any:
    device = Device("webgpu")
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise device.unusable("its onnxruntime plugin is not installed") from None

    def adapters() -> list[Any]:
        return [found for found in ort.get_ep_devices() if found.ep_name == device.provider]

    try:
        if not adapters():
            ort.register_execution_provider_library("onnxtrain_webgpu", plugin.get_library_path())
    except Exception as error:
        raise device.unusable(error) from error
    if not adapters():
        raise device.unusable("no adapter was found")
    # With no driver, opening a session raises, whereas making a tensor aborts the process.
    g, options = Builder(), ort.SessionOptions()
    x = g.input("x", np.float32, [1])
    model = to_model(g, {"x": x}, {"y": x + 1}).SerializeToString()
    options.log_severity_level = 4
    try:
        options.add_provider_for_devices(adapters()[:1], {})
        ort.InferenceSession(model, options, enable_fallback=0)
    except Exception as error:
        raise device.unusable(error) from error
    return adapters()[0]


@functools.cache
def _preload_cuda() -> None:
    """Find the CUDA libraries that pip installed, on builds that know how."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


@functools.cache
def _webgpu_kernels() -> dict[str, list[tuple[int, int, list[str]]]]:
    _webgpu_adapter()
    kernels: dict[str, list[tuple[int, int, list[str]]]] = {}
    for definition in native.get_registered_ep_kernel_defs(PROVIDERS["webgpu"]):
        if not definition.domain:
            types = [name for names in definition.type_constraints.values() for name in names]
            first, last = definition.version_range
            kernels.setdefault(definition.op_name, []).append((first, last, types))
    return kernels
