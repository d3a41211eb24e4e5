"""Running products, extremes and log-sums, each in a logarithmic number of steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten

Combine = Callable[[Tensor, Tensor], Tensor]


def _scan(combine: Combine, x: Tensor, dim: int) -> Tensor:
    size = x.reshape(x.shape or 1).size(dim)
    if size <= 1 or x.numel() == 0:
        return x.clone()
    reach = 1
    while reach < size:
        joined = combine(x.narrow(dim, 0, size - reach), x.narrow(dim, reach, size - reach))
        x = torch.cat([x.narrow(dim, 0, reach), joined], dim)
        reach *= 2
    return x


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@implements(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return _scan(torch.mul, _widened(x.to(dtype)), dim).to(dtype)


@implements(aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return _scan(torch.logaddexp, _widened(x), dim).to(x.dtype)


def _running_extreme(
    combine: Combine, x: Tensor, values: Tensor, indices: Tensor, dim: int
) -> None:
    values.copy_(_scan(combine, x, dim))
    is_latest = ((x == values) | x.isnan()).movedim(dim, -1)
    places = torch.arange(x.size(dim), device=x.device) * is_latest
    indices.copy_(_scan(torch.maximum, places, -1).movedim(-1, dim))


implements(aten._cummax_helper.default)(functools.partial(_running_extreme, torch.maximum))
implements(aten._cummin_helper.default)(functools.partial(_running_extreme, torch.minimum))
