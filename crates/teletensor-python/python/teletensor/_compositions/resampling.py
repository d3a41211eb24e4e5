"""Antialiased resizes, which are a linear map along each dimension.

PyTorch's own CPU kernel gives each map's matrix from an identity, so no weight is derived twice.
No tensor leaves the device.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from teletensor import _schema
from teletensor._dispatch import implements

aten = torch.ops.aten


def _identity(size: int) -> Tensor:
    """A batch of images of one row, each with one pixel lit."""
    return torch.eye(size, dtype=torch.float64, device="cpu").view(size, 1, 1, size)


def _apply(x: Tensor, matrices: Sequence[Tensor]) -> Any:
    """Multiplies each of the last dimensions by its `[old, new]` matrix.

    It gathers the entries that are not zero: a matmul would spread a NaN over the whole image.
    """
    if not x.is_floating_point() or x.numel() == 0 or any(m.numel() == 0 for m in matrices):
        return NotImplemented
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, matrix in enumerate(matrices, -len(matrices)):
        is_used = matrix.T != 0
        taps = max(int(is_used.sum(1).max()), 1)
        index = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :taps]
        weights = matrix.T.gather(1, index).to(result.dtype).to(x.device)
        gathered = result.movedim(dim, -1)[..., index.to(x.device)]
        result = (gathered.masked_fill(weights == 0, 0) * weights).sum(-1).movedim(-1, dim)
    return result.to(x.dtype).contiguous()


def _apply_transposed(grad: Tensor, matrices: Sequence[Tensor]) -> Any:
    if [matrix.size(1) for matrix in matrices] != list(grad.shape[-len(matrices) :]):
        return NotImplemented
    return _apply(grad, [matrix.T for matrix in matrices])


def _antialiasing(
    op: OpOverload,
    old: Sequence[int],
    new: Sequence[int],
    align_corners: bool,
    scale_h: float | None = None,
    scale_w: float | None = None,
) -> list[Tensor]:
    return [
        op(_identity(before), [1, after], align_corners, None, scale).view(before, after)
        for before, after, scale in zip(old[-2:], new, (scale_h, scale_w), strict=True)
    ]


def _resize(op: OpOverload, x: Tensor, size: Sequence[int], *options: Any) -> Any:
    return _apply(x, _antialiasing(op, x.shape, size, *options))


def _resize_backward(
    op: OpOverload, grad: Tensor, size: Sequence[int], old: Sequence[int], *options: Any
) -> Any:
    return _apply_transposed(grad, _antialiasing(op, old, size, *options))


for _filter in ("bilinear", "bicubic", "lanczos"):
    _forward = _schema.find(f"_upsample_{_filter}2d_aa")
    _backward = _schema.find(f"_upsample_{_filter}2d_aa_backward")
    if _forward and _backward:
        implements(_forward)(functools.partial(_resize, _forward))
        implements(_backward)(functools.partial(_resize_backward, _forward))
