"""Orthogonal polynomials, by their three-term recurrences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from teletensor._compositions.series import Operand, float_result, on_one_device
from teletensor._dispatch import implements

aten = torch.ops.aten

# Each degree costs several ops, and above this PyTorch's Hermite polynomials of f32 are NaN.
_MAX_DEGREE = 128

# The polynomial of degree 1, from x.
First = Callable[[Tensor], Tensor]
# That of degree k + 1, from x, k, and those of degrees k and k - 1.
Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]


def _evaluate(first: First, step: Step, is_shifted: bool, x: Operand, n: Operand) -> Any:
    dtype = float_result(x, n)
    operands = on_one_device([x, n], dtype) if dtype in (torch.float32, torch.float64) else None
    if operands is None:
        return NotImplemented
    x, degrees = operands
    if isinstance(n, Tensor):
        # This waits for one number, where the fallback would wait for both operands.
        n = n.max().item() if n.numel() else 0
    if not n <= _MAX_DEGREE:
        return NotImplemented
    if is_shifted:
        x = x + x - 1
    previous, current = torch.ones_like(x), first(x)
    # A degree is truncated, and a negative one gives zero.
    result = torch.where(degrees > -1, previous, 0)
    for k in range(1, int(max(n, 0)) + 1):
        result = torch.where(degrees >= k, current, result)
        previous, current = current, step(x, k, current, previous)
    return result


def _chebyshev(x: Tensor, k: int, current: Tensor, previous: Tensor) -> Tensor:
    return (x + x) * current - previous


def _hermite_h(x: Tensor, k: int, current: Tensor, previous: Tensor) -> Tensor:
    return (x + x) * current - 2 * k * previous


def _hermite_he(x: Tensor, k: int, current: Tensor, previous: Tensor) -> Tensor:
    return x * current - k * previous


def _laguerre(x: Tensor, k: int, current: Tensor, previous: Tensor) -> Tensor:
    return ((1 - x + 2 * k) * current - k * previous) / (k + 1)


def _legendre(x: Tensor, k: int, current: Tensor, previous: Tensor) -> Tensor:
    return ((2 * k + 1) * x * current - k * previous) / (k + 1)


_FAMILIES: dict[str, tuple[First, Step]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: x + x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: x + x, _hermite_h),
    "hermite_polynomial_he": (lambda x: x, _hermite_he),
    "laguerre_polynomial_l": (lambda x: 1 - x, _laguerre),
    "legendre_polynomial_p": (lambda x: x, _legendre),
}

for _name, (_first, _step) in _FAMILIES.items():
    implements(getattr(aten, f"special_{_name}").default)(partial(_evaluate, _first, _step, False))
    if _step is _chebyshev:
        _shifted = getattr(aten, f"special_shifted_{_name}").default
        implements(_shifted)(partial(_evaluate, _first, _step, True))
