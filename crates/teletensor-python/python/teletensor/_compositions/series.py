"""Series on the device. They are summed in f64 and rounded once, or left to the fallback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor import _native

Operand = Tensor | float


def float_result(*operands: Operand) -> torch.dtype:
    """The dtype of a function of one or two operands that takes integers as floats."""
    dtype = torch.result_type(operands[0], operands[-1])
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def on_one_device(operands: Sequence[Operand], dtype: torch.dtype) -> list[Tensor] | None:
    """Each operand as a tensor on the device. Only a number or a CPU scalar may move there."""
    tensors = [it for it in operands if isinstance(it, Tensor) and (it.dim() or not it.is_cpu)]
    if len({it.device for it in tensors}) != 1:
        return None
    device = tensors[0].device
    return [
        it.to(device, dtype)
        if isinstance(it, Tensor)
        else torch.full((), it, dtype=dtype, device=device)
        for it in operands
    ]


def has_f64(operands: Sequence[Operand]) -> bool:
    devices = [it.device.index for it in operands if isinstance(it, Tensor) and not it.is_cpu]
    return all(_native.has_f64(device) for device in devices)


def in_f64(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Makes a kernel of an element-wise function of f64 tensors."""

    @functools.wraps(function)
    def kernel(*operands: Operand) -> Any:
        dtype = float_result(*operands)
        if dtype.is_complex or not has_f64(operands):
            return NotImplemented
        wide = on_one_device(operands, torch.float64)
        return NotImplemented if wide is None else function(*wide).to(dtype)

    return kernel


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule. There are two coefficients or more, and the constant one is first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
