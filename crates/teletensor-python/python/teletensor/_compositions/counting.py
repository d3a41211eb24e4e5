"""Ops whose result's size depends on values. Each counts on the device, reads once, and fills."""

import math
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.assertions import provided
from teletensor._dispatch import implements

aten = torch.ops.aten

# Sorting slices takes a sort for each of their elements.
_MOST_SORT_KEYS = 64


@implements(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    mask = x if x.dtype == torch.bool else x != 0
    count = int(mask.sum()) if x.numel() else 0
    if count == 0 or x.dim() == 0:
        return x.new_empty((count, x.dim()), dtype=torch.int64)
    return torch.nonzero_static(mask, size=count)


@implements(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or mask.device != x.device:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    return x.reshape(-1).index_select(0, nonzero(mask.reshape(-1)).view(-1))


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each run of equal rows the first, of each row its run, and the runs' lengths."""
    starts_run = rows.new_ones(len(rows), dtype=torch.bool)
    differs = rows[1:] != rows[:-1]
    starts_run[1:] = differs.flatten(1).any(1) if rows.dim() > 1 else differs
    starts = nonzero(starts_run).view(-1)
    lengths = starts.diff(append=starts.new_full((min(len(rows), 1),), len(rows)))
    return rows.index_select(0, starts), starts_run.cumsum(0) - 1, lengths


def _asked(found: tuple[Tensor, Tensor, Tensor], inverse: bool, counts: bool) -> Any:
    values, runs, lengths = found
    return values, runs if inverse else runs.new_empty(0), lengths if counts else runs.new_empty(0)


def _sorted_runs(rows: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, runs, lengths = _runs(rows.index_select(0, order))
    return values, torch.empty_like(runs).scatter_(0, order, runs), lengths


@implements(aten._unique2.default)
def unique(x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    if x.is_complex():
        return NotImplemented
    flat = x.reshape(-1)
    values, runs, lengths = _sorted_runs(flat, flat.argsort(stable=True))
    return _asked((values, runs.view(x.shape), lengths), inverse, counts)


@implements(aten._unique.default)
def unique_without_counts(x: Tensor, sorted: bool = True, inverse: bool = False) -> Any:
    return aten._unique2(x, sorted, inverse)[:2]


@implements(aten.unique_dim.default)
def unique_dim(
    x: Tensor, dim: int, sorted: bool = True, inverse: bool = False, counts: bool = False
) -> Any:
    if x.dim() == 0 or x.numel() == 0 or x.numel() // x.size(dim) > _MOST_SORT_KEYS:
        return NotImplemented
    rows = x.movedim(dim, 0)
    order = torch.arange(len(rows), device=x.device)
    for keys in reversed(rows.reshape(len(rows), -1).unbind(1)):
        order = order[keys[order].argsort(stable=True)]
    values, runs, lengths = _sorted_runs(rows, order)
    return values.movedim(0, dim), runs, lengths


@implements(aten.unique_dim_consecutive.default)
def unique_dim_consecutive(x: Tensor, dim: int, inverse: bool = False, counts: bool = False) -> Any:
    if x.dim() == 0 or x.numel() == 0:
        return NotImplemented
    values, runs, lengths = _runs(x.movedim(dim, 0))
    return values.movedim(0, dim), runs, lengths


@implements(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None and not (dim == 0 and x.dim() == 1):
        return unique_dim_consecutive(x, dim)
    values, runs, lengths = _runs(x.reshape(-1))
    return _asked((values, runs.view(x.shape), lengths), inverse, counts)


@implements(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    is_integer = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    if x.dim() != 1 or not is_integer or minlength < 0:
        return NotImplemented
    if weights is not None and weights.shape != x.shape:
        return NotImplemented
    if x.numel() == 0:
        return x.new_zeros(minlength, dtype=torch.int64)
    least, most = torch.stack([x.min(), x.max()]).tolist()
    if least < 0:
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, x.long(), weights)


@implements(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if repeats.numel() == 0:
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    size = output_size
    if size is None:
        size, least = torch.stack([ends[-1], repeats.min().long()]).tolist()
        if least < 0:
            return NotImplemented
    places = torch.arange(size, device=repeats.device)
    sources = torch.searchsorted(ends, places, right=True).to(repeats.dtype)
    if output_size is None:
        return sources
    return provided((repeats >= 0) & (ends[-1] == size), sources)


@implements(aten.histc.default)
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    # As on CUDA, integers count too: transformers routes tokens to experts with them.
    if x.is_complex() or x.dtype == torch.bool or bins < 1:
        return NotImplemented
    flat = x.reshape(-1).to(torch.promote_types(x.dtype, torch.float32))
    if low == high and x.numel():
        low, high = torch.stack([flat.min(), flat.max()]).tolist()
    if low == high:
        low, high = low - 1, high + 1
    if not (low < high and math.isfinite(high - low)):
        return NotImplemented
    inside = (flat >= low) & (flat <= high)
    places = torch.where(inside, (flat - low) * bins / (high - low), 0).long().clamp(0, bins - 1)
    return places.new_zeros(bins).index_add_(0, places, inside.long()).to(x.dtype)
