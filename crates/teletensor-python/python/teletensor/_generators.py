"""`torch.Generator("teletensor")`: a CPU generator, from which each random op takes one seed."""

import copy
import functools
from types import ModuleType
from typing import Any

import torch
from torch._C import Generator as _Builtin

from teletensor._builtins import never_compile
from teletensor._devices import Device, index_of
from teletensor._imports import when_imported
from teletensor._schema import DEVICE_TYPE


class _StandsForBuiltin(type(_Builtin)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        if cls is Generator:
            return isinstance(instance, _Builtin)
        return bool(super().__instancecheck__(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls is Generator:
            return issubclass(subclass, _Builtin)
        return bool(super().__subclasscheck__(subclass))


class Generator(_Builtin, metaclass=_StandsForBuiltin):
    """Takes the place of PyTorch's class, which cannot be changed. Other devices still get that."""

    _device: torch.device

    def __new__(cls, device: Device = "cpu") -> Any:
        named = torch.device("cpu" if device is None else device)
        is_ours = named.type == DEVICE_TYPE
        if cls is Generator and not is_ours:
            return _Builtin(named)
        generator = _Builtin.__new__(cls, "cpu" if is_ours else named)  # type: ignore[call-arg]
        generator._device = torch.device(DEVICE_TYPE, index_of(named)) if is_ours else named
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def __reduce__(self) -> Any:
        return type(self), (self._device,), super().__reduce__()[2]

    def clone_state(self) -> _Builtin:
        return copy.copy(self)


def install() -> None:
    torch.Generator = Generator  # type: ignore[misc]
    never_compile(Generator.__new__.__code__)
    when_imported("torch._dynamo.variables.builder", _keep_out_of_graphs)


def _keep_out_of_graphs(builder: ModuleType) -> None:
    """Dynamo runs a generator's ops eagerly, but knows a generator only by its exact type."""
    original = builder.VariableBuilder._wrap

    @functools.wraps(original)
    def wrap(self: Any, value: object) -> Any:
        return self.wrap_user_defined(value) if type(value) is Generator else original(self, value)

    builder.VariableBuilder._wrap = wrap
