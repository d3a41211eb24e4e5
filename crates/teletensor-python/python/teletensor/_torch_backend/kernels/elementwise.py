"""Functions of each element. Most are PyTorch's own, with no Python in between."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import CHUNK, HALF, Kernels, chunk_len, upcast

# Their names are PyTorch's.
_UNARY = """
    neg abs sign floor ceil round reciprocal sqrt rsqrt exp log log1p sin cos tanh erf sigmoid
    logical_not trunc expm1 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh
"""
_BINARY = """
    add sub mul div pow maximum minimum logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor bitwise_left_shift bitwise_right_shift
"""
_COMPARISONS = "eq ne lt le gt ge"
# The elements for which three kernels are quicker than a slow one.
_MANY = 4096


def _relu(x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.relu() if out is None else x.relu_()


def _gelu(x: Tensor, out: Tensor | None = None) -> Tensor:
    # oneDNN overflows near the top of the range. Only on the CPU is a look at the values free.
    if x.is_cpu and x.is_contiguous() and not x.amax() < torch.finfo(x.dtype).max / 2:
        out = x.clone() if out is None else out
        for part in torch.split(out.view(-1), chunk_len(x.device)):
            part.copy_(torch.nn.functional.gelu(part.double()))
        return out
    gelu: Callable[..., Tensor] = torch.nn.functional.gelu
    return gelu(x, out=out)


def _safe_divisor(divisor: Tensor) -> Tensor:
    """With 1 for zero, and for -1, by which the least integer cannot be divided without a trap."""
    unsafe = divisor == 0
    return divisor.masked_fill(unsafe | (divisor == -1) if divisor.is_signed() else unsafe, 1)


def _floor_divide(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    if b.is_signed():
        a = torch.where(b == -1, -a, a)
    return torch.div(a, _safe_divisor(b), rounding_mode="floor", out=out)


def _remainder(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.remainder(a, b if b.is_floating_point() else _safe_divisor(b), out=out)


def _with_scalar(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    commutes = name in ["add", "mul"]
    takes_number = commutes or name in ["sub", "div"]
    divisions: Kernels = {"floor_divide": torch.floor_divide, "remainder": torch.remainder}
    divides = divisions.get(name)

    def kernel(x: Tensor, scalar: float, is_reversed: bool, out: Tensor | None = None) -> Tensor:
        # The CPU rounds the number to half precision first, and a GPU does not.
        # A GPU would multiply by the reciprocal of a divisor.
        is_exact = x.dtype not in HALF if x.is_cpu else name != "div"
        if takes_number and (commutes or not is_reversed) and is_exact:
            return function(x, scalar, out=out)
        if name == "pow" and scalar == 2 and not is_reversed:
            return torch.mul(x, x, out=out)
        if divides and scalar > 0 and not is_reversed and not x.is_floating_point():
            quotient: Tensor = divides(x, scalar, out=out)
            return quotient
        x = upcast(x)
        other = x.new_full((), scalar)
        return function(other, x, out=out) if is_reversed else function(x, other, out=out)

    return kernel


def _where(a: Tensor, b: Tensor, condition: Tensor, out: Tensor | None = None) -> Tensor:
    is_slow = a.is_cpu and a.dtype == torch.float32 and condition.numel() >= _MANY
    # Above that size, the copies would take too much memory.
    if not is_slow or torch.broadcast_tensors(a, b, condition)[0].numel() > 4 * CHUNK:  # type: ignore[no-untyped-call]
        return torch.where(condition, a, b, out=out)
    # The CPU's kernel branches at each element, and is four times as slow on the mask of a ReLU.
    a, b = a.view(torch.int32), b.view(torch.int32)
    changes = (a ^ b) * condition
    if out is None:
        return changes.bitwise_xor_(b).view(torch.float32)
    torch.bitwise_xor(changes, b, out=out.view(torch.int32))
    return out


def _rope(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    x, cos, sin = upcast(x), upcast(cos), upcast(sin)
    out = x.new_empty(x.shape)
    if is_interleaved:
        a, b, first, second = x[..., ::2], x[..., 1::2], out[..., ::2], out[..., 1::2]
    else:
        a, b, first, second = *x.chunk(2, -1), *out.chunk(2, -1)
    torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
    torch.mul(a, sin, out=second).addcmul_(b, cos)
    return out


_binary: Kernels = {name: getattr(torch, name) for name in _BINARY.split()}
_binary |= {"floor_divide": _floor_divide, "remainder": _remainder}

KERNELS: Kernels = {
    **{name: getattr(torch, name) for name in f"{_UNARY} {_COMPARISONS} atan2 logaddexp".split()},
    **{f"{name}_scalar": getattr(torch, name) for name in _COMPARISONS.split()},
    **_binary,
    **{f"{name}_scalar": _with_scalar(name, function) for name, function in _binary.items()},
    "relu": _relu,
    "silu": lambda x, out=None: torch.nn.functional.silu(x, inplace=out is not None),
    "gelu": _gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "where": _where,
    "rope": _rope,
}
