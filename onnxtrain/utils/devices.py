"""Convert between device names, onnxruntime's devices and its execution providers."""

import re

import numpy as np
from numpy.typing import ArrayLike

from onnxtrain.runtime import CPU, Device, DeviceValue
from onnxtrain.runtime.devices import PROVIDERS, NativeDevice


def _parse(device: str | NativeDevice) -> Device:
    return Device.parse(re.sub("(?i)^gpu", "cuda", device) if isinstance(device, str) else device)


def get_ort_device(device: str | NativeDevice) -> NativeDevice:
    """onnxruntime's description of a device, which need not be present.

    Parameters
    ----------
    device : str or OrtDevice
        ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"webgpu"``. ``"gpu"`` stands for ``"cuda"``.

    Returns
    -------
    onnxruntime.capi._pybind_state.OrtDevice
    """
    return _parse(device).to_native()


def get_ort_device_type(device: str | NativeDevice) -> int:
    """onnxruntime's number for a kind of device.

    Parameters
    ----------
    device : str or OrtDevice

    Returns
    -------
    int
        ``OrtDevice.cpu()``, or ``OrtDevice.cuda()``, which onnxruntime uses for every GPU.
    """
    return int(get_ort_device(device).device_type())


def ort_device_to_string(device: str | NativeDevice) -> str:
    """The name of a device, as the estimators' ``device`` takes it.

    Parameters
    ----------
    device : OrtDevice or str

    Returns
    -------
    str
        ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"webgpu"``.
    """
    return str(_parse(device))


def device_to_providers(device: str | NativeDevice) -> list[str]:
    """The execution providers for a device, in order of preference.

    Parameters
    ----------
    device : str or OrtDevice
        A provider's name does not tell which GPU: give a session that as its option ``device_id``.

    Returns
    -------
    list of str
        The device's own provider, then the CPU's for the nodes that it cannot run.
    """
    return list(dict.fromkeys([_parse(device).provider, CPU.provider]))


def provider_to_device(provider_name: str) -> str:
    """The name of the device that an execution provider runs on.

    Parameters
    ----------
    provider_name : str
        Such as ``"CUDAExecutionProvider"``.

    Returns
    -------
    str
        ``"cpu"``, ``"cuda"`` or ``"webgpu"``.
    """
    devices = {provider: kind for kind, provider in PROVIDERS.items()}
    if provider_name not in devices:
        raise ValueError(f"Unknown provider {provider_name!r}: expected one of {list(devices)}.")
    return devices[provider_name]


def numpy_to_ort_value(arr: ArrayLike, device: str | NativeDevice | None = None) -> DeviceValue:
    """An array as an OrtValue in a device's memory.

    Parameters
    ----------
    arr : ndarray
        It is copied, on the CPU too, so an update of the result in place leaves it alone.
    device : str or OrtDevice, default=None
        None is the CPU.

    Returns
    -------
    onnxruntime.OrtValue
    """
    array = np.asarray(arr)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"An OrtValue is made from numbers or booleans, not from {array.dtype}.")
    return (CPU if device is None else _parse(device)).copy(array)
