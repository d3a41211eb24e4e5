"""Checks on values that are on the device."""

from typing import Any

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


def provided(condition: Tensor, result: Tensor) -> Tensor:
    """`result`, which raises when it is read unless all of `condition` holds. It does not wait."""
    # The device's only check on values is that an index is in range.
    place = condition.all().logical_not().long().reshape(1)
    return result.unsqueeze(0).index_select(0, place).squeeze(0)


@implements(aten._assert_async.default, aten._assert_async.msg)
def assert_async(
    condition: Tensor, message: str = "Expected a nonzero value, but got zero"
) -> None:
    if not condition:
        raise RuntimeError(message)


@implements(aten.equal.default)
def equal(x: Tensor, y: Tensor) -> Any:
    if x.device != y.device:
        return NotImplemented
    return x.shape == y.shape and bool((x == y).all())
