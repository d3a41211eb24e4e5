"""Which device a call means: the one that it names, or else its thread's current one."""

import threading

import torch

from teletensor import _native
from teletensor._schema import DEVICE_TYPE

Device = torch.device | str | int | None


class _Current(threading.local):
    index = 0


_current = _Current()


def index_of(device: Device) -> int:
    """The index of a device that is connected."""
    if isinstance(device, str | torch.device):
        named = torch.device(device)
        if named.type != DEVICE_TYPE:
            raise ValueError(f"expected a {DEVICE_TYPE} device, but got {named}")
        device = named.index
    if device is None:
        return _current.index
    if not 0 <= device < _native.device_count():
        raise ValueError(
            f"there is no {DEVICE_TYPE}:{device}, as {_native.device_count()} are connected: "
            "teletensor.connect adds one"
        )
    return device


def current_device() -> int:
    """The device that `torch.teletensor`'s functions mean when they are given none."""
    return _current.index


def set_device(device: Device) -> None:
    """Sets this thread's current device. A negative index changes nothing.

    PyTorch does not ask for it when it places a tensor: there, `"teletensor"` is always index 0.
    """
    if not (isinstance(device, int) and device < 0):
        _current.index = index_of(device)


class device:
    """A context in which `device` is current."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._device)

    def __exit__(self, *_: object) -> None:
        set_device(self._previous)


class device_of(device):
    """A context in which a tensor's or a storage's device is current, if it is one of ours."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == DEVICE_TYPE else -1)
