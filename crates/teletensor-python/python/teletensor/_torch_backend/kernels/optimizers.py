"""Optimizer steps, in place: by PyTorch's fused kernels where those compute the same."""

import torch
from torch import Tensor

from teletensor._torch_backend.kernels.tensors import HALF, Kernels, upcast


def _sgd_step(
    weight: Tensor,
    velocity: Tensor | None,
    gradient: Tensor,
    rate: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> None:
    # The fused kernel takes a velocity only with momentum, and the CPU's is wrong in half precision.
    if (velocity is None or momentum > 0) and not (weight.is_cpu and weight.dtype in HALF):
        torch._fused_sgd_(
            [weight],
            [gradient.contiguous()],
            [] if velocity is None else [velocity],
            weight_decay=weight_decay,
            momentum=0.0 if velocity is None else momentum,
            lr=rate,
            dampening=dampening,
            nesterov=nesterov and velocity is not None,
            maximize=False,
            is_first_step=False,
        )
        return
    step = _decayed(upcast(gradient), weight, weight_decay)
    if velocity is not None:
        moved = upcast(velocity).mul_(momentum).add_(step, alpha=1 - dampening)
        velocity.copy_(moved)
        step = step.add(moved, alpha=momentum) if nesterov else moved
    weight.sub_(step, alpha=rate)


def _decayed(gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
    return gradient if decay == 0 else gradient.add(weight, alpha=decay)


def _adam_step(
    weight: Tensor,
    first: Tensor,
    second: Tensor,
    gradient: Tensor,
    betas: tuple[float, float],
    usual: tuple[float, float, float, bool, int] | None,
    factors: tuple[list[float], list[float], list[float]],
) -> None:
    """`usual` has PyTorch's fields, unless the moments are kept as sums."""
    if usual is not None:
        rate, eps, decay, is_decoupled, step = usual
        (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
            [weight],
            [gradient.contiguous()],
            [first],
            [second],
            [],
            [weight.new_full((), float(step), dtype=torch.float32)],
            lr=rate,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        return
    gains, (kept, decay), (rate, eps) = factors
    gradient = _decayed(upcast(gradient), weight, decay)
    mean = upcast(first).mul_(betas[0]).add_(gradient, alpha=gains[0])
    square = upcast(second).mul_(betas[1]).addcmul_(gradient, gradient, value=gains[1])
    weight.copy_(upcast(weight).mul_(kept).addcdiv_(mean, square.sqrt().add_(eps), value=-rate))
    first.copy_(mean)
    second.copy_(square)


KERNELS: Kernels = {"sgd_step": _sgd_step, "adam_step": _adam_step}
