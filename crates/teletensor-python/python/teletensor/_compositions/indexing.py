"""Indexing by masks and by tensors on the CPU, and other reads and writes by index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten

Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _as_device_integers(x: Tensor, indices: Indices) -> Indices | None:
    """The same indices as a native kernel takes them. None if they are wrong."""
    places: list[Tensor | None] = []
    for index in indices:
        if index is None:
            places.append(None)
        elif index.device != x.device and not index.is_cpu:
            return None
        elif not _is_mask(index):
            places.append(index.to(x.device))
        elif index.dim() and index.shape == x.shape[len(places) : len(places) + index.dim()]:
            places += index.nonzero().to(x.device).unbind(1)
        else:
            return None
    return places


def _needs_conversion(x: Tensor, indices: Indices) -> bool:
    return any(each is not None and (each.is_cpu or _is_mask(each)) for each in indices)


@implements(aten.index.Tensor)
def index(x: Tensor, indices: Indices) -> Any:
    if x.is_cpu or not _needs_conversion(x, indices):
        return NotImplemented
    places = _as_device_integers(x, indices)
    return NotImplemented if places is None else aten.index.Tensor(x, places)


@implements(aten.index_put_.default)
def index_put_(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    if x.is_cpu or values.dtype != x.dtype or not _needs_conversion(x, indices):
        return NotImplemented
    if values.is_cpu and values.dim() == 0:
        values = values.to(x.device)
    mask = _only_mask(x, indices)
    if mask is not None and values.numel() == 1 and values.dim() <= 1:
        values = values.reshape(())
        return x.copy_(torch.where(mask, x + values if accumulate else values, x))
    places = _as_device_integers(x, indices)
    return NotImplemented if places is None else aten.index_put_(x, places, values, accumulate)


def _only_mask(x: Tensor, indices: Indices) -> Tensor | None:
    """If the indices are one mask, that mask as it broadcasts to `x`."""
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) != 1:
        return None
    dim, mask = given[0]
    if not _is_mask(mask) or mask.shape != x.shape[dim : dim + mask.dim()]:
        return None
    trailing = [1] * (x.dim() - dim - mask.dim())
    return mask.to(x.device, torch.bool).reshape([*mask.shape, *trailing])


@implements(aten._index_put_impl_.default)
def index_put_impl_(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return index_put_(x, indices, values, accumulate)


@implements(aten.index_put.default)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    return index_put_(x.clone(), indices, values, accumulate)


@implements(aten.take.default)
def take(x: Tensor, index: Tensor) -> Any:
    if index.dtype != torch.int64 or index.device != x.device:
        return NotImplemented
    return x.reshape(-1)[index.reshape(-1)].view(index.shape)


@implements(aten.put_.default)
def put_(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.dtype != torch.int64 or index.numel() != source.numel() or index.device != x.device:
        return NotImplemented
    flat = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return x.copy_(flat.view(x.shape))


@implements(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if index.dtype != torch.int64 or index.dim() > 1 or index.device != x.device:
        return NotImplemented
    filled = x.reshape(x.shape or 1).clone()
    source = x.new_empty(()).fill_(value)
    filled.movedim(dim, 0).index_put_((index.reshape(-1),), source)
    return filled if x.dim() else filled.squeeze(0)


@implements(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if each == dim % source.dim() else 1 for each in range(source.dim())]
    spread = index.long().reshape(shape).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@implements(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims and len(shifts) == 1:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    if not shifts or len(shifts) != len(dims):
        return NotImplemented
    if x.numel() == 0:
        return x.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        head, tail = x.tensor_split([-shift % x.size(dim)], dim)
        x = torch.cat([tail, head], dim)
    return x


@implements(aten.isin.Tensor_Tensor)
def isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if members.numel() <= 16:
        found = (x.unsqueeze(-1) == members.reshape(-1)).any(-1)
    else:
        dtype = torch.result_type(x, members)
        ordered = members.reshape(-1).to(dtype).sort().values
        flat = x.reshape(-1).to(dtype)
        places = torch.searchsorted(ordered, flat).clamp(max=len(ordered) - 1)
        found = (ordered[places] == flat).view(x.shape)
    return ~found if invert else found


@implements(aten.isin.Tensor_Scalar)
def is_number(x: Tensor, member: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    return x != member if invert else x == member


@implements(aten.isin.Scalar_Tensor)
def has_number(
    x: Any, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Any:
    return (members != x).all() if invert else (members == x).any()
