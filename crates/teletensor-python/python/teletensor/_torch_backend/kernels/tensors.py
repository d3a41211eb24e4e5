"""The dtypes and layouts that kernels bring tensors into, and gradients by PyTorch's autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernels = dict[str, Callable[..., Any]]

HALF = (torch.float16, torch.bfloat16)
# The most elements that a kernel which works in chunks takes at once.
CHUNK = 1 << 22


def chunk_len(device: torch.device) -> int:
    """A CPU's chunks stay in its cache, and a GPU's are worth their launches."""
    return CHUNK // 16 if device.type == "cpu" else CHUNK


def widest_float(device: torch.device) -> torch.dtype:
    lacks_f64 = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks_f64 else torch.float64


def upcast(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF else x


def unexpanded(x: Tensor, kept: int | None = None) -> Tensor:
    """With one element of each dimension that it is expanded along, but for `kept`."""
    for dim, stride in enumerate(x.stride()):
        if stride == 0 and dim != kept and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x


def owned(x: Tensor) -> Tensor:
    """A new tensor, or a copy of it if it is not all of its storage."""
    is_whole = x.untyped_storage().nbytes() == x.nbytes and 0 not in x.stride()
    return x if is_whole else x.clone(memory_format=torch.contiguous_format)


def pullback(
    function: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor
) -> list[Tensor]:
    """The gradients of `inputs`. Our gradient ops keep nothing of the forward op, so it runs again."""
    leaves = [it.detach().requires_grad_() for it in inputs]
    with torch.enable_grad():
        y = function(*leaves)
    if not y.requires_grad:
        return [it.new_zeros(it.shape) for it in inputs]
    found = torch.autograd.grad(y, leaves, gradient.to(y.dtype), materialize_grads=True)
    return [owned(it.detach()) for it in found]
