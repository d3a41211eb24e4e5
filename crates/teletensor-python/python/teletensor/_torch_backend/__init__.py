"""The kernels and devices behind `serve --device torch:DEVICE`. `src/backend.rs` calls them.

Only a server imports this, and it never registers the `teletensor` device.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from teletensor._torch_backend.device import Device


def _import_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError(f"PyTorch is not installed: run `{sys.executable} -m pip install torch`")
    try:
        import torch
    except Exception as error:
        raise RuntimeError(f"PyTorch does not import, so install it again: {error}") from error
    if torch.__version__ < "2.10":
        raise RuntimeError(f"PyTorch is {torch.__version__}: upgrade it to 2.10 or later")


def accelerators() -> list[tuple[str, str, str, int]]:
    """The name, hardware, API and memory of each accelerator that PyTorch can drive."""
    if importlib.util.find_spec("torch") is None:
        return []
    try:
        _import_torch()
        from teletensor._torch_backend import device

        return [(str(it), *device.describe(it)) for it in device.accelerators()]
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        print(f"warning: PyTorch's devices are left out: {cause}", file=sys.stderr)
        return []


def open_device(name: str, memory_limit: int | None, threads: int | None) -> "Device":
    _import_torch()
    from teletensor._torch_backend import device

    return device.Device(device.find(name), memory_limit, threads)
