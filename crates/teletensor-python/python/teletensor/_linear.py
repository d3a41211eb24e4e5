"""Sends `linear` whole, forward and backward, where PyTorch's rule for the whole op holds.

That rule has no forward mode, and gives a bias the gradient of one that has a number for each output.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from teletensor import _dispatch
from teletensor._builtins import never_compile
from teletensor._transforms import is_transforming

_LINEAR = torch.ops.aten.linear.default
_KEY = "AutogradPrivateUse1"
# With these keys, nothing lies between autograd and our kernel.
_PLAIN = DispatchKeySet(DispatchKey.PrivateUse1).add(DispatchKey.AutogradPrivateUse1).raw_repr()

# Its registrations last as long as it does.
_library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def install() -> None:
    kernel = _dispatch.native_kernel(_LINEAR)
    with_autograd = torch.library.get_kernel(_LINEAR, _KEY)

    def linear(keys: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if is_transforming():
            return _LINEAR.decompose(x, weight, bias)
        if not torch.is_grad_enabled() and keys.raw_repr() == _PLAIN:
            return kernel(x, weight, bias)
        if weight.dim() != 2 or (bias is not None and bias.size() != weight.size()[:1]):
            return _LINEAR.decompose(x, weight, bias)
        return with_autograd.call_boxed(keys, x, weight, bias)

    never_compile(linear.__code__)
    _library.impl("linear", linear, _KEY, with_keyset=True)
