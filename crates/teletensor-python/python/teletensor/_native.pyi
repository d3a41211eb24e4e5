"""The native module. A device is its index. A call that waits releases the GIL, and ends on Ctrl+C.

A native tensor has at most 8 dimensions and is f64, f32, f16, bf16, i64, i32, i16, i8, u32, u8 or
bool. Kernels and transfers take no other.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Self

__version__: str

def run_command(arguments: Sequence[str]) -> int:
    """Runs the `teletensor` command, and gives its exit code. This needs no PyTorch."""

def bind() -> None:
    """Finds PyTorch's types and its DLPack table. The device must have its name already."""

def connect(spec: str | None, token: str | None) -> int:
    """Opens a session. The same arguments give the same index, with a new session if it is lost."""

def device_count() -> int: ...
def device_name(device: int) -> str: ...
def has_f64(device: int) -> bool: ...
def synchronize(device: int) -> None: ...
def stats(device: int) -> dict[str, int]: ...
def round_trip(device: int) -> float:
    """The seconds that a query takes, with all that is queued before it."""

def memory(device: int) -> tuple[int, int]:
    """The bytes that all of the device's sessions use, and its limit."""

def allocated(device: int) -> tuple[int, int]:
    """The bytes of this process's storages, and their peak. It does not wait."""

def reset_peak(device: int) -> None: ...
def rng_state(device: int) -> tuple[int, int]:
    """The seed, and how many numbers were drawn."""

def set_rng_state(device: int, seed: int, drawn: int) -> None: ...
def set_matmul_precision(device: int, precision: str) -> None: ...
def set_wait_listener(listener: Callable[[int, float], None]) -> None:
    """`listener` is told the device and the seconds of each read that waits 2 ms or more."""

def allocate(nbytes: int, device: int) -> Tensor:
    """A u8 tensor over a new storage. It sends nothing, and reads as zeros."""

def grow(data_ptr: int, nbytes: int) -> Tensor:
    """Makes a storage hold `nbytes` or more. Gives a u8 tensor of `nbytes` that aliases it."""

def upload(target: Tensor, source: Tensor, as_weight: bool) -> None:
    """Copies a contiguous CPU tensor to a native one of its shape and dtype, with any strides.

    Weights that fill their storage are gathered, and offered to the weight store together: at
    `flush_weights`, at their first use, or when they are many.
    """

def flush_weights() -> None: ...

class Read:
    """A read of a native tensor, which is queued when this is made."""

    def __new__(cls, source: Tensor) -> Self: ...
    def is_ready(self) -> bool: ...
    def finish(self, target: Tensor) -> None:
        """Waits, and fills a contiguous CPU tensor of the source's size and dtype."""

def kernel_names() -> list[str]:
    """The ATen ops that have a kernel, such as `add.Tensor`, `add_.Tensor` and `relu`."""

class Kernel:
    """One of those, for `torch.library`. `parameters` are its schema's names and defaults.

    What it cannot do, or what is wrong, it passes untouched to `declined`: a tensor that is not
    native, a CPU tensor that is no scalar, tensors on two devices, a generator, bad shapes.
    """

    def __new__(
        cls, name: str, parameters: Sequence[tuple[str, Any]], declined: Callable[..., Any]
    ) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def shorten_operators() -> None:
    """Makes `+`, `-`, `*` and `/` call their kernels at once, where the dispatcher has no work."""

def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    first_moments: Sequence[Tensor],
    second_moments: Sequence[Tensor],
    steps: Sequence[int],
    rate: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> None:
    """One op for each weight. All are native, and alike in shape and dtype. Steps count from 1."""

def sgd_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    velocities: Sequence[Tensor] | None,
    rate: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> None: ...

class Graph:
    """Runs `function`, and records its kernels. A later call that is alike is only queued.

    Calls are alike if their tensors have the same layouts and aliasing, and their numbers and CPU
    scalars the same values. `function` takes the inputs, and gives a sequence of tensors, numbers
    and None. It must do nothing but run ops on the device. One that transfers is never replayed.
    """

    def __new__(cls, function: Callable[..., Sequence[Any]]) -> Self: ...
    def __call__(self, *inputs: Any) -> list[Any]: ...
    @property
    def replays(self) -> int: ...

class GuardType:
    """A descriptor for a device guard's `type_`, which PyTorch may call with an error pending."""

    def __new__(cls, device_type: object) -> Self: ...
