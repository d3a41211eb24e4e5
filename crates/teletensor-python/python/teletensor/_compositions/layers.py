"""Pieces of `torch.nn` that would otherwise run on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from teletensor import _decompositions, _schema
from teletensor._dispatch import implements

aten = torch.ops.aten

_MEAN = 1

# A native gradient declines statistics that have been copied, as offloaded ones are.
for _norm in ("native_layer_norm", "native_group_norm", "_fused_rms_norm"):
    _backward = _schema.find(f"{_norm}_backward")
    if _backward and _decompositions.has(_backward):
        implements(_backward)(functools.partial(_decompositions.run, _backward))


@implements(aten.hardshrink_backward.default)
def hardshrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, grad)


@implements(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    along = (grad * v).sum_to_size(norms.shape) / norms
    return (g / norms * (grad - v * along / norms)).to(v.dtype), along.to(g.dtype).view(g.shape)


def _batched(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(1, -1)


@implements(aten.multi_margin_loss_backward.default)
def multi_margin_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores = _batched(x)
    target = target.reshape(-1, 1)
    excess = (margin - scores.gather(1, target) + scores).scatter(1, target, 0)
    slopes = torch.where(excess > 0, 2 * excess if p == 2 else torch.ones_like(excess), 0)
    slopes = slopes.scatter(1, target, -slopes.sum(1, keepdim=True))
    if weight is not None:
        slopes = slopes * weight[target]
    count = scores.numel() if reduction == _MEAN else scores.size(1)
    return (slopes * grad.reshape(-1, 1) / count).view(x.shape)


@implements(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    scores, labels = _batched(x), _batched(target)
    is_listed = (labels < 0).cumsum(1) == 0
    labels = labels * is_listed
    # A pair is a listed label and a class that is not one.
    is_pair = is_listed.unsqueeze(2) & (_batched(is_target) == 0).unsqueeze(1)
    is_close = is_pair & (1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1) > 0)
    slopes = is_close.sum(1).scatter_add(1, labels, -is_close.sum(2))
    count = scores.numel() if reduction == _MEAN else scores.size(1)
    return (slopes * grad.reshape(-1, 1) / count).view(x.shape)


def _batch_norm(is_training: bool, x: Tensor, *rest: Any) -> Any:
    *parameters, momentum, eps = rest
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, *parameters, is_training, momentum, eps), reserve


implements(aten._batch_norm_with_update.default)(functools.partial(_batch_norm, True))
implements(aten._batch_norm_no_update.default)(functools.partial(_batch_norm, False))
