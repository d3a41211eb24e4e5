"""Copies to and from the device, and those on it that native kernels decline."""

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from teletensor import _native
from teletensor._dispatch import implements
from teletensor._schema import DEVICE_TYPE

aten = torch.ops.aten

Convert = Callable[[Tensor], Tensor]

_MAX_RANK = 8
_NATIVE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint8),
}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.double, complex: torch.cdouble}


@dataclasses.dataclass
class _Loading:
    include_threads: bool
    is_open: bool = True


_loading: weakref.WeakKeyDictionary[threading.Thread, _Loading] = weakref.WeakKeyDictionary()
_gathering: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()


def install() -> None:
    module_class: Any = torch.nn.Module
    original = module_class._apply

    @functools.wraps(original)
    def apply(module: torch.nn.Module, fn: Convert, recurse: bool = True) -> Any:
        # A module may override `parameters`.
        own = (each for each in module._parameters.values() if each is not None)
        gradients = [each.grad for each in own if each.grad is not None]
        if gradients:
            fn = functools.partial(_convert_gradients_as_data, gradients, fn)
        with loading_weights():
            return original(module, fn, recurse)

    module_class._apply = apply
    module_class.load_state_dict = loading_weights()(module_class.load_state_dict)


def _convert_gradients_as_data(gradients: list[Tensor], convert: Convert, tensor: Tensor) -> Tensor:
    """A module's gradients move with it, but they tell of its batches, and so are not stored."""
    thread = threading.current_thread()
    loading = _loading[thread]
    if any(tensor is each for each in gradients):
        _loading[thread] = _Loading(include_threads=False, is_open=False)
    try:
        return convert(tensor)
    finally:
        _loading[thread] = loading


@contextlib.contextmanager
def loading_weights(include_threads: bool = False) -> Iterator[None]:
    """Sends this thread's uploads through the weight store, and offers them together at the end.

    With `include_threads`, those of the threads that it starts meanwhile go there too.
    """
    thread = threading.current_thread()
    outer = _loading.get(thread)
    is_outermost = outer is None or not outer.is_open
    if outer and not is_outermost and (outer.include_threads or not include_threads):
        yield
        return
    if include_threads:
        _follow_threads()
    loading = _loading[thread] = _Loading(include_threads)
    try:
        yield
    finally:
        loading.is_open = False
        if outer:
            _loading[thread] = outer
        if is_outermost and not _gathering.get(thread):
            _native.flush_weights()


@contextlib.contextmanager
def gathering_weights() -> Iterator[None]:
    """Offers all weights that this thread loads meanwhile at the end. Its other uploads are data."""
    thread = threading.current_thread()
    _gathering[thread] = _gathering.get(thread, 0) + 1
    try:
        yield
    finally:
        _gathering[thread] -= 1
        if not _is_loading():
            _native.flush_weights()


