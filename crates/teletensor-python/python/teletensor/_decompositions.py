"""Runs PyTorch's decompositions, which are written for tracing, as kernels."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from teletensor import _schema

# Only its first result is the op's own, which is all that an exported graph uses.
_INEXACT = {"aten::_scaled_dot_product_flash_attention_for_cpu"}


class _Active(threading.local):
    """The ops that this thread is decomposing. Many reach themselves again, by way of a prim."""

    def __init__(self) -> None:
        self.ops: set[OpOverload] = set()


_active = _Active()


def has(op: OpOverload) -> bool:
    return op in decomposition_table and not op.is_view and op._schema.name not in _INEXACT


def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The op's results, or NotImplemented if its decomposition cannot give them."""
    if op in _active.ops:
        return NotImplemented
    _active.ops.add(op)
    try:
        result = decomposition_table[op](*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, TypeError, ValueError):
        # Decompositions refuse some valid calls. The CPU runs those, and rightly words the rest.
        if op._schema.is_mutable:
            raise
        return NotImplemented
    finally:
        _active.ops.remove(op)
    if result is NotImplemented or op._schema.is_mutable:
        return result
    taken = list(_schema.tensors((*args, *kwargs.values())))
    return _own(result, taken, keeps_order=torch.Tag.pointwise in op.tags)


def _own(result: Any, taken: list[Tensor], keeps_order: bool) -> Any:
    """Copies a result that is a view of a tensor in `taken`, or is laid out as no kernel's is."""
    if isinstance(result, list | tuple):
        owned = [_own(each, taken, keeps_order) for each in result]
        return owned if isinstance(result, list) else tuple(owned)
    if not isinstance(result, Tensor):
        return result
    is_plain = result.is_contiguous() or result.is_contiguous(memory_format=torch.channels_last)
    if keeps_order and not is_plain:
        result = result.clone()
    elif not is_plain:
        result = result.contiguous()
    elif any(torch._C._is_alias_of(result, each) for each in taken):  # type: ignore[attr-defined]
        result = result.clone()
    taken.append(result)
    return result
