"""Ops that only arrange a tensor over a storage.

PyTorch's CPU kernels for them touch no memory, as long as the storage is large enough.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._ops import OpOverload

from teletensor import _native, _storage
from teletensor._dispatch import implements

aten = torch.ops.aten

_METADATA_ONLY = [
    aten.view.default,
    aten.as_strided.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
]


def install() -> None:
    for op in _METADATA_ONLY:
        implements(op)(functools.partial(op._op_dk, DispatchKey.CPU))


def _arrange(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = op._op_dk(DispatchKey.CPU, *args, **kwargs)
    return result


def _point_at(
    tensor: Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int]
) -> Tensor:
    return _arrange(aten.set_.source_Storage_storage_offset, tensor, storage, offset, size, stride)


@implements(aten.empty.memory_format)
def _empty(size: Sequence[int], **options: Any) -> Tensor:
    return _allocate(aten.empty.memory_format, size, **options)


@implements(aten.empty_strided.default)
def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return _allocate(aten.empty_strided.default, size, stride, **options)


def _allocate(op: OpOverload, *args: Any, device: torch.device, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    layout = op(*args, device=torch.device("meta"), **options)
    storage = _storage.allocate(layout.untyped_storage().nbytes(), device)
    # Through the dispatcher, autograd would take the result for a view.
    no_bytes = _native.allocate(0, device.index or 0)
    tensor = aten.view.dtype._op_dk(DispatchKey.CompositeExplicitAutograd, no_bytes, layout.dtype)
    return _point_at(tensor, storage, 0, layout.shape, layout.stride())


def _bytes_spanned(tensor: Tensor, offset: int, size: Sequence[int], stride: Sequence[int]) -> int:
    if stride:
        layout = torch.empty_strided(size, stride, dtype=tensor.dtype, device="meta")
    else:
        layout = torch.empty(size, dtype=tensor.dtype, device="meta")
    return layout.untyped_storage().nbytes() + offset * tensor.itemsize if layout.numel() else 0


@implements(aten.resize_.default)
def _resize(tensor: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    offset = int(tensor.storage_offset())
    if tuple(size) != tensor.shape:
        nbytes = _bytes_spanned(tensor, offset, size, ())
        storage = _storage.reserve(tensor.untyped_storage(), nbytes)
        _point_at(tensor, storage, offset, size, ())
    return _arrange(aten.resize_.default, tensor, size, **options)


@implements(aten.set_.source_Storage_storage_offset)
def _set_storage(
    tensor: Tensor,
    storage: UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> Tensor:
    if storage.device == tensor.device:
        storage = _storage.reserve(storage, _bytes_spanned(tensor, offset, size, stride))
    return _point_at(tensor, storage, offset, size, stride)


@implements(aten.set_.source_Storage)
def _set_whole_storage(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    return _point_at(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], ())


@implements(aten.set_.source_Tensor)
def _set_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to one of {tensor.dtype}")
    return _arrange(aten.set_.source_Tensor, tensor, source)


@implements(aten.set_.default)
def _set_empty(tensor: Tensor) -> Tensor:
    return _set_whole_storage(tensor, _storage.allocate(0, tensor.device))


@implements(aten.record_stream.default)
def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """A device has one queue, so no other can still be using a tensor that is freed."""
