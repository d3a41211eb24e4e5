"""The three transforms behind all of `torch.fft`, `stft` and `istft`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.pairs import from_pairs, from_parts, to_pairs
from teletensor._dispatch import implements

aten = torch.ops.aten

# The native kernel: unscaled, along the length of `[..., length, 2]`.
torch.library.define("teletensor::fft", "(Tensor pairs, bool inverse) -> Tensor")

_REAL = (torch.float32, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)


def _transform(z: Tensor, dims: Sequence[int], inverse: bool) -> Tensor:
    for dim in dims:
        pairs = to_pairs(z.transpose(dim, -1))
        if z.numel():
            pairs = torch.ops.teletensor.fft(pairs, inverse)
        z = from_pairs(pairs).transpose(dim, -1)
    return z


def _scale(shape: Sequence[int], dims: Sequence[int], normalization: int) -> float:
    """ATen's normalizations 0, 1 and 2 divide by nothing, the length's root, and the length."""
    return math.pow(max(1, math.prod(shape[dim] for dim in dims)), -normalization / 2)


@implements(aten._fft_c2c.default)
def complex_to_complex(z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    if z.dtype not in _COMPLEX:
        return NotImplemented
    spectrum = _transform(z, dims, inverse=not forward)
    return from_pairs(to_pairs(spectrum) * _scale(z.shape, dims, normalization))


@implements(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    if x.dtype not in _REAL or not dims:
        return NotImplemented
    *others, last = dims
    spectrum = _transform(from_parts(x, x.new_zeros(())), [last], inverse=False)
    if onesided:
        spectrum = spectrum.narrow(last, 0, x.shape[last] // 2 + 1)
    spectrum = _transform(spectrum, others, inverse=False)
    return from_pairs(to_pairs(spectrum) * _scale(x.shape, dims, normalization))


@implements(aten._fft_c2r.default)
def complex_to_real(z: Tensor, dims: Sequence[int], normalization: int, length: int) -> Any:
    if z.dtype not in _COMPLEX or not dims or length < 1:
        return NotImplemented
    *others, last = dims
    half = _transform(z.narrow(last, 0, length // 2 + 1), others, inverse=True)
    mirrored = half.narrow(last, 1, (length - 1) // 2).flip(last).conj_physical()
    # The terms that are their own mirror should be real. If they are not, only `.imag` changes.
    signal = _transform(torch.cat([half, mirrored], last), [last], inverse=True).real
    return signal * _scale(signal.shape, dims, normalization)
