"""Constants, ranges, copies and random numbers."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import Kernels, chunk_len, upcast, widest_float

_ROTATIONS = [(13, 15, 26, 6), (17, 29, 16, 24)]


def _full(dims: list[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(dims, value, dtype=dtype, device=device)


def _arange(count: int, start: float, step: float, device: torch.device) -> Tensor:
    dtype = widest_float(device) if isinstance(start, float) else torch.int64
    ramp = torch.arange(count, dtype=dtype, device=device)
    return ramp if (start, step) == (0, 1) else ramp.mul_(step).add_(start)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x.to(dtype, copy=True)
    # It saturates as `int64`, and then wraps. PyTorch leaves what does not fit to the hardware.
    x = upcast(x)
    whole = x.long().masked_fill_(x >= 2.0**63, 2**63 - 1).masked_fill_(x <= -(2.0**63), -(2**63))
    return whole.masked_fill_(x.isnan(), 0)


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _threefry(seed: int, counters: Tensor) -> tuple[Tensor, Tensor]:
    """Threefry-2x32-20, with each word's bits in an `int32`, whose sums wrap."""
    keys = [seed, seed >> 32, seed ^ seed >> 32 ^ 0x1BD11BDA]
    a = counters.int().add_(_signed(keys[0], 32))
    b = (counters >> 32).int().add_(_signed(keys[1], 32))
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a.add_(b)
            carried = _top_bits(b, rotation)
            b = torch.add(carried, b, alpha=1 << rotation, out=carried).bitwise_xor_(a)
        a.add_(_signed(keys[group % 3], 32))
        b.add_(_signed(keys[(group + 1) % 3] + group, 32))
    return a, b


def _top_bits(word: Tensor, bits: int) -> Tensor:
    return (word >> 32 - bits).bitwise_and_((1 << bits) - 1)


def _unit(word: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    return _top_bits(word, bits).to(dtype).mul_(2.0**-bits)


def _uniform(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float64:
        bits = (a.long() & 0xFFFFFFFF) << 21 | _top_bits(b, 21)
        return bits.double().mul_(2.0**-53)
    # No more bits than the dtype holds, or rounding would give 1.
    return _unit(a, {torch.bfloat16: 8, torch.float16: 11}.get(dtype, 24), torch.float32)


def _normal(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = torch.promote_types(dtype, torch.float32)
    radius = (1 - _unit(a, 24, dtype)).log_().mul_(-2).sqrt_()
    return radius.mul_(_unit(b, 24, dtype).mul_(math.tau).cos_())


def _random(
    draw: Callable[[Tensor, Tensor, torch.dtype], Tensor],
    dims: list[int],
    dtype: torch.dtype,
    seed: int,
    counter: int,
    device: torch.device,
) -> Tensor:
    out = torch.empty(dims, dtype=dtype, device=device)
    for part in torch.split(out.view(-1), chunk_len(device)):
        counters = torch.arange(len(part), device=device).add_(_signed(counter, 64))
        part.copy_(draw(*_threefry(seed, counters), dtype))
        counter += len(part)
    return out


def _concat(*arguments: Tensor | int) -> Tensor:
    *parts, dim = arguments
    return torch.cat(parts, dim)  # type: ignore[arg-type]


KERNELS: Kernels = {
    "full": _full,
    "arange": _arange,
    "cast": _cast,
    "contiguous": lambda x: x.clone(memory_format=torch.contiguous_format),
    "concat": _concat,
    "rand": partial(_random, _uniform),
    "randn": partial(_random, _normal),
}
