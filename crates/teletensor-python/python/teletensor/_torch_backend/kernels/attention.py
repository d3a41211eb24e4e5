"""Attention, by PyTorch's fused kernels wherever they can express it."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from teletensor._torch_backend.kernels.tensors import (
    HALF,
    Kernels,
    owned,
    pullback,
    unexpanded,
    upcast,
)

# The mask, the position, the block table, the scale, the soft cap, whether it is causal, the window.
Options = tuple[Tensor | None, Tensor | None, Tensor | None, float, float | None, bool, int | None]


def _sequences(cache: Tensor, table: Tensor) -> Tensor:
    """Each sequence's blocks of a paged cache, one after the other."""
    return cache[table].transpose(1, 2).flatten(2, 3)


def _visible(q: Tensor, keys: int, position: Tensor | None, window: int | None) -> Tensor:
    """Which keys each query of causal attention sees."""
    own = torch.arange(q.shape[2], device=q.device).view(1, 1, -1, 1)
    if position is not None:
        own = own + position.reshape(-1, 1, 1, 1)
    places = torch.arange(keys, device=q.device)
    return places <= own if window is None else (places <= own) & (places > own - window)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    mask, position, table, scale, softcap, causal, window = options
    if table is not None:
        k, v = _sequences(k, table), _sequences(v, table)
    if k.shape[2] == 0 or q.shape[:3].numel() == 0:
        return q.new_zeros([*q.shape[:3], v.shape[3]])
    if causal and position is None and k.shape[2] > q.shape[2]:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    keys = k.shape[2]
    # The CPU's kernel would round the weights to half precision.
    if q.is_cpu or softcap is not None:
        q = upcast(q)
    k, v = k.to(q.dtype), v.to(q.dtype)
    if mask is not None:
        mask = unexpanded(mask)[(None,) * (4 - mask.dim())][..., :keys]
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask

    is_fused = softcap is None and q.shape[3] > 0 and v.shape[3] > 0
    if causal and not (is_fused and mask is None and position is None and window is None):
        causal = False
        visible = _visible(q, keys, position, window)
        if position is not None:
            # A cache may hold NaN where no query looks, and a weight of zero would not stop that.
            unseen = ~visible.any(2).unsqueeze(3)
            k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
        if mask is not None and mask.is_floating_point():
            mask = torch.where(visible, mask, -math.inf)
        else:
            mask = visible if mask is None else mask & visible
    if is_fused:
        return _fused(q, k, v, mask, causal, scale)
    return _unfused(q, k, v, mask, scale, softcap)


def _each_head(q: Tensor, cache: Tensor) -> Tensor:
    group = q.shape[1] // cache.shape[1]
    return cache.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)


def _grouped(x: Tensor, cache: Tensor) -> Tensor:
    """With the heads that share one of `cache` as more queries of a single head."""
    return torch.unflatten(x, 1, (cache.shape[1], -1)).flatten(2, 3)


def _ungrouped(x: Tensor, q: Tensor) -> Tensor:
    return x.reshape(*q.shape[:3], x.shape[3])


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if not scale > 0:
        # The kernels would scale the infinities that hide keys.
        q, scale = q * scale, 1.0
    # Only the flash kernels let heads share keys.
    if k.shape[1] != q.shape[1] and not (q.is_cpu or (mask is None and q.dtype in HALF)):
        if not causal and q.shape[2] <= q.shape[3]:
            # The mask of so few queries is smaller than the cache, so it is the one to repeat.
            mask = None if mask is None else _grouped(mask.expand(-1, *q.shape[1:3], -1), k)
            return _ungrouped(_fused(_grouped(q, k), k, v, mask, causal, scale), q)
        k, v = _each_head(q, k), _each_head(q, v)
    q, k, v = (_aligned(it) for it in [q, k, v])
    if mask is not None:
        mask = _aligned(mask.expand(-1, -1, -1, k.shape[2]))
    y = scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )
    if mask is None or y.is_cpu:
        return y
    # Not each of a GPU's kernels gives zeros for a query that sees no key.
    seen = mask if mask.dtype == torch.bool else mask != -math.inf
    return torch.where(seen.any(3, keepdim=True), y, 0)


def _aligned(x: Tensor) -> Tensor:
    """A GPU's fused kernels load 16 bytes at once, and an address between those is fatal."""
    steps = [x.storage_offset(), *x.stride()[:3]]
    fits = x.stride(3) == 1 and (x.is_cpu or all(step % 8 == 0 for step in steps))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    scores = _ungrouped(_grouped(q * scale, k) @ k.mT, q)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    sees_none = scores.amax(3, keepdim=True) == -math.inf
    weights = scores.masked_fill(sees_none, 0).softmax(3).masked_fill(sees_none, 0)
    return _ungrouped(_grouped(weights, v) @ v, q)


def _attention_grad(
    q: Tensor, k: Tensor, v: Tensor, gradient: Tensor, options: Options
) -> list[Tensor]:
    return pullback(partial(_attend, options=options), [q, k, v], _aligned(gradient))


KERNELS: Kernels = {
    "attention": lambda *arguments: owned(_attend(*arguments)),
    "attention_grad": _attention_grad,
}
