"""Folds, scans, sorts and transforms along dimensions."""

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import Kernels, owned, upcast


def _prod(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    x = upcast(x)
    for dim in reversed(dims):
        x = x.prod(dim, keepdim)
    return x


def _sort(x: Tensor, dim: int, descending: bool, k: int) -> list[Tensor]:
    keys = x.to(torch.uint8) if x.dtype == torch.bool else x
    found = torch.sort(keys, dim=dim, descending=descending, stable=True)
    return [owned(it.narrow(dim, 0, k)) for it in found]


def _fft(pairs: Tensor, inverse: bool) -> Tensor:
    x = torch.complex(*upcast(pairs).unbind(-1))
    y = torch.fft.ifft(x, norm="forward") if inverse else torch.fft.fft(x)
    return torch.stack([y.real, y.imag], -1)


KERNELS: Kernels = {
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": _prod,
    "max": torch.amax,
    "min": torch.amin,
    "any": torch.any,
    "all": torch.all,
    "argmax": torch.argmax,
    "argmin": torch.argmin,
    "cumsum": lambda x, dim: upcast(x).cumsum(dim),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "sort": _sort,
    "fft": _fft,
}
