"""Prints a tensor with one read, of only the elements that are shown."""

import torch
from torch import Tensor, _tensor_str

from teletensor._builtins import never_compile
from teletensor._schema import DEVICE_TYPE


def install() -> None:
    original = _tensor_str._tensor_str

    def tensor_str(tensor: Tensor, indent: int) -> str:
        if tensor.device.type == DEVICE_TYPE:
            tensor = _stand_in(tensor)
        return str(original(tensor, indent))  # type: ignore[no-untyped-call]

    never_compile(tensor_str.__code__)
    _tensor_str._tensor_str = tensor_str


def _stand_in(tensor: Tensor) -> Tensor:
    """A CPU tensor that prints as `tensor` does."""
    edge = _tensor_str.PRINT_OPTS.edgeitems
    threshold = _tensor_str.PRINT_OPTS.threshold
    elided = [dim for dim, size in enumerate(tensor.shape) if size > 2 * edge]
    if tensor.numel() <= threshold or not elided or edge == 0:
        return tensor.cpu()

    # A long dimension becomes two: which end, and where in that end.
    sizes, strides = [], []
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        sizes += [2, edge] if dim in elided else [size]
        strides += [(size - edge) * stride, stride] if dim in elided else [stride]
    shown = tensor.as_strided(sizes, strides).cpu()
    shown = shown.reshape([min(size, 2 * edge) for size in tensor.shape])

    # PyTorch elides only the middle of a tensor that is past the threshold, so add one.
    for dim in elided:
        middle = list(shown.shape)
        middle[dim] = int(threshold) * 2 * edge // shown.numel() + 1
        head, tail = shown.split(edge, dim)  # type: ignore[no-untyped-call]
        shown = torch.cat([head, shown.new_empty(middle), tail], dim)
    return shown