@functools.cache
def _follow_threads() -> None:
    """Python does not record who started a thread, and another's new thread may upload batches."""
    original: Callable[[threading.Thread], None] = threading.Thread.start

    @functools.wraps(original)
    def start(thread: threading.Thread) -> None:
        loading = _loading.get(threading.current_thread())
        if loading and loading.include_threads:
            _loading[thread] = loading
        original(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _is_loading() -> bool:
    loading = _loading.get(threading.current_thread())
    return loading is not None and loading.is_open


@implements(aten._to_copy.default)
def _to_copy(
    source: Tensor | complex,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    source = _as_tensor(source)
    if layout not in (None, source.layout):
        raise RuntimeError(f"`to` cannot change a layout, from {source.layout} to {layout}")
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format)
    return target.copy_(source)


@implements(aten.clone.default, aten._lazy_clone.default)
def _clone(source: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    return torch.empty_like(source, memory_format=memory_format).copy_(source)


@implements(aten._local_scalar_dense.default)
def _item(source: Tensor) -> Any:
    return aten._local_scalar_dense(source.cpu())


@implements(aten.copy_.default)
def _copy(target: Tensor, source: Tensor | complex, non_blocking: bool = False) -> Any:
    """An upload never waits, and a download always does, so `non_blocking` changes nothing."""
    source = _as_tensor(source)
    # A lazy module's parameter refuses `shape`.
    if source.size() != target.size():
        source = source.expand(target.shape)
    if target.numel() == 0:
        return target
    if not target.is_contiguous() and _without_repeats(target).shape != target.shape:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    if source._is_zerotensor():
        target.zero_()
    elif target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg():
        _copy_with_signs(target, source)
    elif not (_is_ours(target) and _is_ours(source)):
        _copy_across(target, source)
    elif target.dtype == source.dtype or _are_native(target.dtype, source.dtype):
        return _copy_on_device(target, source)
    elif target.device != source.device:
        target.copy_(source.to(target.device))
    elif target.is_complex() or source.is_complex():
        _convert_complex(target, source)
    else:
        return NotImplemented
    return target


def _as_tensor(source: Tensor | complex) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return torch.tensor(source, dtype=_NUMBER_DTYPES[type(source)], device="cpu")


def _is_ours(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == DEVICE_TYPE


def _are_native(*dtypes: torch.dtype) -> bool:
    return _NATIVE_DTYPES.issuperset(dtypes)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides)


def _copy_with_signs(target: Tensor, source: Tensor) -> None:
    """Copies where a tensor's memory holds the conjugate or the negation of its values."""

    def stored(tensor: Tensor) -> Tensor:
        tensor = tensor.conj() if tensor.is_conj() else tensor
        return tensor._neg_view() if tensor.is_neg() else tensor

    if source.dtype != target.dtype:
        source = source.resolve_conj().resolve_neg()
    written = stored(target).copy_(stored(source))
    parts = torch.view_as_real(written) if written.is_complex() else written
    if target.is_conj() != source.is_conj():
        parts.select(-1, 1).neg_()
    if target.is_neg() != source.is_neg():
        parts.neg_()


def _convert_complex(target: Tensor, source: Tensor) -> None:
    if target.is_complex() and source.is_complex():
        torch.view_as_real(target).copy_(torch.view_as_real(source))
    elif target.is_complex():
        target.real.copy_(source)
        target.imag.zero_()
    elif target.dtype == torch.bool:
        target.copy_(source.real.bool() | source.imag.bool())
    else:
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=1)
        target.copy_(source.real)


def _copy_on_device(target: Tensor, source: Tensor) -> Any:
    if target.dim() <= _MAX_RANK and _are_native(target.dtype):
        return NotImplemented
    into, out_of = _native_views(target, source)
    if into.dim() <= _MAX_RANK:
        into.copy_(out_of)
        return target
    shortest = min(range(into.dim()), key=into.size)
    for part, piece in zip(into.unbind(shortest), out_of.unbind(shortest), strict=True):
        part.copy_(piece)
    return target


def _copy_across(target: Tensor, source: Tensor) -> None:
    """Sends each element once, in the narrower dtype, and leaves the rest to the target's side."""
    source = _without_repeats(source)
    if source.dtype != target.dtype:
        source = source.to(_dtype_to_send(target, source))
    if source.dtype == target.dtype and source.shape == target.shape:
        _send(target, source, as_weight=_is_loading())
    else:
        staged = torch.empty_like(source, device=target.device)
        _send(staged, source, as_weight=False)
        target.copy_(staged)


def _dtype_to_send(target: Tensor, source: Tensor) -> torch.dtype:
    is_upload = _is_ours(target)
    remote, local = (target.dtype, source.dtype) if is_upload else (source.dtype, target.dtype)
    # To widen a weight on the device would be its first use, which costs a round trip.
    if is_upload and _is_loading():
        return remote
    return local if local.itemsize < remote.itemsize and _are_native(local, remote) else remote


def _send(target: Tensor, source: Tensor, as_weight: bool) -> None:
    """Uploads or downloads, between tensors of one shape and dtype."""
    if not (target.is_contiguous() and target.dim() <= _MAX_RANK and _are_native(target.dtype)):
        target, source = _native_views(target, source)
    if source.dim() > _MAX_RANK:
        source = source.contiguous()
        staged = torch.empty_like(source, device=target.device)
        _send(staged, source, as_weight=False)
        target.copy_(staged)
    elif _is_ours(target):
        _native.upload(target, source.cpu().contiguous(), as_weight)
    elif target.is_cpu and target.is_contiguous():
        _native.Read(source).finish(target)
    else:
        received = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        _native.Read(source).finish(received)
        target.copy_(received)


def _native_views(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Views of two tensors of one shape: in native dtypes, in the target's order, of least rank."""
    target, source = _with_native_dtype(target), _with_native_dtype(source)
    sizes: list[int] = []
    target_strides: list[int] = []
    source_strides: list[int] = []
    for dim in sorted(range(target.dim()), key=target.stride, reverse=True):
        size, into, out_of = target.size(dim), target.stride(dim), source.stride(dim)
        if size == 1:
            continue
        if sizes and target_strides[-1] == size * into and source_strides[-1] == size * out_of:
            size *= sizes.pop()
            del target_strides[-1], source_strides[-1]
        sizes.append(size)
        target_strides.append(into)
        source_strides.append(out_of)
    return target.as_strided(sizes, target_strides), source.as_strided(sizes, source_strides)


def _with_native_dtype(tensor: Tensor) -> Tensor:
    if _are_native(tensor.dtype):
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])
