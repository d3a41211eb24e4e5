"""`torch.accelerator`, whose C++ asks a guard and an allocator that Python cannot supply."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from teletensor import _devices, _module, _native, _streams


class _DefaultGenerator:
    def __init__(self, index: int) -> None:
        self._index = index

    def initial_seed(self) -> int:
        return _native.rng_state(self._index)[0]

    def get_state(self) -> Tensor:
        return _module.get_rng_state(self._index)


def _exchange_device(index: int) -> int:
    previous = _devices.current_device()
    _devices.set_device(index)
    return previous


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getDeviceIndex": _devices.current_device,
    "setDeviceIndex": _devices.set_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getStream": _streams.current_stream,
    "setStream": _streams.set_stream,
    "synchronizeDevice": _module.synchronize,
    "isAllocatorInitialized": _module.is_initialized,
    "emptyCache": _module.empty_cache,
    "emptyHostCache": _module.empty_cache,
    "getDeviceStats": _module.memory_stats,
    "resetAccumulatedStats": _module.reset_accumulated_memory_stats,
    "resetPeakStats": _module.reset_peak_memory_stats,
    "getMemoryInfo": _module.mem_get_info,
    "getDefaultGenerator": _DefaultGenerator,
}


def install() -> None:
    # Below the public functions, so that names which were imported earlier work too.
    for name, function in _FUNCTIONS.items():
        setattr(torch._C, f"_accelerator_{name}", function)
