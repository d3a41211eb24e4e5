"""Ops that move, fill or add up complex elements, and so treat both parts alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.pairs import from_pairs, to_pairs
from teletensor._dispatch import implements

aten = torch.ops.aten


def _has_dims(z: Tensor, *dims: int) -> bool:
    """Whether `z` is complex and has these. Its pairs have one more, which no caller may reach."""
    return z.is_complex() and all(-z.dim() <= dim < z.dim() for dim in dims)


@implements(aten.fill_.Scalar)
def fill_(z: Tensor, value: complex) -> Any:
    if not z.is_complex() or z.is_conj() or z.is_neg():
        return NotImplemented
    real, imag = to_pairs(z).unbind(-1)
    real.fill_(value.real)
    imag.fill_(value.imag)
    return z


@implements(aten.zero_.default)
def zero_(z: Tensor) -> Any:
    return fill_(z, 0)


def _reduce(
    op: Callable[..., Tensor],
    z: Tensor,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if not _has_dims(z, *(dims or ())) or dtype not in (None, z.dtype):
        return NotImplemented
    if z.dim() == 0:
        return z.clone()
    return from_pairs(op(to_pairs(z), [dim % z.dim() for dim in dims or range(z.dim())], keepdim))


implements(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduce, aten.sum.dim_IntList))
implements(aten.mean.default, aten.mean.dim)(functools.partial(_reduce, aten.mean.dim))


@implements(aten.cumsum.default)
def cumsum(z: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if not _has_dims(z, dim) or dtype not in (None, z.dtype):
        return NotImplemented
    return from_pairs(to_pairs(z).cumsum(dim % z.dim()))


@implements(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    rank = tensors[0].dim()
    if not all(_has_dims(z, dim) and z.dim() == rank for z in tensors):
        return NotImplemented
    return from_pairs(torch.cat([to_pairs(z) for z in tensors], dim % rank))


@implements(aten.flip.default)
def flip(z: Tensor, dims: Sequence[int]) -> Any:
    if not _has_dims(z, *dims):
        return NotImplemented
    return from_pairs(to_pairs(z).flip([dim % z.dim() for dim in dims]))


@implements(aten.constant_pad_nd.default)
def constant_pad(z: Tensor, pad: Sequence[int], value: complex = 0) -> Any:
    if not _has_dims(z, len(pad) // 2 - 1) or value != 0:
        return NotImplemented
    return from_pairs(torch.constant_pad_nd(to_pairs(z), [0, 0, *pad]))


@implements(aten.index_select.default)
def index_select(z: Tensor, dim: int, index: Tensor) -> Any:
    if not _has_dims(z, dim):
        return NotImplemented
    return from_pairs(to_pairs(z).index_select(dim % z.dim(), index))


@implements(aten.index_add.default)
def index_add(z: Tensor, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> Any:
    if not _has_dims(z, dim) or source.dtype != z.dtype or alpha != 1:
        return NotImplemented
    return from_pairs(to_pairs(z).index_add(dim % z.dim(), index, to_pairs(source)))


@implements(aten.index.Tensor)
def index(z: Tensor, indices: Sequence[Tensor | None]) -> Any:
    masks = [it for it in indices if it is not None and it.dtype in (torch.bool, torch.uint8)]
    if not _has_dims(z, len(indices) - 1 + sum(mask.dim() - 1 for mask in masks)):
        return NotImplemented
    return from_pairs(aten.index.Tensor(to_pairs(z), indices))
