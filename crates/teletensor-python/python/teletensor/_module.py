"""`torch.teletensor`: what `torch.cuda` is to CUDA."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from teletensor import _native
from teletensor._devices import (  # noqa: F401
    Device,
    current_device,
    device,
    device_of,
    index_of,
    set_device,
)
from teletensor._streams import (  # noqa: F401
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

# Without this, gradient checkpointing does not restore the generator, and redraws dropout.
_initialized = True


def _is_in_bad_fork() -> bool:
    """PyTorch asks before it seeds. A forked child may seed, since it may connect anew."""
    return False


def init() -> None:
    """Does nothing, since `teletensor.connect` has done it."""


def is_initialized() -> bool:
    return True


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return _native.device_count()


def synchronize(device: Device = None) -> None:
    """Waits for all that is queued on the device."""
    _native.synchronize(index_of(device))


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


def get_device_name(device: Device = None) -> str:
    return _native.device_name(index_of(device))


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), mem_get_info(device)[1])


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def manual_seed(seed: int) -> None:
    _native.set_rng_state(current_device(), int(seed) % 2**64, 0)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        with device(index):
            manual_seed(seed)


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return _native.rng_state(current_device())[0]


def get_rng_state(device: Device = None) -> Tensor:
    """The seed and the count of numbers drawn, as 16 bytes on the CPU. It does not wait."""
    seed, drawn = _native.rng_state(index_of(device))
    state = seed.to_bytes(8, "little") + drawn.to_bytes(8, "little")
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    if new_state.dtype != torch.uint8 or new_state.shape != (16,):
        raise RuntimeError(
            f"a random state is 16 bytes, not {new_state.dtype} of shape {list(new_state.shape)}: "
            "pass what torch.teletensor.get_rng_state gave"
        )
    state = bytes(new_state.tolist())
    seed = int.from_bytes(state[:8], "little")
    drawn = int.from_bytes(state[8:], "little")
    _native.set_rng_state(index_of(device), seed, drawn)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: Device = None) -> int:
    """The bytes of this process's tensors. It does not wait."""
    return _native.allocated(index_of(device))[0]


def max_memory_allocated(device: Device = None) -> int:
    return _native.allocated(index_of(device))[1]


# A client reserves nothing beyond its tensors.
memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def memory_stats(device: Device = None) -> dict[str, int]:
    current, peak = _native.allocated(index_of(device))
    return {
        f"{kind}_bytes.all.{moment}": count
        for kind in ("active", "allocated", "requested", "reserved")
        for moment, count in (("current", current), ("peak", peak))
    }


def reset_peak_memory_stats(device: Device = None) -> None:
    _native.reset_peak(index_of(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """Does nothing, since `memory_stats` accumulates nothing."""


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The device's free bytes, after all of its sessions, and its limit. It asks the server."""
    used, limit = _native.memory(index_of(device))
    return max(limit - used, 0), limit


def empty_cache() -> None:
    """Does nothing, since a server gives up its spare buffers whenever the room is needed."""
