"""Points `torch.cuda` at `torch.teletensor`."""

import dataclasses
import functools
import inspect
import sys
from types import FrameType
from typing import Any, NoReturn

import torch

from teletensor import _devices, _module, _streams
from teletensor._builtins import Function, wrap
from teletensor._devices import Device
from teletensor._factories import taking_device, translate

# Programs take a major of 8 to mean bf16, and higher ones to mean fp8.
_CAPABILITY = (8, 0)

# Dynamo evaluates a compiled program's questions for it, and AMP disables itself without CUDA.
_ASKING_FOR_THE_PROGRAM = ("torch._dynamo.variables.", "torch.cuda.amp.")
_WITH_CUDA_CODE = ("torch.", "bitsandbytes.", "kernels.")


def sees_cuda(caller: FrameType) -> bool:
    """PyTorch knows the device by its own name. Told of CUDA, it would call into the driver."""
    name = f"{caller.f_globals.get('__name__')}."
    return not name.startswith(_WITH_CUDA_CODE) or name.startswith(_ASKING_FOR_THE_PROGRAM)


def is_available() -> bool:
    return sees_cuda(sys._getframe(1))


def is_initialized() -> bool:
    return sees_cuda(sys._getframe(1)) and _module.is_initialized()


@dataclasses.dataclass(frozen=True)
class DeviceProperties(_module.DeviceProperties):
    major: int = _CAPABILITY[0]
    minor: int = _CAPABILITY[1]
    multi_processor_count: int = 1
    is_integrated: bool = False


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties(**vars(_module.get_device_properties(device)))


def get_device_capability(device: Device = None) -> tuple[int, int]:
    return _CAPABILITY


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    free, total = _module.mem_get_info(device)
    return (
        f"{_module.get_device_name(device)}: {_module.memory_allocated(device):,} bytes allocated, "
        f"{_module.max_memory_allocated(device):,} at the peak; {free:,} of {total:,} free"
    )


def _refuse_cuda(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "this call needs a real CUDA device, and here `cuda` is a Teletensor device: pass a "
        "tensor's `.device` in the place of `cuda`, or leave out what only CUDA has"
    )


def _translating(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        named = {name: translate(value) for name, value in kwargs.items()}
        return function(*map(translate, args), **named)

    return call


def _replace(name: str, value: object) -> None:
    """Replaces a name of `torch.cuda`, and of the submodule that it is from."""
    original = getattr(torch.cuda, name)
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
        if vars(module).get(name) is original:
            setattr(module, name, value)


def install() -> None:
    functions: dict[str, Function] = {
        **{
            name: function
            for name, function in inspect.getmembers(_module, inspect.isfunction)
            if name in torch.cuda.__all__
        },
        "get_device_properties": get_device_properties,
        "get_device_capability": get_device_capability,
        "memory_summary": memory_summary,
        "memory_cached": _module.memory_reserved,
        "max_memory_cached": _module.max_memory_reserved,
        "reset_max_memory_cached": _module.reset_peak_memory_stats,
        "ipc_collect": _module.empty_cache,
        # The server sets the limit.
        "set_per_process_memory_fraction": lambda fraction, device=None: None,
        "is_current_stream_capturing": lambda: False,
        "is_tf32_supported": lambda: True,
    }
    for name, function in functions.items():
        _replace(name, _translating(function))
    _replace("is_available", is_available)
    _replace("is_initialized", is_initialized)

    for name in ("Event", "Stream", "device", "device_of"):
        _replace(name, getattr(_module, name))
    wrap(_streams.Stream, "__new__", taking_device(1))
    wrap(_devices.device, "__init__", taking_device(1))

    # C++ calls this before it first uses CUDA, so whatever is not translated ends here.
    _replace("_lazy_init", _refuse_cuda)
    for kind in (torch.cuda.CUDAGraph, torch.cuda.graph):
        kind.__new__ = _refuse_cuda  # type: ignore[method-assign]

    # These only speak to NVIDIA's profilers.
    vars(torch.cuda.profiler).update(start=lambda: None, stop=lambda: None)
    vars(torch.cuda.nvtx).update(
        mark=lambda msg: None,
        range_push=lambda msg: 0,
        range_pop=lambda: 0,
        range_start=lambda msg: 0,
        range_end=lambda range_id: None,
    )
