"""An op that the device lacks runs on the CPU, as if it had run on the device."""

import re

import pytest
import torch
from torch.testing import assert_close

import teletensor


def add_to_each(xs, by):
    for x in xs:
        x.add_(by)


# Ops of the tests' own, since any of PyTorch's may one day get a kernel.
ops = torch.ops.fallback
library = torch.library.Library("fallback", "FRAGMENT")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CPU")
library.define("announced(Tensor x) -> Tensor")
library.impl("announced", lambda x: x[:2].clone(), "CPU")
library.define("step_(Tensor(a!)[] xs, Tensor by) -> ()")
library.impl("step_", add_to_each, "CPU")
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
    assert grown(device, "cpu_fallbacks", lambda: [ops.announced(x) for _ in range(3)]) == 3
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "announced" in line]
    assert re.search(r"fallback::announced .* 4,000 bytes down, 8 bytes up, [\d.]+ ms", line)


def test_a_result_keeps_its_strides(device):
    x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
    result = ops.twice(x.to(device))
    assert result.device == device
    assert_close(result.cpu(), ops.twice(x), check_stride=True)


def test_writes_reach_the_base_of_a_view(device):
    def run(base):
        ops.step_([base[0], base[1:, 1]], torch.tensor(5.0, device=base.device))
        return base

    assert_close(run(torch.zeros(3, 3, device=device)).cpu(), run(torch.zeros(3, 3)))


def test_out_is_resized_and_returned(device):
    out = torch.empty(0, device=device)
    assert ops.count(5, out=out) is out
    assert_close(out.cpu(), torch.arange(5.0))


def test_a_device_argument_means_the_cpu_meanwhile(device):
    result = ops.ones_beside(torch.ones(2, device=device), device=device)
    assert (result.device, result.tolist()) == (device, [2, 2])


def test_a_view_is_refused_since_its_writes_would_be_lost(device):
    with pytest.raises(NotImplementedError, match="lacks the view fallback::head"):
        ops.head(torch.ones(2, device=device))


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


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.kaiser_window(5, device=x.device),
        lambda x: torch.complex(x, x).conj_physical_(),
        lambda x: torch.mode(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long))).values,
        lambda x: torch.choose_qparams_optimized(x.flatten(), 4, 2, 0.5, 4),
        lambda x: torch.ops.aten.range.out_(0, 3, out=x.new_empty(0)),
    ],
)
def test_kernels_that_assume_a_cpu_do_not_get_our_pointers(device, op):
    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    assert_close(op(x.to(device)), op(x), check_device=False)


def test_a_matrix_with_gaps_has_the_right_gradient(device):
    def run(wide):
        wide.requires_grad_()
        return torch.autograd.grad(torch.linalg.slogdet(wide[:, ::2]).logabsdet, wide)

    wide = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
    assert_close(run(wide.to(device)), run(wide), check_device=False)
