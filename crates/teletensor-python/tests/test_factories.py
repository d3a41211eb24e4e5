"""Wrapped factories pin memory, and still pass for PyTorch's own."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: torch.zeros(2, 3, **options),
        lambda **options: torch.arange(4, **options),
        lambda **options: torch.tensor([1.0, 2.0], **options),
        lambda **options: torch.ones_like(torch.empty(3), **options),
        lambda **options: torch.empty(1).new_full((2,), 7, **options),
    ],
)
def test_a_factory_pins(make, device):
    pinned = make(pin_memory=True)
    assert pinned.is_pinned() and not make().is_pinned()
    assert_close(pinned.to(device, non_blocking=True).cpu(), make())


def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + torch.arange(3, device=x.device) + torch.ones_like(x) + x.new_full([3], 2.0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit._script.script,
        torch.fx.symbolic_trace,
        lambda function: torch.compile(function, fullgraph=True),
    ],
)
def test_factories_compile(convert, device):
    assert convert(shifted)(torch.zeros(3, device=device)).tolist() == [3, 4, 5]


def test_a_default_device_applies(device):
    with torch.device(device):
        made = [torch.zeros(1), torch.tensor(1), torch.fft.fftfreq(4), torch.nn.Linear(1, 1).bias]
    assert {tensor.device for tensor in made} == {device}


@pytest.mark.parametrize("name", ["torch.zeros", "torch.fft.fftfreq", "torch.Tensor.new_ones"])
def test_a_factory_pickles(name):
    factory = eval(name)
    assert pickle.loads(pickle.dumps(factory)) is factory
    assert copy.deepcopy(factory) is factory


def test_a_subclass_finds_a_factory_in_its_table():
    handlers = {torch.ones_like: "ones"}

    class Lazy:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return handlers[function]

    assert torch.ones_like(Lazy()) == "ones"
