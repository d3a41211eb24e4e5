"""Reads an op's schema, and the arguments of a call to it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

DEVICE_TYPE = "teletensor"


def find(qualified: str) -> OpOverload | None:
    """The overload named as `add.Tensor` or `library::op`, if this release of PyTorch has it."""
    namespace, _, rest = qualified.rpartition("::")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops, namespace or "aten"), packet, None)
    return getattr(found, overload or "default", None)


def name(op: OpOverload) -> str:
    """As `aten::add.Tensor`."""
    return f"{op._schema.name}.{op._schema.overload_name}".rstrip(".")


@functools.cache
def outs(op: OpOverload) -> list[str]:
    """The names of the arguments that only receive results."""
    return [each.name for each in op._schema.arguments if each.is_out]


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return {each.name: arg for each, arg in zip(op._schema.arguments, args, strict=False)} | {
        **kwargs
    }


def tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among arguments or results, with those in lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors(value)


def device_of(args: Iterable[Any], kwargs: Mapping[str, Any]) -> torch.device:
    """The device of ours that brought a call here."""
    named = kwargs.get("device")
    if named is not None and named.type == DEVICE_TYPE:
        return torch.device(DEVICE_TYPE, named.index or 0)
    for tensor in tensors((*args, *kwargs.values())):
        if tensor.device.type == DEVICE_TYPE:
            return tensor.device
    return torch.device(DEVICE_TYPE, 0)


def check_devices(device: torch.device, operands: Iterable[Tensor]) -> None:
    """Raises PyTorch's error unless each operand is on `device`, or is a scalar on the CPU."""
    for tensor in operands:
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            raise mixed_devices(device, tensor.device)


def mixed_devices(first: torch.device, second: torch.device) -> RuntimeError:
    # Libraries match on these words, so they are the same as for any other device.
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}!"
    )
