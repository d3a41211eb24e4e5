"""Evenly spaced integers. PyTorch's decomposition steps in f32, and so truncates to others."""

from typing import Any

import torch

from teletensor._dispatch import implements


@implements(torch.ops.aten.linspace.default)
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Any:
    dtype = options.get("dtype")
    is_integer = dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    if not is_integer or steps < 2 or isinstance(start + end, complex):
        return NotImplemented
    start, end = int(start), int(end)
    places = torch.arange(steps, dtype=torch.float64, device=options["device"])
    step = (end - start) / (steps - 1)
    # Each half steps from its own end, so both ends are exact.
    spaced = torch.where(places < steps // 2, start + step * places, end - step * places.flip(0))
    return spaced.to(dtype)
