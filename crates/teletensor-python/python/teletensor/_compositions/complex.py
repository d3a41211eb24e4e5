"""Complex arithmetic on real and imaginary parts. No native kernel takes a complex tensor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.pairs import from_pairs, from_parts, to_pairs
from teletensor._compositions.series import Operand, on_one_device
from teletensor._dispatch import implements

aten = torch.ops.aten

_PARTS = (torch.float16, torch.float32, torch.float64)


def _parts(z: Tensor) -> tuple[Tensor, ...]:
    return to_pairs(z).unbind(-1)


def _unary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Any]:
    """Makes a kernel of a function of the two parts."""
    return lambda z: function(*_parts(z)) if z.is_complex() else NotImplemented


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a kernel of a function of two complex tensors of one dtype."""

    def kernel(left: Operand, right: Operand, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.result_type(left, right)
        operands = on_one_device([left, right], dtype) if dtype.is_complex else None
        return NotImplemented if operands is None else function(*operands, *args, **kwargs)

    return kernel


def _are_parts(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.dtype in _PARTS and first.device == second.device


@implements(aten.complex.default)
def complex_(real: Tensor, imag: Tensor) -> Any:
    return from_parts(real, imag) if _are_parts(real, imag) else NotImplemented


@implements(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Any:
    if not _are_parts(length, angle):
        return NotImplemented
    return from_parts(length * angle.cos(), length * angle.sin())


@implements(aten.add.Tensor)
@_binary
def add(z: Tensor, w: Tensor, alpha: complex = 1) -> Tensor:
    return from_pairs(to_pairs(z) + to_pairs(w if alpha == 1 else w * alpha))


@implements(aten.sub.Tensor)
@_binary
def sub(z: Tensor, w: Tensor, alpha: complex = 1) -> Tensor:
    return from_pairs(to_pairs(z) - to_pairs(w if alpha == 1 else w * alpha))


@implements(aten.rsub.Tensor)
def rsub(z: Tensor, w: Tensor, alpha: complex = 1) -> Any:
    return sub(w, z, alpha)


@implements(aten.mul.Tensor)
@_binary
def mul(z: Tensor, w: Tensor) -> Tensor:
    return _product(torch.mul, z, w)


def _product(multiply: Callable[[Tensor, Tensor], Tensor], z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return from_parts(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


@implements(aten.div.Tensor)
@_binary
def div(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    # Smith's method: the divisor is scaled by its larger part, so that no square overflows.
    is_flat = c.abs() >= d.abs()
    across = (c / d).masked_fill(is_flat, 1)
    up = (d / c).masked_fill(~is_flat, 1).masked_fill(d == 0, 0)
    scale = c * across + d * up
    return from_parts((a * across + b * up) / scale, (b * across - a * up) / scale)


@implements(aten.reciprocal.default)
def reciprocal(z: Tensor) -> Any:
    return div(1, z)


@implements(aten.eq.Tensor, aten.eq.Scalar)
@_binary
def eq(z: Tensor, w: Tensor) -> Tensor:
    return (to_pairs(z) == to_pairs(w)).all(-1)


@implements(aten.ne.Tensor, aten.ne.Scalar)
@_binary
def ne(z: Tensor, w: Tensor) -> Tensor:
    return (to_pairs(z) != to_pairs(w)).any(-1)


@implements(aten.where.self)
def where(condition: Tensor, z: Tensor, w: Tensor) -> Any:
    mask = condition.unsqueeze(-1) if condition.dim() else condition
    choose = _binary(lambda z, w: from_pairs(torch.where(mask, to_pairs(z), to_pairs(w))))
    return choose(z, w)


@implements(aten.masked_fill.Scalar)
def masked_fill(z: Tensor, mask: Tensor, value: complex) -> Any:
    return where(mask, z.new_full((), value), z) if z.is_complex() else NotImplemented


@implements(aten.neg.default)
def neg(z: Tensor) -> Any:
    return from_pairs(-to_pairs(z)) if z.is_complex() else NotImplemented


@implements(aten._conj_physical.default)
@_unary
def conj_physical(real: Tensor, imag: Tensor) -> Tensor:
    return from_parts(real, -imag)


implements(aten.abs.default)(_unary(torch.hypot))


@implements(aten.angle.default)
@_unary
def angle(real: Tensor, imag: Tensor) -> Tensor:
    return torch.atan2(imag, real)


@implements(aten.sgn.default)
@_unary
def sgn(real: Tensor, imag: Tensor) -> Tensor:
    length = torch.hypot(real, imag)
    length = length.masked_fill(length == 0, 1)
    return from_parts(real / length, imag / length)


@implements(aten.exp.default)
@_unary
def exp(real: Tensor, imag: Tensor) -> Tensor:
    # The length may overflow where its parts do not, and zero has no angle.
    root = (real / 2).exp()
    imag = imag.masked_fill(real == -math.inf, 0)
    return from_parts(
        root * imag.cos() * root, torch.where(imag == 0, imag, root * imag.sin() * root)
    )


@implements(aten.log.default)
@_unary
def log(real: Tensor, imag: Tensor) -> Tensor:
    return from_parts(torch.hypot(real, imag).log(), torch.atan2(imag, real))


def _matmul(multiply: Callable[[Tensor, Tensor], Tensor], z: Tensor, w: Tensor) -> Any:
    return _product(multiply, z, w) if z.is_complex() and z.dtype == w.dtype else NotImplemented


for _op in (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    implements(_op)(functools.partial(_matmul, _op))


@implements(aten.vdot.default)
def vdot(z: Tensor, w: Tensor) -> Any:
    return _matmul(torch.dot, z.conj(), w)


@implements(aten.addmm.default)
def addmm(bias: Tensor, z: Tensor, w: Tensor, beta: complex = 1, alpha: complex = 1) -> Any:
    if not (bias.is_complex() and bias.dtype == z.dtype == w.dtype):
        return NotImplemented
    product = z.mm(w) if alpha == 1 else z.mm(w) * alpha
    return product if beta == 0 else product.add(bias.expand_as(product), alpha=beta)
