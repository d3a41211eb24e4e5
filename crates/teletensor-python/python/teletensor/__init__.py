"""A PyTorch device that may be on another machine.

    device = teletensor.connect("ws://127.0.0.1:3000")
    model.to(device)

Importing this package does not import PyTorch, and changes nothing in it until `connect` succeeds.
"""

import threading
from typing import TYPE_CHECKING

from teletensor import _hooks, _native
from teletensor._native import __version__

if TYPE_CHECKING:
    import torch

__all__ = ["__version__", "connect", "stats"]

_connecting = threading.RLock()
_is_registered = False


def connect(spec: str | None = None, token: str | None = None) -> "torch.device":
    """Opens a session on a device, and gives that device.

    `spec` is a device string, such as `ws://HOST:PORT`, `iroh://TICKET`, `wgpu:0` or `cpu`. The
    default is `TELETENSOR_DEVICE`, or else this machine. The default `token` is `TELETENSOR_TOKEN`,
    or that of a server which this user runs on this machine.

    The first device is `teletensor:0`, which `"teletensor"` also means. The same arguments give the
    same device again, with a new session if its session was lost.
    """
    global _is_registered
    with _connecting:
        if not _is_registered:
            _hooks.check()
        seeds = _seeds()
        index = _native.connect(spec, token)
        # A session starts with a random seed, which tells it from one that it replaces.
        is_new = seeds.get(index) != _seeds()[index]

        import torch

        from teletensor import _backend

        if not _is_registered:
            _backend.register()
            _is_registered = True
        if is_new:
            _backend.apply_settings(index)
        return torch.device("teletensor", index)


def _seeds() -> dict[int, int]:
    return {index: _native.rng_state(index)[0] for index in range(_native.device_count())}


def stats(device: "torch.device | str | int | None" = None) -> dict[str, int]:
    """Counts what a device has done: `bytes_sent`, `blocking_reads`, `cpu_fallbacks` and more."""
    if not _is_registered:
        raise RuntimeError("there is no Teletensor device yet: call teletensor.connect() first")

    from teletensor import _devices, _fallback

    index = _devices.index_of(device)
    return {**_native.stats(index), "cpu_fallbacks": _fallback.count(index)}
