"""Bags of embeddings, and `max_norm`."""

from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)
_INDEX_DTYPES = (torch.int32, torch.int64)


@implements(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    bags = offsets.numel() - include_last_offset
    if table.dim() != 2 or indices.dim() != 1 or offsets.dim() != 1 or bags < 1:
        return NotImplemented
    if indices.dtype not in _INDEX_DTYPES or offsets.dtype not in _INDEX_DTYPES:
        return NotImplemented
    if weights is not None and (weights.shape != indices.shape or weights.dtype != table.dtype):
        return NotImplemented

    places = torch.arange(len(indices), device=table.device)
    # One more bag, which is dropped, takes the padding and what follows the last offset.
    bag_of = torch.searchsorted(offsets.long(), places, right=True) - 1
    bag_of = bag_of.masked_fill(indices == padding_idx, bags)
    sizes = places.new_zeros(bags + 1).index_add_(0, bag_of, torch.ones_like(places))[:bags]
    rows = table.index_select(0, indices)
    if weights is not None:
        rows = rows * weights.unsqueeze(1)

    result = table.new_zeros(bags + 1, table.size(1))
    winners = sizes.new_zeros(bags)
    if mode == _MAX:
        spread = bag_of.unsqueeze(1).expand(rows.shape)
        result.scatter_reduce_(0, spread, rows, "amax", include_self=False)
        is_beaten = rows < result.index_select(0, bag_of)
        first = torch.full_like(result, len(indices), dtype=torch.int64)
        first.scatter_reduce_(0, spread, places.unsqueeze(1) + is_beaten * len(indices), "amin")
        winners = torch.cat([indices.long(), places.new_zeros(1)])[first[:bags]]
    else:
        result.index_add_(0, bag_of, rows)
    result = result[:bags] / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else result[:bags]
    return result.clone(), bag_of, sizes, winners


def _of_each_index(per_bag: Tensor, bag_of: Tensor) -> Tensor:
    """Each index's row of `per_bag`, and zeros for one that is in no bag."""
    return torch.cat([per_bag, per_bag.new_zeros(1, per_bag.size(1))]).index_select(0, bag_of)


@implements(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    table_rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse:
        raise NotImplementedError(f"{grad.device} has no sparse gradients: pass sparse=False")
    result = grad.new_zeros(table_rows, grad.size(1))
    if grad.numel() == 0:
        return result
    if mode == _MAX:
        return result.scatter_add_(0, winners, grad.masked_fill((sizes == 0).unsqueeze(1), 0))
    if mode == _MEAN:
        grad = grad / sizes.clamp(min=1).unsqueeze(1)
    rows = _of_each_index(grad, bag_of)
    if weights is not None:
        rows = rows * weights.unsqueeze(1)
    if scale_grad_by_freq:
        uses = sizes.new_zeros(table_rows).index_add_(0, indices, torch.ones_like(bag_of))
        rows = rows / uses[indices].unsqueeze(1)
    return result.index_add_(0, indices, rows)


@implements(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_weights_backward(
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    return (_of_each_index(grad, bag_of) * table.index_select(0, indices)).sum(1)


@implements(aten.embedding_renorm_.default)
def embedding_renorm_(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Any:
    if table.dim() != 2 or indices.dtype not in _INDEX_DTYPES:
        return NotImplemented
    indices = indices.reshape(-1)
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    shrunk = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return table.index_put_((indices,), shrunk)
