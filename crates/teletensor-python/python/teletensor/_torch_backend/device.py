"""PyTorch's devices, and what a server needs to know of one."""

import os

import torch

from teletensor._torch_backend.kernels import KERNELS
from teletensor._torch_backend.queue import Queue, StreamQueue

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u32": torch.uint32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}

# What CUDA's allocator may have beside the limit, for its rounding and the libraries' workspaces.
_HEADROOM = 1 << 30
_hosted: set[torch.device] = set()


def accelerators() -> list[torch.device]:
    """ROCm's are among them as `cuda`. PyTorch applies `CUDA_VISIBLE_DEVICES`."""
    for kind in ["cuda", "xpu", "mps"]:
        module = getattr(torch, kind)
        if module.is_available():
            return [torch.device(kind, index) for index in range(module.device_count())]
    return []


def is_cuda_restricted() -> bool:
    """Whether the GPUs that PyTorch does not see are someone else's."""
    return bool(torch.version.cuda or torch.version.hip) and "CUDA_VISIBLE_DEVICES" in os.environ


def find(name: str) -> torch.device:
    """The device that `name` stands for. Without a name it is the first accelerator."""
    found = accelerators()
    name = name.lower()
    if name in ["cpu", "cpu:0"]:
        return torch.device("cpu")
    for device in found:
        if name in ["", str(device)] or f"{name}:0" == str(device):
            return device
    names = ", ".join(f"torch:{device}" for device in [*found, "cpu"])
    raise RuntimeError(f"PyTorch {torch.__version__} has no {name or 'GPU'} here; it has {names}")


def describe(device: torch.device) -> tuple[str, str, int]:
    """An accelerator's hardware, what drives it, and its memory."""
    driver = f"PyTorch {torch.__version__}"
    if device.type == "mps":
        return "Apple GPU", f"{driver}, MPS", torch.mps.recommended_max_memory()
    properties = getattr(torch, device.type).get_device_properties(device)
    api = "XPU" if device.type == "xpu" else "ROCm" if torch.version.hip else "CUDA"
    return properties.name, f"{driver}, {api}", properties.total_memory


def _stores(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        torch.ones(1, device=device).to(dtype).to(torch.float32).cpu()
    except (TypeError, RuntimeError):
        return False
    return True


class Device:
    def __init__(self, device: torch.device, memory_limit: int | None, threads: int | None) -> None:
        self.device = device
        self.kernels = KERNELS
        self.label = f"torch:{device}"
        # Without one, the CPU has the default of our own backend.
        self.memory_limit = memory_limit
        if device.type == "cpu" and threads is not None:
            torch.set_num_threads(threads)
        self.threads = torch.get_num_threads()
        if device.type == "cpu":
            plural = "" if self.threads == 1 else "s"
            self.name = f"CPU (PyTorch {torch.__version__}, {self.threads} thread{plural})"
        else:
            self._claim_accelerator()
        self.dtypes = {name: dtype for name, dtype in DTYPES.items() if _stores(device, dtype)}

    def _claim_accelerator(self) -> None:
        device = self.device
        if device in _hosted:
            raise RuntimeError("it is hosted already; name each GPU once")
        _hosted.add(device)
        # A GPU that cannot run this build's kernels fails here, and not in each session.
        torch.ones(1, device=device).cpu()
        hardware, api, total = describe(device)
        self.name = f"{hardware} ({api})"
        if self.memory_limit is None:
            free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else total
            self.memory_limit = free // 10 * 9
        if device.type == "cuda":
            # A worker's device map finds it by its second name.
            self.label += f" {device}"
            share = min(1.0, (self.memory_limit * 1.125 + _HEADROOM) / total)
            torch.cuda.set_per_process_memory_fraction(share, device)
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def open_queue(self) -> Queue:
        """Called on a new session's thread, for which these settings hold."""
        torch.set_grad_enabled(False)
        torch.autograd.set_multithreading_enabled(False)
        if self.device.type in ["cuda", "xpu"]:
            torch.accelerator.set_device_index(self.device.index)
            return StreamQueue(self.device)
        return Queue(self.device)

    def allow_tf32(self, is_allowed: bool) -> None:
        """It holds for the whole process. The CPU stays exact."""
        torch.backends.cuda.matmul.allow_tf32 = is_allowed
        torch.backends.cudnn.allow_tf32 = is_allowed
