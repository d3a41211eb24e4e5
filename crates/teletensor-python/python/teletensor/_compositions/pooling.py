"""Max pools with no native kernel, their gradients, and unpooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


def _max_of_windows(x: Tensor, windows: Sequence[Sequence[range]]) -> tuple[Tensor, Tensor]:
    """Takes maxima along each of the last dimensions. The last goes first, to break ties."""
    spatial = x.shape[-len(windows) :]
    places = torch.arange(spatial.numel(), device=x.device).view(spatial).expand(x.shape)
    for dim in range(-1, -len(windows) - 1, -1):
        widest = max(map(len, windows[dim]))
        taps = [[each[min(tap, len(each) - 1)] for tap in range(widest)] for each in windows[dim]]
        index = torch.tensor(taps, device="cpu").to(x.device)
        x, best = x.movedim(dim, -1)[..., index].max(-1)
        places = places.movedim(dim, -1)[..., index].gather(-1, best.unsqueeze(-1)).squeeze(-1)
        x, places = x.movedim(-1, dim), places.movedim(-1, dim)
    return x.contiguous(), places.contiguous()


@implements(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    if 0 in size or x.numel() == 0:
        return NotImplemented
    windows = [
        [range(place * old // new, -((place + 1) * old // -new)) for place in range(new)]
        for old, new in zip(x.shape[-len(size) :], size, strict=True)
    ]
    return _max_of_windows(x, windows)


def _unpool(values: Tensor, indices: Tensor, size: Sequence[int], adds: bool) -> Tensor:
    planes = values.shape[: -len(size)]
    result = values.new_zeros(*planes, math.prod(size))
    scatter = result.scatter_add_ if adds else result.scatter_
    scatter(-1, indices.flatten(-len(size)), values.flatten(-len(size)))
    return result.view(*planes, *size)


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    indices = rest[-1]
    if indices.shape != grad.shape or grad.shape[:-rank] != x.shape[:-rank]:
        return NotImplemented
    return _unpool(grad, indices, x.shape[-rank:], adds=True)


implements(
    aten.adaptive_max_pool2d_backward.default,
    aten.fractional_max_pool2d_backward.default,
)(functools.partial(_max_pool_backward, 2))
implements(
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool3d_backward.default,
    aten.max_pool3d_with_indices_backward.default,
)(functools.partial(_max_pool_backward, 3))


def _max_unpool(rank: int, x: Tensor, indices: Tensor, size: Sequence[int], *window: Any) -> Any:
    is_shaped = x.dim() - rank in (1, 2) and len(size) == rank and indices.shape == x.shape
    if not is_shaped or indices.dtype != torch.int64 or 0 in x.shape[1:] or min(size) < 1:
        return NotImplemented
    return _unpool(x, indices, size, adds=False)


implements(aten.max_unpool2d.default)(functools.partial(_max_unpool, 2))
implements(aten.max_unpool3d.default)(functools.partial(_max_unpool, 3))
