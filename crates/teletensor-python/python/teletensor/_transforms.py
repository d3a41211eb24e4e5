"""Forward mode and `torch.func`, which have rules for a layer's parts, and none for the whole."""

import torch
from torch.autograd import forward_ad


def is_transforming() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
