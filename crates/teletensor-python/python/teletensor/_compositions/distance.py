"""p-norm distances between rows: `cdist` and `pdist`."""

import math
from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten

# The differences of all pairs can be far larger than the result, so they are made in blocks.
_BLOCK_ELEMENTS = 1 << 24


def _takes(x1: Tensor, x2: Tensor, p: float) -> bool:
    """PyTorch's own kernel says what is wrong with the rest."""
    is_alike = x1.dtype == x2.dtype and x1.device == x2.device and x1.shape[-1:] == x2.shape[-1:]
    return is_alike and x1.is_floating_point() and min(x1.dim(), x2.dim()) >= 2 and p >= 0


def _block_rows(x1: Tensor, x2: Tensor) -> int:
    batch = math.prod(torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]))  # type: ignore[no-untyped-call]
    return max(1, _BLOCK_ELEMENTS // max(1, batch * x2.shape[-2] * x2.shape[-1]))


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    return x1.unsqueeze(-2) - x2.unsqueeze(-3)


def _norms(differences: Tensor, p: float) -> Tensor:
    if differences.shape[-1] == 0:
        return differences.new_zeros(differences.shape[:-1])
    norms: Tensor = torch.linalg.vector_norm(differences, p, -1)
    return norms


def _slopes(differences: Tensor, norms: Tensor, p: float) -> Tensor:
    """The derivative of each norm by each difference, which is zero where that is."""
    if p == 0:
        return torch.zeros_like(differences)
    signs = differences.sign()
    if p == 1:
        return signs
    if p == math.inf:
        return signs * (differences.abs() == norms)
    return (signs * (differences.abs() / norms) ** (p - 1)).masked_fill(differences == 0, 0)


@implements(aten._cdist_forward.default)
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Any:
    if not _takes(x1, x2, p):
        return NotImplemented
    blocks = torch.split(x1, _block_rows(x1, x2), -2)
    return torch.cat([_norms(_differences(block, x2), p) for block in blocks], -2).contiguous()


@implements(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    rows = _block_rows(x1, x2)
    blocks = zip(*(torch.split(it, rows, -2) for it in (grad, x1, distances)), strict=True)
    sums = [
        (_slopes(_differences(block, x2), norms.unsqueeze(-1), p) * weights.unsqueeze(-1)).sum(-2)
        for weights, block, norms in blocks
    ]
    return torch.cat(sums, -2)


def _upper_triangle(x: Tensor) -> Tensor:
    """Where the pairs of rows i < j lie in the flattened matrix of all pairs."""
    rows = x.shape[0]
    is_upper = torch.ones(rows, rows, dtype=torch.bool, device=x.device).triu(1)
    return is_upper.flatten().nonzero_static(size=rows * (rows - 1) // 2).flatten()


@implements(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Any:
    if x.dim() != 2 or not _takes(x, x, p):
        return NotImplemented
    return cdist(x, x, p, None).flatten().index_select(0, _upper_triangle(x))


@implements(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    rows, places = x.shape[0], _upper_triangle(x)

    def symmetric(pairs: Tensor) -> Tensor:
        upper = pairs.new_zeros(rows * rows).index_copy_(0, places, pairs).view(rows, rows)
        return upper + upper.T

    return cdist_backward(symmetric(grad), x, x, p, symmetric(distances))
