"""Unpooling, which is also the gradient of a fractional max pool."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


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


implements(aten.fractional_max_pool2d_backward.default)(functools.partial(_max_pool_backward, 2))
implements(aten.fractional_max_pool3d_backward.default)(functools.partial(_max_pool_backward, 3))


def _max_unpool(rank: int, x: Tensor, indices: Tensor, size: Sequence[int], *window: Any) -> Any:
    is_shaped = x.dim() - rank in (1, 2) and len(size) == rank and indices.shape == x.shape
    if not is_shaped or indices.dtype != torch.int64 or 0 in x.shape[1:] or min(size) < 1:
        return NotImplemented
    if window and min(window[0], default=0) < 1:
        return NotImplemented
    return _unpool(x, indices, size, adds=False)


implements(aten.max_unpool2d.default)(functools.partial(_max_unpool, 2))
implements(aten.max_unpool3d.default)(functools.partial(_max_unpool, 3))
