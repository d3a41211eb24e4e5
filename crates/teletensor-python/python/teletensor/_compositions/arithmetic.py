"""Arithmetic whose decomposition ends in a prim, or that has none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


def _ignoring_nan(extreme: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return extreme(torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y))


implements(aten.fmax.default)(functools.partial(_ignoring_nan, torch.maximum))
implements(aten.fmin.default)(functools.partial(_ignoring_nan, torch.minimum))


@implements(aten.angle.default)
def angle(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@implements(aten.addbmm.default)
def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if left.dim() != 3 or right.dim() != 3 or left.shape[::2] != right.shape[:2]:
        return NotImplemented
    rows = left.transpose(0, 1).flatten(1)
    return torch.addmm(x, rows, right.flatten(0, 1), beta=beta, alpha=alpha)


@implements(aten._int_mm.default)
def int_mm(left: Tensor, right: Tensor) -> Any:
    if left.dtype != torch.int8 or right.dtype != torch.int8:
        return NotImplemented
    return torch.mm(left.int(), right.int())


@implements(aten._efficientzerotensor.default)
def zeros(size: Any, **options: Any) -> Any:
    return aten.zeros(size, **options)


@implements(aten.linalg_vector_norm.default)
def complex_norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """The gradient of a maximum looks for it in `z.abs()`, so both must round alike."""
    if not z.is_complex() or dtype not in (None, z.dtype):
        return NotImplemented
    return aten.linalg_vector_norm(z.abs(), *args)
