"""`.cuda()`, `is_cuda`, and tensor types such as `torch.cuda.FloatTensor`."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from teletensor import _imports
from teletensor._builtins import Function, wrap
from teletensor._cuda_module import sees_cuda
from teletensor._devices import Device, index_of
from teletensor._factories import taking_device, translate

_TYPE_NAMES = [
    "BFloat16",
    "Bool",
    "Byte",
    "Char",
    "Double",
    "Float",
    "Half",
    "Int",
    "Long",
    "Short",
]


def _is_ours(value: Any) -> bool:
    return bool(value.device.type == "teletensor")


def _target(device: Device) -> torch.device:
    return torch.device("teletensor", index_of(translate(device)))


class _TensorType(type):
    """The class of `torch.cuda.FloatTensor` and its kin."""

    on_cpu: Any
    dtype: torch.dtype
    is_cuda = True
    is_sparse = False
    layout = torch.strided

    def __call__(cls, *args: Any, device: Device = None, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], cls):
            return args[0][...]
        if all(isinstance(each, int) for each in args) and not kwargs:
            return torch.empty(args or 0, dtype=cls.dtype, device=_target(device))
        return cls.on_cpu(*args, **kwargs).to(_target(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and _is_ours(value) and value.dtype == cls.dtype


def _cuda_type(kind: Any) -> _TensorType | None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), None)
    return kind if isinstance(kind, _TensorType) else None


def _cuda(
    self: Tensor,
    device: Device = None,
    non_blocking: bool = False,
    *,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return self.to(_target(device), non_blocking=non_blocking, memory_format=memory_format)


def _converting_types(original: Function) -> Function:
    def call(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return original(self).replace(".teletensor.", ".cuda.")
        if kind := _cuda_type(dtype):
            return self.to(self.device if _is_ours(self) else "cuda", kind.dtype)
        return original(self, dtype, *args, **kwargs)

    return call


def _setting_default_device(original: Function) -> Function:
    def call(kind: Any) -> None:
        cuda_type = _cuda_type(kind)
        original(cuda_type.on_cpu if cuda_type else kind)
        torch.set_default_device("cuda" if cuda_type else None)

    return call


def _answer_in_compiled_code(module: ModuleType) -> None:
    """Dynamo works `is_cuda` out from the device, and does not ask the tensor."""

    def is_cuda(self: Any, translator: Any) -> Any:
        if self.device is None:
            return None
        return module.VariableTracker.build(translator, _is_ours(self))

    module.TensorVariable.method_attr_is_cuda = is_cuda


def install() -> None:
    for name in _TYPE_NAMES:
        on_cpu = getattr(torch, f"{name}Tensor")
        attributes = {"__module__": "torch.cuda", "on_cpu": on_cpu, "dtype": on_cpu.dtype}
        setattr(torch.cuda, f"{name}Tensor", _TensorType(f"{name}Tensor", (), attributes))
    wrap(Tensor, "cuda", lambda _: _cuda)
    wrap(Tensor, "type", _converting_types)
    wrap(Tensor, "record_stream", lambda _: lambda self, stream: None)
    wrap(torch._C, "_set_default_tensor_type", _setting_default_device)
    wrap(torch.UntypedStorage, "__new__", taking_device(2))
    wrap(torch.UntypedStorage, "to", taking_device(1))

    is_cuda = property(lambda self: _is_ours(self) and sees_cuda(sys._getframe(1)))
    for owner in (Tensor, torch.UntypedStorage):
        setattr(owner, "is_cuda", is_cuda)  # noqa: B010
    packed: Any = torch.nn.utils.rnn.PackedSequence
    packed.is_cuda = property(lambda self: _is_ours(self.data))
    _imports.when_imported("torch._dynamo.variables.tensor", _answer_in_compiled_code)
