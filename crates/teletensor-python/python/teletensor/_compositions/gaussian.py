"""The tails of the error function and of the normal distribution, and their inverses."""

import math

import torch
from torch import Tensor

from teletensor._compositions.series import in_f64
from teletensor._dispatch import implements

aten = torch.ops.aten

_STEP = 0.5
_NODES = [((k + 0.5) * _STEP) ** 2 for k in range(13)]


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x²) erfc(x), for x ≥ 0.

    That is the integral of x exp(-t²) / (x² + t²) / π over all t. The midpoint rule errs by
    exp(-(π / step)²), once the poles at ±ix are counted. Every term is positive.
    """
    poles = 2 * (x * x).exp() * (x * (-2 * math.pi / _STEP)).sigmoid()
    total = poles.masked_fill(x > math.pi / _STEP, 0)
    inverse = x.reciprocal()
    for node in _NODES:
        term = x.add(inverse, alpha=node).reciprocal()
        total = total.add(term, alpha=2 * _STEP / math.pi * math.exp(-node))
    return total


def _inverse(erf: Tensor, erfc: Tensor) -> Tensor:
    """The x ≥ 0 with these values. The smaller of the two is the one that has all its digits."""
    depth = -torch.where(erf < 0.5, (-erf).log1p(), erfc.log())
    # The root of x² + 2x / √π = -log erfc(x), which holds near 0 and far out, is within 10%.
    x = depth / ((depth + 1 / math.pi).sqrt() + 1 / math.sqrt(math.pi))
    # Halley's method on log erfc triples the digits at each step.
    for _ in range(3):
        scaled = _scaled_tail(x)
        excess = depth + torch.where(x < 0.5, (-x.erf()).log1p(), scaled.log() - x * x)
        slope = 2 / math.sqrt(math.pi) / scaled
        x = x + excess / (slope + excess * (slope / 2 - x))
    return x.masked_fill(erfc == 0, math.inf)


@implements(aten.erfc.default)
@in_f64
def erfc(x: Tensor) -> Tensor:
    tail = (-x * x).exp() * _scaled_tail(x.abs())
    return torch.where(x < 0, 2 - tail, tail)


@implements(aten.special_erfcx.default)
@in_f64
def erfcx(x: Tensor) -> Tensor:
    scaled = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - scaled, scaled)


@implements(aten.special_log_ndtr.default)
@in_f64
def log_ndtr(x: Tensor) -> Tensor:
    scaled = _scaled_tail(x.abs() * math.sqrt(0.5)) / 2
    exponent = x * -0.5 * x
    return torch.where(x < 0, scaled.log() + exponent, (-scaled * exponent.exp()).log1p())


@implements(aten.erfinv.default)
@in_f64
def erfinv(y: Tensor) -> Tensor:
    size = y.abs()
    return _inverse(size, 1 - size).copysign(y)


@implements(aten.special_ndtri.default)
@in_f64
def ndtri(p: Tensor) -> Tensor:
    centred = 2 * p - 1
    return (_inverse(centred.abs(), 2 * torch.minimum(p, 1 - p)) * math.sqrt(2)).copysign(centred)
