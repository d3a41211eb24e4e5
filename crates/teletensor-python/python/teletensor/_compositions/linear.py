"""The gradients of a `linear` that its native kernel declines. The CPU has no such op to try."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from teletensor._dispatch import implements


@implements(torch.ops.aten.linear_backward.default)
def linear_backward(
    x: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows, outputs, inputs = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1]), x.shape[-1]
    grad_rows = grad.reshape(rows, outputs)
    grad_x = grad_weight = None
    if wanted[0]:
        grad_x = grad_rows.mm(weight.reshape(outputs, inputs).conj()).reshape(x.shape)
    if wanted[1]:
        grad_weight = grad_rows.T.mm(x.reshape(rows, inputs).conj()).reshape(weight.shape)
    return grad_x, grad_weight, grad_rows.sum(0) if wanted[2] else None
