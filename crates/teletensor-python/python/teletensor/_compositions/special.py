"""Element-wise functions of the C library that need no series."""

import math
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.series import Operand, float_result, on_one_device
from teletensor._dispatch import implements

aten = torch.ops.aten

_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _promoted(a: Operand, b: Operand, allowed: Any) -> list[Tensor] | None:
    dtype = torch.result_type(a, b)
    return on_one_device([a, b], dtype) if dtype in allowed else None


def _at_least_f32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@implements(aten.exp2.default)
def exp2(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return x.new_full((), 2, dtype=float_result(x)).pow(x.to(float_result(x)))


@implements(aten.hypot.default)
def hypot(a: Operand, b: Operand) -> Any:
    operands = _promoted(a, b, _BITS)
    if operands is None:
        return NotImplemented
    a, b = (_at_least_f32(it).abs() for it in operands)
    large = torch.maximum(a, b)
    # The squares themselves could overflow, or vanish.
    ratio = torch.minimum(a, b) / large
    length = (large * (ratio * ratio + 1).sqrt()).masked_fill(large == 0, 0)
    return length.masked_fill((a == math.inf) | (b == math.inf), math.inf).to(operands[0].dtype)


@implements(aten.nextafter.default)
def nextafter(x: Operand, target: Operand) -> Any:
    operands = _promoted(x, target, _BITS)
    if operands is None:
        return NotImplemented
    x, target = operands
    # Floats of one sign are ordered as their bits are. Zero leaves with the target's sign.
    bits = _BITS[x.dtype]
    start = torch.where(x == 0, x.copysign(target), x).view(bits)
    is_outward = (x == 0) | ((target > x) == (x > 0))
    moved = torch.where(is_outward, start + 1, start - 1).view(x.dtype)
    return torch.where(x == target, target, moved).masked_fill(x.isnan() | target.isnan(), math.nan)


@implements(aten.frexp.Tensor)
def frexp(x: Tensor) -> Any:
    if x.dtype not in _BITS:
        return NotImplemented
    wide = _at_least_f32(x)
    info = torch.finfo(wide.dtype)
    fraction_bits = round(-math.log2(info.eps))
    half_exponent = round(-math.log2(info.tiny))
    is_subnormal = wide.abs() < info.tiny
    bits = torch.where(is_subnormal, wide / info.eps, wide).view(_BITS[wide.dtype])
    field = (bits >> fraction_bits) & (2 * half_exponent + 3)
    exponent = field - half_exponent
    mantissa = (bits - (exponent << fraction_bits)).view(wide.dtype)
    exponent = torch.where(is_subnormal, exponent - fraction_bits, exponent)
    is_kept = (wide == 0) | ~(wide.abs() < math.inf)
    return torch.where(is_kept, x, mantissa.to(x.dtype)), exponent.masked_fill(is_kept, 0).int()


def _euclid(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.abs(), b.abs()
    # The nearest remainder is at most half of the divisor, and on the whole falls by 1 + √2.
    steps = math.ceil(torch.iinfo(a.dtype).bits / math.log2(1 + math.sqrt(2))) + 2
    for _ in range(steps):
        is_done = b == 0
        divisor = b.masked_fill(is_done, 1)
        rest = a % divisor
        a, b = torch.where(is_done, a, b), torch.minimum(rest.abs(), (divisor - rest).abs())
    return a


@implements(aten.gcd.default)
def gcd(a: Operand, b: Operand) -> Any:
    operands = _promoted(a, b, _INTEGERS)
    return NotImplemented if operands is None else _euclid(*operands)


@implements(aten.lcm.default)
def lcm(a: Operand, b: Operand) -> Any:
    operands = _promoted(a, b, _INTEGERS)
    if operands is None:
        return NotImplemented
    a, b = operands
    divisor = _euclid(a, b)
    # As in C, narrow integers are multiplied as i32, and wrap only at the end.
    factor = (a // divisor.masked_fill(divisor == 0, 1)).to(torch.promote_types(a.dtype, torch.int))
    return (factor * b).abs().to(a.dtype)
