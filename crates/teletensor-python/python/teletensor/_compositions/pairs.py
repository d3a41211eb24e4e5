"""A complex tensor as the real one that the device stores: its last dimension is [real, imag]."""

import torch
from torch import Tensor


def to_pairs(z: Tensor) -> Tensor:
    """A view, unless `z` is lazily conjugated or negated."""
    return torch.view_as_real(z.resolve_conj().resolve_neg())


def from_pairs(pairs: Tensor) -> Tensor:
    *outer, inner = pairs.stride()
    if inner != 1 or any(stride % 2 for stride in (*outer, pairs.storage_offset())):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return from_pairs(torch.stack(torch.ops.aten.broadcast_tensors([real, imag]), -1))
