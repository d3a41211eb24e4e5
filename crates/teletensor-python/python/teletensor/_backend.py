"""Registers the device with PyTorch, and carries PyTorch's global settings to each session."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from teletensor import _compositions, _dispatch, _hooks, _module, _native
from teletensor._builtins import never_compile
from teletensor._schema import DEVICE_TYPE

# Those before `_dispatch` give it kernels.
_PARTS = [
    *("_transfer", "_storage", "_views", "_dispatch", "_attention", "_linear", "_autocast"),
    *("_optimizers", "_pinning", "_printing", "_generators", "_accelerator", "_factories"),
    *("_compile", "_generate", "_advice", "_libraries", "_safetensors"),
]

_PRECISION_SETTERS = [
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_fp32_precision_setter",
]

_library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


class _Guard(torch._C._acc.DeviceGuard):
    type_ = _native.GuardType(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[assignment]


class _Engine(torch._C._ImperativeEngine):
    """Runs backward on its caller's thread: the guard reports one device, so one has a worker."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


def register() -> None:
    """Makes `teletensor` a device of PyTorch, for the rest of the process."""
    # The imports take a while and name PyTorch's ops, so they come before anything is changed.
    try:
        parts = [importlib.import_module(f"teletensor.{part}") for part in _PARTS]
        _compositions.load()
    except AttributeError as error:
        raise _hooks.lacking(error.name) from error
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, _module, device_guard=_Guard())
    _native.bind()
    _native.shorten_operators()
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    torch.autograd.Variable._execution_engine = _Engine()
    # Its fused ops, and the nested tensors that it makes, exist only for the CPU and CUDA.
    torch.backends.mha.set_fastpath_enabled(False)
    for name in _PRECISION_SETTERS:
        setattr(torch._C, name, _also_for_devices(getattr(torch._C, name)))
    for part in parts:
        part.install()
    for callback in (_dispatch._run, _can_swap_data, _Engine.run_backward):
        never_compile(callback.__code__)


def apply_settings(index: int) -> None:
    """Gives a new session PyTorch's seed and matmul precision."""
    _native.set_rng_state(index, torch.initial_seed(), 0)
    _native.set_matmul_precision(index, _matmul_precision())


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Unless `.data` can cross devices, `Module.to` makes new parameters, and so unties weights."""
    # A lazy module's parameters refuse most questions.
    with torch._C.DisableTorchFunction():
        return torch._C._dispatch_keys(tensor) == torch._C._dispatch_keys(other) or all(
            each.device.type in ("cpu", "cuda", "mps", "xpu", DEVICE_TYPE)
            and each.layout == torch.strided
            and not (each.is_nested or each.is_quantized)
            for each in (tensor, other)
        )


def _matmul_precision() -> str:
    if torch._C._get_fp32_precision_getter("cuda", "matmul") != "tf32":
        return "highest"
    # `get_float32_matmul_precision` raises once a program has used both of PyTorch's interfaces.
    is_medium = torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16"
    return "medium" if is_medium else "high"


def _also_for_devices(setter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_precision(*args: Any, **kwargs: Any) -> None:
        setter(*args, **kwargs)
        for index in range(_native.device_count()):
            _native.set_matmul_precision(index, _matmul_precision())

    return set_precision
