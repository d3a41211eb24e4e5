"""Norms and their gradients. Where the dtypes of the inputs differ, all become `float32`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import Kernels, owned, pullback, upcast


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    return torch.layer_norm(x, weight.shape, weight, bias, eps)


def _rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if x.dtype != weight.dtype or bias is not None:
        x, weight = upcast(x), upcast(weight)
    y = torch.rms_norm(x, weight.shape, weight, eps)
    return y if bias is None else y + bias


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    if not x.dtype == weight.dtype == bias.dtype:
        x, weight, bias = x.float(), weight.float(), bias.float()
    return torch.group_norm(x.contiguous(), groups, weight.contiguous(), bias.contiguous(), eps)


def _zero_gradients(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [it.new_zeros(it.shape) for it in [x, weight, weight]]


def _gradients(
    norm: Callable[..., Tensor], x: Tensor, weight: Tensor, gradient: Tensor, *fields: float
) -> list[Tensor]:
    if x.numel() == 0:
        return _zero_gradients(x, weight)
    weight = upcast(weight)
    inputs = [upcast(x), weight, weight.new_zeros(weight.shape)]
    found = pullback(lambda *all: norm(*all, *fields), inputs, gradient.contiguous())
    # With no dimension to sum over, the gradient of the bias may be the input itself.
    return [found[0], found[1], found[2].clone()]


def _parameters(*parameters: Tensor) -> list[Tensor]:
    return [upcast(it).contiguous() for it in parameters]


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    weight, bias, mean, variance = _parameters(weight, bias, mean, variance)
    return torch.batch_norm(x.contiguous(), weight, bias, mean, variance, False, 0.0, eps, True)


def _batch_norm_train(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    weight, bias = _parameters(weight, bias)
    mean, variance = torch.zeros_like(weight), torch.zeros_like(weight)
    # With a momentum of 1, the running statistics become the batch's own.
    y = torch.batch_norm(x.contiguous(), weight, bias, mean, variance, True, 1.0, eps, True)
    return [y, mean, variance.mul_(1 - len(weight) / x.numel())]


def _batch_norm_grad(
    x: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    gradient: Tensor,
    eps: float,
    training: bool,
) -> list[Tensor]:
    if x.numel() == 0:
        return _zero_gradients(x, weight)
    weight, mean, variance = _parameters(weight, mean, variance)
    statistics = [mean, variance, mean, (variance + eps).rsqrt_()]
    found = torch.ops.aten.native_batch_norm_backward.default(
        gradient.contiguous(), x.contiguous(), weight, *statistics, training, eps, [True] * 3
    )
    return [owned(it) for it in found]


KERNELS: Kernels = {
    "layer_norm": _layer_norm,
    "layer_norm_grad": partial(_gradients, _layer_norm),
    "rms_norm": _rms_norm,
    "rms_norm_grad": partial(_gradients, _rms_norm),
    "group_norm": _group_norm,
    "group_norm_grad": partial(_gradients, _group_norm),
    "batch_norm": _batch_norm,
    "batch_norm_train": _batch_norm_train,
    "batch_norm_grad": _batch_norm_grad,
}
