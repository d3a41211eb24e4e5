"""Reads and writes at places that tensors name."""

from functools import partial

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import Kernels, unexpanded, upcast, widest_float

# Where more terms than this may meet in one element, floats are added as `float64`.
_MAX_F32_TERMS = 1 << 16


def _index_select(x: Tensor, index: Tensor, dim: int) -> Tensor:
    shape = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    return x.index_select(dim, index.reshape(-1)).reshape(shape)


def _last_writers(index: Tensor, dim: int, size: int) -> Tensor:
    """For each element of `index`, the place along `dim` of the last that names the same target.

    A GPU writes in any order, so all of them are given that one's value.
    """
    shape = [1] * index.dim()
    shape[dim] = -1
    places = torch.arange(index.shape[dim], device=index.device).view(shape).expand_as(index)
    # Only the targets that are named get a value, and only those are read.
    last = index.new_empty([*index.shape[:dim], size, *index.shape[dim + 1 :]])
    return last.scatter_reduce_(dim, index, places, "amax", include_self=False).gather(dim, index)


def _scatter(x: Tensor, index: Tensor, source: Tensor, dim: int) -> None:
    if index.shape[dim] > 1:
        last = _last_writers(unexpanded(index, kept=dim), dim, x.shape[dim])
        source = source.gather(dim, last.expand_as(index))
    x.scatter_(dim, index, source)


def _accumulator(x: Tensor, terms: int) -> Tensor:
    is_long = x.is_floating_point() and terms > _MAX_F32_TERMS
    return x.to(widest_float(x.device)) if is_long else upcast(x)


def _scatter_reduce(fold: str, x: Tensor, index: Tensor, source: Tensor, dim: int) -> None:
    totals = _accumulator(x, index.shape[dim] if fold == "sum" else 1)
    x.copy_(totals.scatter_reduce_(dim, index, source.to(totals.dtype), fold))


def _index_add(x: Tensor, index: Tensor, source: Tensor, dim: int) -> None:
    totals = _accumulator(x, index.numel())
    source = source.reshape([*x.shape[:dim], index.numel(), *x.shape[dim + 1 :]])
    x.copy_(totals.index_add_(dim, index.reshape(-1), source.to(totals.dtype)))


def _slice_assign_at(x: Tensor, source: Tensor, position: Tensor, dim: int) -> None:
    places = torch.arange(source.shape[dim], device=x.device).add_(position.reshape(()))
    x.index_copy_(dim, places, source)


def _cache_write(cache: Tensor, source: Tensor, position: Tensor, table: Tensor | None) -> None:
    batch, heads, length, size = source.shape
    source = source.to(cache.dtype)
    tokens = (torch.arange(length, device=cache.device) + position.reshape(-1, 1)).expand(batch, -1)
    if table is None:
        cache.scatter_(2, tokens[:, None, :, None].expand_as(source), source)
        return
    block_len = cache.shape[2]
    blocks = table.gather(1, tokens // block_len).reshape(-1)
    places = (tokens % block_len).reshape(-1)
    last = _last_writers(blocks * block_len + places, 0, len(cache) * block_len)
    rows = source.transpose(1, 2).reshape(-1, heads, size).index_select(0, last)
    cache.transpose(1, 2).index_put_((blocks, places), rows)


KERNELS: Kernels = {
    "gather": lambda x, index, dim: x.gather(dim, index),
    "index_select": _index_select,
    "scatter": _scatter,
    "scatter_add": partial(_scatter_reduce, "sum"),
    "scatter_mul": partial(_scatter_reduce, "prod"),
    "scatter_max": partial(_scatter_reduce, "amax"),
    "scatter_min": partial(_scatter_reduce, "amin"),
    "index_add": _index_add,
    "slice_assign_at": _slice_assign_at,
    "cache_write": _cache_write,
}
