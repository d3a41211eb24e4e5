"""Matmuls, with those of integers and of mixed dtypes, which cuBLAS lacks."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from teletensor._torch_backend.kernels.tensors import Kernels, chunk_len


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return _of_integers(a, b)
    if a.dtype == b.dtype:
        return a @ b
    columns = max(1, chunk_len(a.device) // max(1, b.shape[-2]))
    if b.dim() > 2 or b.shape[1] <= columns:
        return a @ b.float()
    # A large weight is never widened whole.
    return torch.cat([a @ part.float() for part in torch.split(b, columns, 1)], -1)


def _of_integers(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.unsqueeze(-1), b.unsqueeze(-3)
    total = a[..., :0, :].mul(b[..., :0, :]).sum(-2)
    terms = max(1, chunk_len(a.device) // total.numel())
    for start in range(0, a.shape[-2], terms):
        part = slice(start, start + terms)
        total += (a[..., part, :] * b[..., part, :]).sum(-2)
    return total


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.dtype != weight.dtype:
        return _matmul(x, weight.t()).add_(bias)
    return linear(x, weight, bias.to(x.dtype))


KERNELS: Kernels = {"matmul": _matmul, "linear": _linear}
