"""A kernel for each op that the backend lists, by the op's name. The rest are decomposed.

A kernel gets the op's inputs, and then its fields as `src/backend/fields.rs` orders them. Not all
of its outputs are empty, its indices are `int64` and in range, and it sees `uint32` only in copies.

- It reads nothing back from the device, and makes nothing on the host.
- Each result is new and has all of its storage, perhaps in a wider dtype than the op's.
- An element-wise kernel that is given `out` writes there. That may be one of its inputs.
- A kernel that updates its first inputs gives nothing. They are contiguous.
- What it allocates beside its results is estimated in `src/backend/cost.rs`.
"""

from teletensor._torch_backend.kernels import (
    attention,
    creation,
    elementwise,
    indexing,
    matmul,
    norms,
    optimizers,
    reductions,
    windows,
)
from teletensor._torch_backend.kernels.tensors import Kernels

KERNELS: Kernels = {
    **attention.KERNELS,
    **creation.KERNELS,
    **elementwise.KERNELS,
    **indexing.KERNELS,
    **matmul.KERNELS,
    **norms.KERNELS,
    **optimizers.KERNELS,
    **reductions.KERNELS,
    **windows.KERNELS,
}
