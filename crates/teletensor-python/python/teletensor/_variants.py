"""Runs an `out` or in-place op as its functional form and a copy."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from teletensor import _schema

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}

# These compute in the dtype of `out`, where others only cast their result to it.
_ACCUMULATE_IN_OUT = {"sum", "nansum", "mean", "prod", "cumsum", "cumprod"}


@functools.cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes to its `out` or `self`."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    if _schema.outs(op):
        packet = op.overloadpacket
    elif name.endswith("_") and not name.endswith("__") and len(op._schema.returns) == 1:
        packet = getattr(torch.ops.aten, name[:-1], None)
    else:
        return None
    for overload in packet.overloads() if packet else ():
        candidate: OpOverload = getattr(packet, overload)
        if not _schema.outs(candidate) and _inputs(candidate) == _inputs(op):
            return candidate
    return None


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    ignored = _FACTORY_OPTIONS if _is_factory(op) else ()
    arguments = (each for each in op._schema.arguments if not each.is_out)
    return [(each.name, str(each.type)) for each in arguments if each.name not in ignored]


@functools.cache
def _is_factory(op: OpOverload) -> bool:
    return any(each.name == "pin_memory" for each in op._schema.arguments)


def run(op: OpOverload, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` through `kernel`, which computes its functional form."""
    outs = [kwargs.pop(name) for name in _schema.outs(op)]
    if not outs:
        result = kernel(*args, **kwargs)
        if result is NotImplemented:
            return result
        if result.shape != args[0].shape:
            raise RuntimeError(
                f"output with shape {list(args[0].shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        return _write(args[0], result)

    targets = list(_schema.tensors(outs))
    functional = functional_form(op)
    assert functional is not None
    if _is_factory(functional):
        kwargs |= {"dtype": targets[0].dtype, "device": targets[0].device}
    elif op.overloadpacket.__name__ in _ACCUMULATE_IN_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    results = kernel(*args, **kwargs)
    results = results if isinstance(results, list | tuple) else [results]
    for target, result in zip(targets, results, strict=True):
        if result is not None:
            _resize(target, result)
            _write(target, result)
    if not op._schema.returns:
        return None
    return outs[0] if len(outs) == 1 else tuple(outs)


def _resize(target: Tensor, result: Tensor) -> None:
    if target.device != result.device:
        raise _schema.mixed_devices(result.device, target.device)
    if target.shape == result.shape:
        return
    if target.numel():
        warnings.warn(
            f"An output with one or more elements was resized from {list(target.shape)} to "
            f"{list(result.shape)}. Pass an `out` of the right shape, or one with no elements.",
            stacklevel=2,
        )
    target.resize_(result.shape)


def _write(target: Tensor, result: Tensor) -> Tensor:
    if target.device != result.device:
        raise _schema.mixed_devices(result.device, target.device)
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    return target.copy_(result)
