"""Complex tensors and Fourier transforms, with their gradients."""

import math

import pytest
import torch
from torch import fft
from torch.testing import assert_close


def rotary_embedding(z, w):
    queries = torch.view_as_real(z).flatten(1)
    turns = torch.polar(torch.ones_like(w.real), w.real)
    rotated = torch.view_as_complex(queries.reshape(4, -1, 2)) * turns
    return torch.view_as_real(rotated).flatten(1)


def spectral_convolution(z, w):
    spectrum = fft.rfft2(z.real)
    kept = torch.zeros_like(spectrum)
    kept[:2, :2] = torch.einsum("ix,io->ox", spectrum[:, :2], w[:4].outer(w[:2]))
    return fft.irfft2(kept, s=z.shape)


def spectrogram(z, w):
    window = torch.hann_window(8, dtype=z.real.dtype, device=z.device)
    frames = torch.stft(z.real.flatten(), 8, 2, window=window, return_complex=True)
    return torch.cat([frames.abs().flatten() ** 2, torch.istft(frames * 1j, 8, 2, window=window)])


def in_place(z, w):
    z = z.clone()
    z[1].fill_(2 - 1j)
    z[:, 2].zero_()
    return z.add_(w, alpha=2j).mul_(3).sub_(1j).div_(2 + 1j).conj_physical_()


# Each takes a complex [4, 6] and a complex [6].
PROGRAMS = {
    "arithmetic": lambda z, w: (z + w) * (z - 2 * w) / -w,
    "numbers": lambda z, w: (1 - z) * (2 + 1j) + 1j * w.real + 3 / w,
    "conjugates": lambda z, w: z.conj() * w.conj_physical() + z.conj().imag,
    "polar form": lambda z, w: torch.complex(z.abs(), w.angle()) + z.sgn(),
    "exp and log": lambda z, w: z.exp() + w.log(),
    "sums": lambda z, w: z.sum(0) + z.mean(-1, keepdim=True) + w.sum() * w.mean() + z.cumsum(-1),
    "norms": lambda z, w: z.norm(math.inf, 0) + w.norm() + z.norm(1, -1, keepdim=True),
    "joins": lambda z, w: torch.cat([z, w[None]]).flip(-1) + torch.stack([w] * 5),
    "choices": lambda z, w: torch.where(z.real > 0, z, w) + z.masked_fill(z != z[0], 1j),
    "rows": lambda z, w: z.index_select(-2, torch.arange(2, device=z.device)) * (w == w[0]),
    "matmuls": lambda z, w: z @ z.mH + z @ w + w.dot(w) + w.vdot(z[0]) + z[None] @ z.T[None],
    "linear": lambda z, w: torch.nn.functional.linear(z, z * w, w[:4]),
    "linear of a batch": lambda z, w: torch.nn.functional.linear(z.view(2, 2, 6), w),
    "in place": in_place,
    "rotary embedding": rotary_embedding,
    "fft": lambda z, w: fft.fft(z, dim=0) + fft.ifft(w, norm="ortho") + fft.fft(z.real),
    "fft of several dimensions": lambda z, w: fft.fftshift(fft.ifftn(z, (5, 7), norm="forward")),
    "real fft": lambda z, w: fft.rfftn(z.imag, (3, 5)) * fft.ihfft(w.real, 4),
    "inverse real fft": lambda z, w: (
        fft.irfftn(z, (7, 3), (1, 0)) + fft.hfft(w, 7) + fft.irfft(w, 1)
    ),
    "spectral convolution": spectral_convolution,
    "spectrogram": spectrogram,
}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_and_its_gradients_are_as_on_the_cpu(device, no_fallback, name, dtype):
    torch.manual_seed(0)
    operands = torch.randn(4, 6, dtype=dtype), torch.randn(6, dtype=dtype)

    def results(place):
        leaves = [it.to(place, copy=True).requires_grad_() for it in operands]
        result = PROGRAMS[name](*leaves)
        torch.manual_seed(1)
        weights = torch.randn(result.shape, dtype=result.dtype).to(place)
        gradients = torch.autograd.grad(result, leaves, weights, materialize_grads=True)
        return [it.detach().cpu() for it in (result, *gradients)]

    tolerance = 200 * torch.finfo(dtype).eps
    assert_close(results(device), results("cpu"), rtol=tolerance, atol=tolerance)


def test_no_square_overflows_or_vanishes(device, no_fallback):
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, -2, 5j])
    for function in (torch.abs, torch.sgn, torch.log, lambda z: z.conj() / z):
        assert_close(function(z.to(device)).cpu(), function(z), rtol=1e-6, atol=0)
    z = torch.tensor([88.9 + 0.8j, math.inf, complex(-math.inf, math.inf), 200])
    assert_close(z.to(device).exp().cpu(), z.exp())


@pytest.mark.parametrize(
    "call",
    [
        lambda z: z.sum(1),
        lambda z: z.flip(-2),
        lambda z: z.cumsum(1),
        lambda z: torch.cat([z, z], 1),
        lambda z: z.index_select(1, z.real.long()),
        lambda z: torch.ops.aten.index(z, [z.real.long()] * 2),
    ],
)
def test_the_dimension_of_the_pairs_is_out_of_reach(device, call):
    with pytest.raises(IndexError):
        call(torch.ones(2, dtype=torch.complex64, device=device))
