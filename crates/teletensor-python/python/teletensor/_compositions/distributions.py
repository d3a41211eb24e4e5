"""Random draws, from the device's uniform and normal ones. A generator is dealt with before."""

import math
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.assertions import provided
from teletensor._dispatch import implements

aten = torch.ops.aten

# Over 95% of a gamma's proposals are accepted, so all of these fail less than once in 10^10.
_GAMMA_PROPOSALS = 8


def _blank(like: Tensor) -> Tensor:
    """Room for draws, which are too coarse in 16 bits."""
    return like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _exponential(like: Tensor) -> Tensor:
    uniform = _blank(like).uniform_()
    # Callers divide by it and take its logarithm, so it is never zero.
    return -torch.log1p(-uniform.clamp(min=torch.finfo(uniform.dtype).eps / 4))


@implements(aten.exponential_.default)
def exponential_(x: Tensor, rate: float = 1, *, generator: None = None) -> Any:
    if not x.is_floating_point() or not rate > 0:
        return NotImplemented
    return x.copy_(_exponential(x) / rate)


@implements(aten.geometric_.default)
def geometric_(x: Tensor, p: float, *, generator: None = None) -> Any:
    if x.is_complex() or not 0 < p < 1:
        return NotImplemented
    return x.copy_((_exponential(x) / -math.log1p(-p)).ceil())


@implements(aten.cauchy_.default)
def cauchy_(x: Tensor, median: float = 0, sigma: float = 1, *, generator: None = None) -> Any:
    if not x.is_floating_point() or not sigma > 0:
        return NotImplemented
    return x.copy_(_blank(x).uniform_(-math.pi / 2, math.pi / 2).tan() * sigma + median)


@implements(aten.log_normal_.default)
def log_normal_(x: Tensor, mean: float = 1, std: float = 2, *, generator: None = None) -> Any:
    if not x.is_floating_point() or not std > 0:
        return NotImplemented
    return x.copy_(_blank(x).normal_(mean, std).exp())


@implements(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, std: Any = 1.0, *, generator: None = None) -> Any:
    given = [each for each in (mean, std) if isinstance(each, Tensor)]
    is_tensor = isinstance(std, Tensor)
    if not all(each.is_floating_point() for each in given) or not (is_tensor or std >= 0):
        return NotImplemented
    like = torch.broadcast_tensors(*given)[0]  # type: ignore[no-untyped-call]
    drawn = (_blank(like).normal_() * std + mean).to(like.dtype)
    return provided(std >= 0, drawn) if is_tensor else drawn


@implements(aten.randperm.generator)
def randperm(n: int, *, generator: None, **options: Any) -> Any:
    return aten.randperm.default(n, **options)


@implements(aten.rrelu_with_noise.default)
def rrelu_with_noise(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Any:
    if not x.is_floating_point() or noise.shape != x.shape or not lower <= upper:
        return NotImplemented
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(torch.where(x <= 0, _blank(x).uniform_(lower, upper), 1))


@implements(aten.rrelu_with_noise_.default)
def rrelu_with_noise_(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(aten.rrelu_with_noise(x, *args))


def _log_gamma_draws(shape: Tensor) -> Tensor:
    """Marsaglia and Tsang's method. Logarithms keep the draws of a small shape apart."""
    shape = shape.to(torch.promote_types(shape.dtype, torch.float32))
    is_small = shape < 1
    d = shape + is_small - 1 / 3
    cube = torch.ones_like(d)
    for _ in range(_GAMMA_PROPOSALS):
        normal = _blank(d).normal_()
        proposed = (1 + normal * (9 * d).rsqrt()) ** 3
        bound = normal * normal / 2 + d * (1 - proposed + proposed.log())
        cube = torch.where(-_exponential(d) < bound, proposed, cube)
    return (d * cube).log() - torch.where(is_small, _exponential(d) / shape, 0)


@implements(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: None = None) -> Any:
    if not shape.is_floating_point():
        return NotImplemented
    return _log_gamma_draws(shape).exp().to(shape.dtype).clamp(min=torch.finfo(shape.dtype).tiny)


@implements(aten._sample_dirichlet.default)
def sample_dirichlet(concentration: Tensor, generator: None = None) -> Any:
    if not concentration.is_floating_point():
        return NotImplemented
    limits = torch.finfo(concentration.dtype)
    shares = _log_gamma_draws(concentration).softmax(-1).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)
