"""Convolutions and pools, with their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from teletensor._torch_backend.kernels.tensors import HALF, Kernels, owned, upcast

Pair = list[int]
# The stride, the padding, the dilation and the groups.
Geometry = tuple[Pair, Pair, Pair, int]
# The size of an adaptive pool alone, or the fields of a sliding one.
Window = tuple[Any, ...]

aten = torch.ops.aten


def _operands(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    # Without oneDNN, the CPU would sum half precision as it is.
    dtype = torch.float32 if x.is_cpu and x.dtype in HALF else x.dtype
    return x.to(dtype), other.to(dtype)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias[:, None, None])


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    x, weight = _operands(x, weight)
    if x.numel() > 0:
        bias = None if bias is None else bias.to(x.dtype).contiguous()
        return torch.conv2d(x, weight, bias, *geometry)
    axes = zip(x.shape[2:], weight.shape[2:], *geometry[:3], strict=True)
    size = [(n + 2 * pad - (taps - 1) * gap - 1) // step + 1 for n, taps, step, pad, gap in axes]
    return _biased(x.new_zeros([len(x), len(weight), *size]), bias)


def _conv_gradient(
    which: int, gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    """That of `x` or of `weight`. Only the shape of that one is read."""
    if gradient.numel() == 0 or x.numel() == 0:
        return [x, weight][which].zero_()
    *window, groups = geometry
    wanted = [which == 0, which == 1, False]
    found = aten.convolution_backward.default(
        gradient, x, weight, None, *window, False, [0, 0], groups, wanted
    )
    return owned(found[which])


def _conv_transpose2d(
    y: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, size: Pair
) -> Tensor:
    y, weight = _operands(y, weight)
    x = y.new_empty([len(y), weight.shape[1] * geometry[3], *size])
    return _biased(_conv_gradient(0, y, x, weight, geometry), bias)


def _conv2d_weight_grad(x: Tensor, gradient: Tensor, geometry: Geometry, kernel: Pair) -> Tensor:
    x, gradient = _operands(x, gradient)
    weight = x.new_empty([gradient.shape[1], x.shape[1] // geometry[3], *kernel])
    return _conv_gradient(1, gradient, x, weight, geometry)


def _images(x: Tensor) -> Tensor:
    return x.contiguous() if x.dim() == 4 else x.reshape(-1, 1, *x.shape[-2:]).contiguous()


def _shaped(images: Tensor, like: Tensor) -> Tensor:
    return images.reshape(*like.shape[:-2], *images.shape[-2:])


def _max_pool2d(x: Tensor, window: Window) -> list[Tensor]:
    pool = aten.adaptive_max_pool2d if len(window) == 1 else aten.max_pool2d_with_indices
    images = _images(x)
    if x.is_cpu and images.shape[1] >= 8:
        # Only in this layout is the CPU's kernel vectorised, which is worth two copies.
        images = images.contiguous(memory_format=torch.channels_last)
    return [_shaped(it.contiguous(), x) for it in pool.default(images, *window[:5])]


def _max_pool2d_grad(gradient: Tensor, indices: Tensor, size: Pair) -> Tensor:
    planes = upcast(gradient).flatten(-2)
    sums = planes.new_zeros([*planes.shape[:-1], size[0] * size[1]])
    return torch.unflatten(sums.scatter_add_(-1, indices.flatten(-2), planes), -1, size)


def _avg_pool2d(x: Tensor, window: Window) -> Tensor:
    if len(window) == 1:
        return _shaped(functional.adaptive_avg_pool2d(_images(x), *window), x)
    return _shaped(functional.avg_pool2d(_images(x), *window[:3], *window[4:]), x)


def _avg_pool2d_grad(gradient: Tensor, window: Window, size: Pair) -> Tensor:
    images = _images(upcast(gradient))
    # Only its shape is read.
    x = images.new_empty([*images.shape[:2], *size])
    if len(window) == 1:
        return _shaped(aten._adaptive_avg_pool2d_backward.default(images, x), gradient)
    fields = [*window[:3], *window[4:], None]
    return _shaped(aten.avg_pool2d_backward.default(images, x, *fields), gradient)


KERNELS: Kernels = {
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "conv2d_weight_grad": _conv2d_weight_grad,
    "max_pool2d": lambda x, window: _max_pool2d(x, window)[0],
    "max_pool2d_with_indices": _max_pool2d,
    "max_pool2d_grad": _max_pool2d_grad,
    "avg_pool2d": _avg_pool2d,
    "avg_pool2d_grad": _avg_pool2d_grad,
}
