"""The fused optimizer ops, and plain Adam, AdamW and SGD through them: one op for each weight."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from teletensor import _dispatch, _native

aten = torch.ops.aten

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def install() -> None:
    """Sends the steps of `torch.optim` to the fused ops, where its options allow."""
    adam: Any = importlib.import_module("torch.optim.adam")
    adam.adam = _adam_as_fused(adam.adam)
    sgd: Any = importlib.import_module("torch.optim.sgd")
    sgd.sgd = _sgd_as_fused(sgd.sgd)


def _is_native(weights: Sequence[Tensor], *others: Sequence[Tensor | None]) -> bool:
    """Whether each weight, with its like in the other lists, suits a native step."""
    if not weights or weights[0].device.type != "teletensor":
        return False
    device = weights[0].device
    return all(
        tensor is None
        or (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.device == device
            and tensor.dtype == weight.dtype in _FLOATS
            and tensor.dim() <= 8
        )
        for tensors in (weights, *others)
        for weight, tensor in zip(weights, tensors, strict=False)
    )


def _is_plain_step() -> bool:
    """A differentiable optimizer steps with gradients enabled."""
    return not torch.compiler.is_compiling() and not torch.is_grad_enabled()


def _adam_as_fused(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def adam(*lists: Any, **options: Any) -> None:
        if not (_is_plain_step() and len(lists) == 6 and _is_native(*lists[:5])):
            return original(*lists, **options)
        # PyTorch would take the step back on the device, and each count would then need a read.
        if _has_overflowed(options.get("found_inf")):
            return None
        torch._foreach_add_(lists[5], 1)
        is_adamw = options.get("decoupled_weight_decay")
        step: Callable[..., None] = torch._fused_adamw_ if is_adamw else torch._fused_adam_
        step(
            *lists,
            **{name: float(options[name]) for name in ("lr", "beta1", "beta2", "weight_decay")},
            **{name: options[name] for name in ("eps", "amsgrad", "maximize")},
            grad_scale=options.get("grad_scale"),
        )

    return adam


def _sgd_as_fused(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def sgd(*lists: Any, **options: Any) -> None:
        if not (_is_plain_step() and len(lists) == 3 and _is_native(*lists)):
            return original(*lists, **options)
        if _has_overflowed(options.get("found_inf")):
            return None
        weights, gradients, velocities = lists
        step = functools.partial(
            torch._fused_sgd_,
            **{name: float(options[name]) for name in ("lr", "momentum", "weight_decay")},
            **{name: options[name] for name in ("dampening", "nesterov", "maximize")},
            grad_scale=options.get("grad_scale"),
        )
        if options["momentum"] == 0:
            return step(weights, gradients, [], is_first_step=False)
        # A weight's first step is the first in which it has a gradient.
        new = [index for index, velocity in enumerate(velocities) if velocity is None]
        old = [index for index, velocity in enumerate(velocities) if velocity is not None]
        for index in new:
            velocities[index] = torch.empty_like(gradients[index])
        for indices in (new, old):
            if indices:
                chosen = ([tensors[index] for index in indices] for tensors in lists)
                step(*chosen, is_first_step=indices is new)

    return sgd


def _has_overflowed(found_inf: Tensor | None) -> bool:
    return found_inf is not None and bool(found_inf.item())


def _descent_gradients(
    gradients: list[Tensor], grad_scale: Tensor | None, maximize: bool
) -> list[Tensor]:
    """The gradients to step against. As in PyTorch, the caller's own end up unscaled."""
    if grad_scale is not None:
        scale = grad_scale.to(gradients[0].device).reshape(())
        for gradient in gradients:
            gradient.div_(scale)
    return [-gradient for gradient in gradients] if maximize else gradients


def _fused_adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    largest_second_moments: list[Tensor],
    state_steps: list[Tensor],
    *,
    decoupled: bool,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Any:
    lists = (weights, gradients, first_moments, second_moments)
    if not _is_native(*lists):
        return NotImplemented
    if _has_overflowed(found_inf):
        return None
    gradients = _descent_gradients(gradients, grad_scale, maximize)
    rate = float(lr)
    steps = [int(step.item()) for step in state_steps]
    if not amsgrad:
        moments = (first_moments, second_moments)
        betas = (beta1, beta2)
        _native.adam_step(
            weights, gradients, *moments, steps, rate, betas, eps, weight_decay, decoupled
        )
    else:
        rows = zip(weights, gradients, *lists[2:], largest_second_moments, steps, strict=True)
        for weight, gradient, first, second, largest, step in rows:
            if decoupled:
                weight.mul_(1 - rate * weight_decay)
            elif weight_decay:
                gradient = gradient + weight_decay * weight
            first.lerp_(gradient, 1 - beta1)
            second.lerp_(gradient * gradient, 1 - beta2)
            largest.copy_(largest.maximum(second))
            # An f16 would round `eps` to zero.
            wide = largest.to(torch.promote_types(largest.dtype, torch.float32))
            deviation = (wide / (1 - beta2**step)).sqrt() + eps
            weight.sub_(first / deviation, alpha=rate / (1 - beta1**step))
    torch.autograd.graph.increment_version([*weights, *first_moments, *second_moments])
    return None


_dispatch.implements(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(
    functools.partial(_fused_adam, decoupled=False)
)
_dispatch.implements(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(
    functools.partial(_fused_adam, decoupled=True)
)


@_dispatch.implements(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def _fused_sgd(
    weights: list[Tensor],
    gradients: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Any:
    if not _is_native(weights, gradients, velocities):
        return NotImplemented
    if _has_overflowed(found_inf):
        return None
    gradients = _descent_gradients(gradients, grad_scale, maximize)
    if is_first_step:
        # The first velocity is the whole gradient.
        dampening = 0.0
        for velocity in velocities:
            velocity.zero_()
    _native.sgd_step(
        weights,
        gradients,
        velocities or None,
        float(lr),
        momentum,
        dampening,
        weight_decay,
        nesterov,
    )
    torch.autograd.graph.increment_version([*weights, *velocities])
    return None


@_dispatch.implements(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr)
def _fused_adagrad(
    weights: list[Tensor],
    gradients: list[Tensor],
    sums: list[Tensor],
    state_steps: list[Tensor],
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if _has_overflowed(found_inf):
        return
    gradients = _descent_gradients(gradients, grad_scale, maximize)
    for weight, gradient, total, step in zip(weights, gradients, sums, state_steps, strict=True):
        if weight_decay:
            gradient = gradient + weight_decay * weight
        total.addcmul_(gradient, gradient)
        rate = lr / (1 + (step - 1) * lr_decay)
        weight.sub_(rate * gradient / (total.sqrt() + eps))
    torch.autograd.graph.increment_version([*weights, *sums])
