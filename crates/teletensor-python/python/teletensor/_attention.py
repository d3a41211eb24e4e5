"""Sends `scaled_dot_product_attention` whole, forward and backward, wherever the kernels can."""

from typing import Any

import torch
from torch import Tensor

from teletensor._builtins import never_compile
from teletensor._transforms import is_transforming

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_WITH_BACKWARD = aten._scaled_dot_product_fused_attention_overrideable.default
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# Its registrations last as long as it does.
_library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def install() -> None:
    """Takes the op above autograd, where PyTorch would take it apart."""
    never_compile(_attention.__code__)
    _library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if (
        dropout_p != 0
        or _needs_math()
        or not _suits_kernels(query, key, value, enable_gqa)
        or (attn_mask is not None and (is_causal or not _mask_suits(attn_mask, query, key)))
    ):
        # PyTorch's own kernel checks the arguments, and knows only the math path for our device.
        return _ATTENTION.decompose(*arguments, scale=scale, enable_gqa=enable_gqa)
    if _needs_gradient(query, key, value) or type(query) is not Tensor:
        # A tracer's tensors come this way too: it would take the other op apart.
        return _WITH_BACKWARD(*arguments, scale=scale)[0]
    with torch._C._AutoDispatchBelowAutograd():
        return _ATTENTION(*arguments, scale=scale, enable_gqa=enable_gqa)


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _needs_math() -> bool:
    """Whether the caller chose the math path, or is in a transform that only it has rules for."""
    if is_transforming():
        return True
    backends: Any = torch.backends.cuda
    return bool(backends.math_sdp_enabled()) and not (
        backends.flash_sdp_enabled()
        or backends.mem_efficient_sdp_enabled()
        or backends.cudnn_sdp_enabled()
    )


def _suits_kernels(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not (
        query.dim() == key.dim() == value.dim() == 4
        and query.dtype == key.dtype == value.dtype in _FLOATS
        and query.device == key.device == value.device
    ):
        return False
    batch, heads, _, width = query.shape
    key_batch, key_heads, _, key_width = key.shape
    return (
        0 not in (*query.shape, *value.shape)
        and (batch, width) == (key_batch, key_width)
        and key.shape[:3] == value.shape[:3]
        and (heads == key_heads or (enable_gqa and heads % key_heads == 0))
    )


def _mask_suits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    return (
        2 <= mask.dim() <= 4
        and mask.dtype in (torch.bool, query.dtype)
        and mask.device == query.device
        and not _needs_gradient(mask)
        and all(size == full or size == 1 for size, full in sizes)
    )
