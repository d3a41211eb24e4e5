"""Pinned memory. A link takes any memory equally fast, so pinning is a copy that says it is so."""

import weakref
from typing import Any

import torch
from torch import Tensor

_library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def install() -> None:
    _library.impl("_pin_memory", _pin, "CPU")
    _library.impl("is_pinned", _is_pinned, "CPU")


def mark(tensor: Tensor) -> Tensor:
    """Makes a new CPU tensor, and its views, say that they are pinned."""
    _pinned.add(tensor.untyped_storage())
    return tensor


def _pin(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    return mark(tensor.clone())


def _is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    return tensor.untyped_storage() in _pinned
