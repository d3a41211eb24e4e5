"""Makes `cuda` mean the device, in this process and in those that it starts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import teletensor
from teletensor import _children, _cuda_module, _cuda_packages, _cuda_tensors
from teletensor._builtins import Function, wrap
from teletensor._factories import taking_device, translate, translate_cuda


def install() -> None:
    _cuda_packages.hide()
    teletensor.connect()
    translate_cuda()
    _cuda_module.install()
    _cuda_tensors.install()
    _translate_autocast()
    wrap(torch.Generator, "__new__", taking_device(1))
    for module in (torch.accelerator, torch.accelerator.memory):
        wrap(module, "_get_device_index", taking_device(0))
    torch.serialization.register_package(19, _tag_as_cuda, _restore_from_cuda)
    _keep_to_one_process()
    _children.follow(install)


def _translate_autocast() -> None:
    """`torch.autocast` keeps its state through these, which mean CUDA if they name no device."""
    wrap(torch, "is_autocast_enabled", _taking_device_type(0))
    wrap(torch, "set_autocast_enabled", _taking_device_type(1))
    wrap(torch, "get_autocast_dtype", _taking_device_type(None))
    wrap(torch, "set_autocast_dtype", _taking_device_type(None))
    wrap(torch, "get_autocast_gpu_dtype", lambda _: lambda: torch.get_autocast_dtype("cuda"))

    amp: Any = torch.amp.autocast_mode
    cast = amp._cast
    amp._cast = lambda value, device_type, dtype: cast(value, _our_type(device_type), dtype)

    scaler: Any = torch.amp.GradScaler
    init_scaler = scaler.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        init_scaler(self, *args, **kwargs)
        self._device = _our_type(self._device)

    scaler.__init__ = init


def _our_type(device_type: Any) -> Any:
    is_cuda = isinstance(device_type, str) and device_type.partition(":")[0] == "cuda"
    return "teletensor" if is_cuda else device_type


def _taking_device_type(count_without: int | None) -> Callable[[Function], Function]:
    """For a function whose first parameter is left out when it gets `count_without` arguments."""

    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) + len(kwargs) == count_without:
                args = ("cuda", *args)
            named = {name: _our_type(value) for name, value in kwargs.items()}
            return original(*map(_our_type, args), **named)

        return call

    return wrapper


def _tag_as_cuda(storage: Any) -> str | None:
    """So that a checkpoint loads on a real GPU, with no Teletensor there."""
    return f"cuda:{storage.device.index}" if storage.device.type == "teletensor" else None


def _restore_from_cuda(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    restore: Function = torch.serialization.default_restore_location
    return restore(storage, str(translate(location)))


def _keep_to_one_process() -> None:
    """NCCL and DataParallel's scatter are CUDA code. DataParallel runs as it does on one GPU."""

    def init(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        torch.nn.Module.__init__(self)
        self.src_device_obj = torch.device(translate(device_ids[0] if device_ids else "cuda"))
        self.output_device = self.src_device_obj.index
        self.device_ids = [self.output_device]
        self.dim = dim
        self.module = module.to(self.src_device_obj)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        device = self.src_device_obj
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
        return self.module(*args, **kwargs)

    parallel: Any = torch.nn.DataParallel
    parallel.__init__, parallel.forward = init, forward
    if torch.distributed.is_available():
        for module in (torch.distributed, torch.distributed.distributed_c10d):
            vars(module)["is_nccl_available"] = lambda: False
