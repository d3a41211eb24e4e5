"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function.

Each steps its argument up by a recurrence to where an asymptotic series has all of f64's digits,
and reflects a negative one.
"""

import math
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.series import float_result, has_f64, in_f64, polynomial
from teletensor._dispatch import implements

aten = torch.ops.aten

_SHIFT = 10
# The Bernoulli numbers of even index, by that index.
_BERNOULLI = {
    2: 1 / 6,
    4: -1 / 30,
    6: 1 / 42,
    8: -1 / 30,
    10: 5 / 66,
    12: -691 / 2730,
    14: 7 / 6,
    16: -3617 / 510,
}


def _reduced_angle(x: Tensor) -> Tensor:
    """πx less a multiple of π, which is exact at the poles."""
    return (x - x.round()) * math.pi


@implements(aten.lgamma.default)
@in_f64
def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    # The rising product of a large number would overflow, and is not needed.
    is_small = size < _SHIFT
    rising = size
    for k in range(1, _SHIFT):
        rising = rising * (size + k)
    far = torch.where(is_small, size + _SHIFT, size)
    series = polynomial((far * far).reciprocal(), [b / n / (n - 1) for n, b in _BERNOULLI.items()])
    stirling = (far - 0.5) * (far.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series / far
    positive = torch.where(is_small, stirling - rising.log(), stirling)
    positive = positive.masked_fill((size == 1) | (size == 2), 0)
    reflected = math.log(math.pi) - _reduced_angle(x).sin().abs().log() - size.log() - positive
    is_pole = (x <= 0) & (x == x.round())
    return torch.where(x < 0, reflected, positive).masked_fill(is_pole | (x == math.inf), math.inf)


@implements(aten.digamma.default)
@in_f64
def digamma(x: Tensor) -> Tensor:
    is_negative = x < 0
    near = torch.where(is_negative, 1 - x, x)
    far = near + _SHIFT
    inverse_square = (far * far).reciprocal()
    series = inverse_square * polynomial(inverse_square, [b / n for n, b in _BERNOULLI.items()])
    total = far.log() - 0.5 / far - series - near.reciprocal()
    for k in range(1, _SHIFT):
        total = total - (near + k).reciprocal()
    angle = _reduced_angle(x)
    reflected = (total - math.pi / angle.tan()).masked_fill(angle == 0, math.nan)
    return torch.where(is_negative, reflected, total)


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s over k ≥ 0, by the Euler-Maclaurin formula."""
    power = -s
    far = q + _SHIFT
    term = far.pow(power)
    total = far.pow(1 - s) / (s - 1) + term / 2
    term = term * s / far
    for n, bernoulli in _BERNOULLI.items():
        total = total.add(term, alpha=bernoulli / math.factorial(n))
        term = term * (s + (n - 1)) / far * (s + n) / far
    for k in reversed(range(_SHIFT)):
        total = total + (q + k).pow(power)
    return total


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    s, q = aten.broadcast_tensors([s, q])
    is_positive = q > 0
    fraction = q - q.floor()
    # A negative q has the terms from its fraction up, and those from 1 - fraction to -q, mirrored.
    starts = torch.stack([torch.where(is_positive, q, fraction), q.ceil() - q, 1 - q])
    upward, mirrored, beyond = _zeta_of_positive(s, starts)
    downward = (mirrored - beyond) * (1 - 2 * (s % 2))
    negative = (upward + downward).masked_fill(s != s.floor(), math.nan)
    total = torch.where(is_positive, upward, negative.masked_fill(q == q.floor(), math.inf))
    return total.masked_fill(s < 1, math.nan).masked_fill(s == 1, math.inf)


implements(aten.special_zeta.default)(in_f64(_zeta))


@implements(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Any:
    # 170! is the last that f64 holds.
    if not 0 <= n <= 170 or x.is_complex() or not has_f64([x]):
        return NotImplemented
    if n == 0:
        return digamma(x)
    dtype = float_result(x)
    wide = x.double()
    s = wide.new_full((), n + 1)
    if n > 1:
        return (_zeta(s, wide) * float((-1) ** (n + 1) * math.factorial(n))).to(dtype)
    is_reflected = wide < 0.5
    total = _zeta_of_positive(s, torch.where(is_reflected, 1 - wide, wide))
    # PyTorch rounds this angle, so its poles are finite. Ours must have the same heights.
    angle = x.to(torch.promote_types(dtype, torch.float32)) * math.pi
    return torch.where(is_reflected, (math.pi / angle.double().sin()) ** 2 - total, total).to(dtype)
