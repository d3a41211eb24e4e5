"""Bessel functions of orders 0 and 1: power series near zero, and asymptotic series far from it."""

import math
from functools import partial

import torch
from torch import Tensor

from teletensor._compositions.series import in_f64, polynomial
from teletensor._dispatch import implements

aten = torch.ops.aten

_EULER = 0.5772156649015329


def _power_terms(order: int, count: int) -> list[float]:
    """The series of I / (x / 2)^order in x² / 4, which is that of J in -x² / 4."""
    return [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(count)]


def _digamma_terms(order: int, count: int) -> list[float]:
    """The series that K and Y have beside their logarithm."""
    digamma = [sum(1 / j for j in range(1, k + 1)) - _EULER for k in range(count + order)]
    terms = enumerate(_power_terms(order, count))
    return [term * (digamma[k] + digamma[k + order]) / 2 for k, term in terms]


def _hankel_terms(order: int, count: int) -> list[float]:
    """Hankel's asymptotic series in 1 / x."""
    terms = [1.0]
    for k in range(1, count):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _scaled_i(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    near = polynomial(x * x / 4, _power_terms(order, 34)) * (-size).exp()
    far = polynomial(-size.reciprocal(), _hankel_terms(order, 24)) * size.rsqrt()
    far = far / math.sqrt(2 * math.pi)
    if order == 1:
        near, far = near * x / 2, far.copysign(x)
    return torch.where(size < 19, near, far)


def _i(order: int, x: Tensor) -> Tensor:
    return _scaled_i(order, x) * x.abs().exp()


def _second_kind(order: int, x: Tensor, sign: int, count: int) -> Tensor:
    """K by its power series for a sign of 1, and -πY / 2 for one of -1."""
    half = x / 2
    square = half * half * sign
    series = polynomial(square, _digamma_terms(order, count))
    series = series - half.log() * polynomial(square, _power_terms(order, count))
    total = series if order == 0 else x.reciprocal() - half * sign * series
    return total.masked_fill(x == 0, math.inf)


def _scaled_k(order: int, x: Tensor) -> Tensor:
    # K's asymptotic series is poor below 18, and its power series cancels above 2. But the
    # integral over u of exp(-u²) (1 + u² / x)^order / √(2x + u²) suits the midpoint rule.
    step = 0.3
    far = torch.zeros_like(x)
    for k in range(21):
        node = ((k + 0.5) * step) ** 2
        term = (x + node / 2).rsqrt()
        if order == 1:
            term = term * (1 + node / x)
        far = far.add(term, alpha=math.sqrt(2) * step * math.exp(-node))
    return torch.where(x <= 2, _second_kind(order, x, 1, 13) * x.exp(), far)


def _k(order: int, x: Tensor) -> Tensor:
    return _scaled_k(order, x) * (-x).exp()


# Here the power series has cancelled to an error of 1e-12, and the asymptotic one has reached it.
_WAVES_FROM = 13


def _wave(order: int, x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """J of a large x, given its cosine and sine. Y is the same wave a quarter turn later."""
    terms = _hankel_terms(order, 26)
    square = -(x * x).reciprocal()
    even, odd = polynomial(square, terms[::2]), polynomial(square, terms[1::2]) / x
    # The phase is x - π/4 - order π/2, but that subtraction would round.
    if order == 1:
        cosine, sine = sine, -cosine
    return (even * (cosine + sine) - odd * (sine - cosine)) * x.rsqrt() / math.sqrt(math.pi)


def _j(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    near = polynomial(x * x / -4, _power_terms(order, 30))
    far = _wave(order, size, size.cos(), size.sin())
    if order == 1:
        near, far = near * x / 2, far * x.sign()
    return torch.where(size < _WAVES_FROM, near, far)


def _y(order: int, x: Tensor) -> Tensor:
    near = _second_kind(order, x, -1, 30) * (-2 / math.pi)
    return torch.where(x < _WAVES_FROM, near, _wave(order, x, x.sin(), -x.cos()))


for _op, _function, _order in [
    (aten.i0, _i, 0),
    (aten.special_i1, _i, 1),
    (aten.special_modified_bessel_i0, _i, 0),
    (aten.special_modified_bessel_i1, _i, 1),
    (aten.special_i0e, _scaled_i, 0),
    (aten.special_i1e, _scaled_i, 1),
    (aten.special_modified_bessel_k0, _k, 0),
    (aten.special_modified_bessel_k1, _k, 1),
    (aten.special_scaled_modified_bessel_k0, _scaled_k, 0),
    (aten.special_scaled_modified_bessel_k1, _scaled_k, 1),
    (aten.special_bessel_j0, _j, 0),
    (aten.special_bessel_j1, _j, 1),
    (aten.special_bessel_y0, _y, 0),
    (aten.special_bessel_y1, _y, 1),
]:
    implements(_op.default)(in_f64(partial(_function, _order)))


@implements(aten.special_spherical_bessel_j0.default)
@in_f64
def spherical_j0(x: Tensor) -> Tensor:
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.abs() == math.inf, 0)
