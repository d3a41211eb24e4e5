"""The kernels and devices behind `serve --device torch:DEVICE`. `src/backend.rs` calls them.

Only a server imports this, and it never registers the `teletensor` device.
"""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from teletensor._torch_backend.device import Device


def _import_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError(f"PyTorch is not installed: run `{sys.executable} -m pip install torch`")
    # Between kernels, OpenMP's threads would spin fifteen times as long, on cores that other
    # sessions need.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    try:
        import torch
    except Exception as error:
        raise RuntimeError(f"PyTorch does not import, so install it again: {error}") from error
    if torch.__version__ < "2.10":
        raise RuntimeError(f"PyTorch is {torch.__version__}: upgrade it to 2.10 or later")


def accelerators() -> list[tuple[str, str, str, int]] | None:
    """The name, hardware, API and memory of each accelerator. None leaves the GPUs to wgpu."""
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        _import_torch()
        from teletensor._torch_backend import device

        found = [(str(it), *device.describe(it)) for it in device.accelerators()]
        if not found and not device.is_cuda_restricted():
            return None
        if not found and os.environ["CUDA_VISIBLE_DEVICES"] not in ["", "-1"]:
            advice = "check the driver, or name a GPU with --device wgpu:N"
            print(f"warning: PyTorch sees none of CUDA_VISIBLE_DEVICES: {advice}", file=sys.stderr)
        return found
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        print(f"warning: PyTorch's devices are left out: {cause}", file=sys.stderr)
        return None


def open_device(name: str, memory_limit: int | None, threads: int | None) -> "Device":
    _import_torch()
    from teletensor._torch_backend import device

    return device.Device(device.find(name), memory_limit, threads)
