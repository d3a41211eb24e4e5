"""Makes and resizes storages. Ours have fake pointers and no allocator, so C++ cannot do either."""

from numbers import Integral
from typing import Any

import torch
from torch import UntypedStorage

from teletensor import _native
from teletensor._schema import DEVICE_TYPE

_Builtin: Any = torch._C.StorageBase

# Without it, a storage cannot change its size, and a tensor that grows takes a larger alias of it.
_CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")


def install() -> None:
    methods = {
        "__new__": staticmethod(_construct),
        "new": _new,
        "resize_": _resize,
        "_byteswap": _byteswap,
    }
    for name, method in methods.items():
        setattr(UntypedStorage, name, method)


def allocate(nbytes: int, device: torch.device) -> UntypedStorage:
    return _native.allocate(nbytes, device.index or 0).untyped_storage()


def reserve(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    """Gives the storage, or an alias of it, with at least `nbytes`."""
    if nbytes <= storage.nbytes():
        return storage
    grown = _native.grow(storage.data_ptr(), nbytes).untyped_storage()
    if not _CAN_SWAP:
        return grown
    _take_memory(storage, grown)
    return storage


def _take_memory(storage: Any, donor: UntypedStorage) -> None:
    # Storages may swap only if they are of one size, or one of them is empty.
    storage._swap_data_ptr_(allocate(0, storage.device))
    storage._swap_data_ptr_(donor)


def _is_ours(storage: UntypedStorage) -> bool:
    return storage.device.type == DEVICE_TYPE


def _construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != DEVICE_TYPE:
        return _Builtin.__new__(cls, *args, **kwargs)
    # A meta storage has PyTorch check the arguments, and holds nothing.
    is_sized = not args or isinstance(args[0], Integral)
    local = cls(*args, **{**kwargs, "device": "meta" if is_sized else "cpu"})
    storage = allocate(local.nbytes(), torch.device(device))
    return storage if is_sized else storage.copy_(local)


def _new(storage: UntypedStorage) -> Any:
    return allocate(0, storage.device) if _is_ours(storage) else _Builtin.new(storage)


def _resize(storage: UntypedStorage, nbytes: int) -> Any:
    if not _is_ours(storage):
        return _Builtin.resize_(storage, nbytes)
    if not isinstance(nbytes, int) or nbytes < 0:
        raise RuntimeError(f"a storage's size is a count of bytes, which {nbytes!r} is not")
    if nbytes == storage.nbytes():
        return storage
    if not _CAN_SWAP:
        raise NotImplementedError(
            f"torch {torch.__version__} cannot resize a storage of {storage.device}: "
            "resize its tensor, or upgrade torch"
        )
    if nbytes > storage.nbytes():
        return reserve(storage, nbytes)
    _take_memory(storage, storage[:nbytes].clone())
    return storage


def _byteswap(storage: Any, element_size: int) -> None:
    local = storage.cpu() if _is_ours(storage) else storage
    _Builtin._byteswap(local, element_size)
    if local is not storage:
        storage.copy_(local)
