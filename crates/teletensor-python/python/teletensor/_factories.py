"""Wraps PyTorch's factories, for `pin_memory=True` and for a `device` that says `cuda`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from teletensor import _pinning
from teletensor._builtins import Function, wrap
from teletensor._devices import current_device

_FUNCTIONS = """
    arange bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
    sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor
    sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_FFT_FUNCTIONS = ["fftfreq", "rfftfreq"]
_METHODS = ["new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"]

_cuda_is_remote = False


def translate(device: Any) -> Any:
    """Under the runner, gives our device for one that says `cuda`. Anything else is kept."""
    if not _cuda_is_remote:
        return device
    if isinstance(device, str) and device.startswith("cuda"):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cuda":
        return torch.device(
            "teletensor", current_device() if device.index is None else device.index
        )
    return device


def _factory(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        if kwargs.get("pin_memory") is not True:
            return original(*args, **kwargs)
        tensor = original(*args, **{**kwargs, "pin_memory": False})
        return _pinning.mark(tensor) if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return call


def taking_device(position: int, keyword: str = "device") -> Callable[[Function], Function]:
    """Makes wrappers that translate one parameter, which may be given by position or by name."""

    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = translate(kwargs[keyword])
            elif len(args) > position:
                args = (*args[:position], translate(args[position]), *args[position + 1 :])
            return original(*args, **kwargs)

        return call

    return wrapper


def install() -> None:
    # This caches the functions that a default device applies to. C++ reports the unwrapped ones.
    torch.utils._device._device_constructors()
    for name in _FUNCTIONS.split():
        wrap(torch, name, _factory)
    for name in _FFT_FUNCTIONS:
        wrap(torch.fft, name, _factory)
    for name in _METHODS:
        wrap(torch.Tensor, name, _factory)


def translate_cuda() -> None:
    """Makes `cuda` mean our device wherever a tensor is made or moved."""
    global _cuda_is_remote
    _cuda_is_remote = True
    wrap(torch, "as_tensor", _factory)
    wrap(torch, "asarray", _factory)
    wrap(torch.Tensor, "new", _factory)
    wrap(torch.Tensor, "new_tensor", _factory)
    wrap(torch.Tensor, "to", taking_device(1))
    wrap(torch._C._nn, "_parse_to", taking_device(0))
    wrap(torch.utils._device.DeviceContext, "__init__", taking_device(1))
