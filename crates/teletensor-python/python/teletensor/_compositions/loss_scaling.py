"""The two ops of `torch.amp.GradScaler`. Neither reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def check_and_unscale_(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if not grads:
        return
    # Zero times a number is zero, and times anything else NaN.
    total = torch.stack([(grad * 0).sum() for grad in grads]).sum()
    found_inf.masked_fill_(total.isnan(), 1)
    for grad in grads:
        grad.mul_(inverse_scale.reshape(()))


@implements(aten._amp_update_scale_.default)
def update_scale_(
    scale: Tensor,
    good_steps: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    growth_interval: int,
) -> Tensor:
    overflowed = (found_inf != 0).reshape(())
    is_due = (good_steps + 1 == growth_interval).reshape(())
    grown = scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    good_steps.add_(1).masked_fill_(overflowed | is_due, 0)
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))
