"""An op that the device lacks runs on the CPU, as if it had run on the device."""

import re

import pytest
import torch
from torch.testing import assert_close

import teletensor


# Ops of the tests' own, since any of PyTorch's may one day get a kernel.
@torch.library.custom_op("fallback::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("fallback::announced", mutates_args=(), device_types="cpu")
def announced(x: torch.Tensor) -> torch.Tensor:
    return x[:2].clone()


@torch.library.custom_op("fallback::step_", mutates_args=("xs",), device_types="cpu")
def step_(xs: list[torch.Tensor], by: torch.Tensor) -> None:
    for x in xs:
        x.add_(by)


library = torch.library.Library("fallback", "FRAGMENT")
library.define("count(int n, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("count", lambda n, *, out: torch.arange(n, out=out), "CPU")
library.define("ones_beside(Tensor x, *, Device device) -> Tensor")
library.impl("ones_beside", lambda x, *, device: torch.ones(2, device=device) + x, "CPU")
library.define("head(Tensor(a) x) -> Tensor(a)")
library.impl("head", lambda x: x[:1], "CPU")


def grown(device, name, action):
    before = teletensor.stats(device)[name]
    action()
    return teletensor.stats(device)[name] - before


def test_each_call_is_counted_and_the_first_is_named_with_its_cost(device, capsys):
    x = torch.ones(1000, device=device)
    assert grown(device, "cpu_fallbacks", lambda: [announced(x) for _ in range(3)]) == 3
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "announced" in line]
    assert re.search(r"fallback::announced .* 4,000 bytes down, 8 bytes up, [\d.]+ ms", line)


def test_a_result_keeps_its_strides(device):
    x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
    result = twice(x.to(device))
    assert result.device == device
    assert_close(result.cpu(), twice(x), check_stride=True)


def test_writes_reach_the_base_of_a_view(device):
    def run(base):
        step_([base[0], base[1:, 1]], torch.tensor(5.0, device=base.device))
        return base

    assert_close(run(torch.zeros(3, 3, device=device)).cpu(), run(torch.zeros(3, 3)))


def test_out_is_resized_and_returned(device):
    out = torch.empty(0, device=device)
    assert torch.ops.fallback.count(5, out=out) is out
    assert_close(out.cpu(), torch.arange(5.0))


def test_a_device_argument_means_the_cpu_meanwhile(device):
    result = torch.ops.fallback.ones_beside(torch.ones(2, device=device), device=device)
    assert (result.device, result.tolist()) == (device, [2, 2])


def test_a_view_is_refused_since_its_writes_would_be_lost(device):
    with pytest.raises(NotImplementedError, match="lacks the view fallback::head"):
        torch.ops.fallback.head(torch.ones(2, device=device))


def test_statistics_that_the_schema_hides_are_updated(device):
    def run(x):
        mean, variance = x.new_zeros(3), x.new_ones(3)
        torch.batch_norm_update_stats(x, mean, variance, 0.5)
        return torch.stack([mean, variance]).cpu()

    x = torch.arange(12.0).view(4, 3)
    assert_close(run(x.to(device)), run(x))


def test_a_number_in_a_tensors_place_promotes_as_a_number(device):
    # Nine dimensions are more than a native kernel takes.
    x = torch.arange(8).view(2, 2, 2, 1, 1, 1, 1, 1, 1)
    for op in (lambda x: x % 2.5, lambda x: x * 1.5, lambda x: torch.xlogy(2, x), lambda x: x & 3):
        assert_close(op(x.to(device)).cpu(), op(x))


def test_a_bad_call_has_the_cpus_error_and_costs_nothing(device, no_fallback):
    large = torch.ones(1024, 512, device=device)

    def multiply():
        with pytest.raises(RuntimeError, match=r"cannot be multiplied \(1024x512 and 1024x512\)"):
            large @ large

    assert grown(device, "blocking_reads", multiply) == 0
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        torch.ones(2, device=device) + torch.ones(3, device=device)


@pytest.mark.parametrize(
    "op",
    [
        torch.add,
        torch.mm,
        torch.fmax,
        torch.isin,
        torch.equal,
        torch.Tensor.mul_,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: torch.exp(x, out=y),
        lambda x, y: x.gather(0, y.long()),
    ],
)
def test_mixed_devices_are_refused(device, op, no_fallback):
    here, there = torch.ones(2, 2), torch.ones(2, 2, device=device)
    for operands in ((here, there), (there, here)):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            op(*operands)


def test_a_random_op_follows_the_devices_seed_and_leaves_the_cpus(device):
    rates = torch.full((64,), 9.0, device=device)

    def draw(seed):
        torch.teletensor.manual_seed(seed)
        return torch.poisson(rates).tolist(), torch.poisson(rates).tolist()

    state = torch.get_rng_state()
    assert grown(device, "cpu_fallbacks", lambda: draw(1)) == 2
    first, second = draw(1)
    assert first != second
    assert draw(1) == (first, second)
    assert draw(2)[0] != first
    assert torch.equal(torch.get_rng_state(), state)
