"""Order statistics, from a stable sort."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


def _can_rank(x: Tensor, dim: int) -> bool:
    return x.dtype != torch.bool and not x.is_complex() and x.reshape(x.shape or 1).size(dim) > 0


def _sort(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Sorts along `dim`, which it moves to the end. NaN is largest."""
    values, indices = x.reshape(x.shape or 1).movedim(dim, -1).contiguous().sort(stable=True)
    return values, indices


def _pick(ranked: tuple[Tensor, Tensor], rank: Tensor, x: Tensor, dim: int, keepdim: bool) -> Any:
    picked = [each.gather(-1, rank).squeeze(-1) for each in ranked]
    return tuple(each.unsqueeze(dim) if keepdim and x.dim() else each for each in picked)


@implements(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not _can_rank(x, dim) or not 1 <= k <= x.reshape(x.shape or 1).size(dim):
        return NotImplemented
    values, indices = _sort(x, dim)
    rank = indices.new_full((*values.shape[:-1], 1), k - 1)
    return _pick((values, indices), rank, x, dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if not _can_rank(x, dim):
        return NotImplemented
    values, indices = _sort(x, dim)
    size = values.size(-1)
    numbers = size - values.isnan().sum(-1, keepdim=True)
    if skips_nan:
        rank = (torch.where(numbers == 0, size, numbers) - 1) // 2
    else:
        rank = torch.where(numbers == size, (size - 1) // 2, numbers)
    return _pick((values, indices), rank, x, dim, keepdim)


def _median_of_all(skips_nan: bool, x: Tensor) -> Any:
    if x.numel() == 0 and x.is_floating_point():
        return x.new_full((), math.nan)
    found = _median(skips_nan, x.reshape(-1), 0)
    return found if found is NotImplemented else found[0]


implements(aten.median.dim)(functools.partial(_median, False))
implements(aten.nanmedian.dim)(functools.partial(_median, True))
implements(aten.median.default)(functools.partial(_median_of_all, False))
implements(aten.nanmedian.default)(functools.partial(_median_of_all, True))


@implements(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    if not _can_rank(x, dim):
        return NotImplemented
    values, indices = _sort(x, dim)
    # This is largest at the end of the longest run, and of equal runs the least value's is first.
    seen = torch.arange(values.size(-1), device=x.device) - torch.searchsorted(values, values)
    return _pick((values, indices), seen.argmax(-1, keepdim=True), x, dim, keepdim)
