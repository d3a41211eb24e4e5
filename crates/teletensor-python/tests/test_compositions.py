"""What `op_db` does not show of the ops that are composed in Python."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close

import teletensor

pytestmark = pytest.mark.usefixtures("no_fallback")


def reads(device, action):
    before = teletensor.stats(device)["blocking_reads"]
    action()
    return teletensor.stats(device)["blocking_reads"] - before


def same_on_both(device, function, *inputs):
    actual = function(*(each.to(device) for each in inputs))
    expected = function(*(each.clone() for each in inputs))
    assert_close(actual, expected, check_device=False, equal_nan=True)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x > 0,
        lambda x: x > 9,
        lambda x: x[:, 0, 0] > 0,
        lambda x: (slice(None), x[0] > 0),
        lambda x: (..., (x[0, 0] > 0).cpu()),
        lambda x: (torch.tensor([2, -1]), slice(None), torch.tensor([[0], [3]])),
        lambda x: (torch.tensor([1]), x[0, :, 0] > 0),
    ],
)
def test_masks_and_cpu_tensors_index(device, index):
    def run(x):
        filled, copied, added = x.clone(), x.clone(), x.clone()
        filled[index(x)] = 7
        copied[index(x)] = x[index(x)] * 2
        added[index(x)] += torch.tensor(1.0)
        return x[index(x)], filled, copied, added

    same_on_both(device, run, noise(4, 5, 6))


def test_a_number_goes_under_a_mask_with_no_read(device):
    x = noise(4, 5).to(device)

    def write():
        x[x < 0] = 0
        x[:, x[0] > 0] = torch.tensor(1.0)

    assert reads(device, write) == 0


def test_a_mask_of_the_wrong_shape_is_an_index_error(device):
    x = torch.ones(3, device=device)
    with pytest.raises(IndexError, match="shape of the mask"):
        x[torch.ones(2, dtype=torch.bool, device=device)]


@pytest.mark.parametrize(
    "op",
    [
        torch.nonzero,
        torch.bincount,
        torch.repeat_interleave,
        lambda x: x[x > 1],
        lambda x: x.unique(return_inverse=True, return_counts=True),
    ],
)
def test_a_size_that_depends_on_values_takes_one_read(device, op):
    x = torch.tensor([3, 0, 1, 3, 2]).to(device)
    assert reads(device, lambda: op(x)) == 1


def test_a_wrong_output_size_raises_at_the_read(device):
    repeats = torch.tensor([1, 2]).to(device)
    assert torch.repeat_interleave(repeats, output_size=3).tolist() == [0, 1, 1]
    with pytest.raises(IndexError):
        torch.repeat_interleave(repeats, output_size=2).tolist()


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.cummax(1),
        lambda x: x.cummin(1),
        lambda x: x.median(1),
        lambda x: x.nanmedian(1),
        lambda x: x.logcumsumexp(1),
        lambda x: x.unique(),
        lambda x: torch.isin(x, x.repeat(2, 1)[:, 2:]),
        lambda x: x.histc(4, -1, 3),
        lambda x: x.signbit(),
        lambda x: x.fmax(x.flip(1)),
        lambda x: F.avg_pool3d(x.view(1, 1, 2, 6), (1, 1, 2)),
    ],
)
def test_nan_infinity_and_ties_are_as_on_the_cpu(device, op):
    rows = [[1, 1, math.nan, 3, -0.0, math.nan], [-math.inf, -math.inf, 2, 2, math.inf, math.inf]]
    same_on_both(device, op, torch.tensor(rows))


def test_out_and_in_place_forms_cast_resize_and_refuse(device):
    x = torch.tensor([100, 100, 100], dtype=torch.int8).to(device)
    wide = torch.empty(0, dtype=torch.float64, device=device)
    assert torch.cumprod(x, 0, out=wide) is wide
    assert wide.tolist() == [1e2, 1e4, 1e6]
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.neg(x[:2], out=wide).tolist() == [-100, -100]
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.div(x, 3, out=x)
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.add_(0.5)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        x[:1].add_(x.clone())


def test_a_decomposition_never_returns_its_input(device):
    x = torch.ones(1, 4, 1, 1, device=device)
    for result in (x.roll(0, 1), F.channel_shuffle(x, 1), F.unfold(x, 1)):
        result.zero_()
    assert x.flatten().tolist() == [1] * 4


def test_autocast_does_not_reach_inside_a_composition(device):
    left = torch.full((1, 1, 1), 1.0001).to(device)
    with torch.autocast(device.type, torch.float16):
        inside = torch.ops.aten.addbmm.out(left[0], left, left, out=left.new_empty(1, 1))
    assert inside.item() == pytest.approx(1.0001 + 1.0001**2, abs=1e-6)


def test_a_grad_scaler_skips_overflows_and_grows(device):
    def train(weight):
        weight.requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1)
        scaler = torch.amp.GradScaler(weight.device.type, init_scale=8, growth_interval=2)
        scales = []
        for factor in (1, math.inf, 1, 1, 1, math.nan, 1):
            optimizer.zero_grad()
            scaler.scale((weight.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight.detach(), scales

    same_on_both(device, train, noise(5))


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 4, 2), dim=0),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 4, 2), dim=2),
    ],
)
def test_modules_with_fused_cpu_kernels_stay_on_the_device(device, build):
    def run(x):
        torch.manual_seed(0)
        module = build().to(x.device)
        with torch.no_grad():
            inferred = module(x)
        module(x).sin().mean().backward()
        return inferred, [parameter.grad for parameter in module.parameters()]

    same_on_both(device, run, noise(2, 3, 8))


DISTRIBUTIONS = {
    "exponential": (lambda x, g: x.exponential_(2, generator=g), stats.expon(scale=0.5)),
    "cauchy": (lambda x, g: x.cauchy_(1, 2, generator=g), stats.cauchy(1, 2)),
    "log normal": (lambda x, g: x.log_normal_(0, 0.5, generator=g), stats.lognorm(0.5)),
    "uniform": (lambda x, g: x.uniform_(1, 3, generator=g), stats.uniform(1, 2)),
    "normal": (lambda x, g: torch.normal(x + 1, x + 2, generator=g), stats.norm(1, 2)),
    "gamma": (lambda x, g: torch._standard_gamma(x + 3, g), stats.gamma(3)),
    "small gamma": (lambda x, g: torch._standard_gamma(x + 0.2, g), stats.gamma(0.2)),
    "dirichlet": (
        lambda x, g: torch._sample_dirichlet(torch.stack([x + 0.5, x + 2], 1), g)[:, 0],
        stats.beta(0.5, 2),
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_their_distribution_and_their_generator(device, name):
    sample, distribution = DISTRIBUTIONS[name]

    def draw(generator):
        return sample(torch.zeros(10_000, device=device), generator).cpu()

    state = torch.teletensor.get_rng_state()
    generator = torch.Generator().manual_seed(0)
    first = draw(generator)
    assert stats.kstest(first, distribution.cdf).pvalue > 1e-3
    assert not torch.equal(draw(generator), first)
    assert torch.equal(draw(generator.manual_seed(0)), first)
    assert torch.equal(torch.teletensor.get_rng_state(), state)


def test_a_permutation_follows_its_generator(device):
    def draw(seed):
        return torch.randperm(50, generator=torch.Generator().manual_seed(seed), device=device)

    assert sorted(draw(0).tolist()) == list(range(50))
    assert draw(0).tolist() == draw(0).tolist() != draw(1).tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, at, rows: x.index_copy_(1, at, rows),
        lambda x, at, rows: x.index_add_(1, at, rows, alpha=2),
        lambda x, at, rows: x.scatter_(1, at.expand(4, 2), rows),
        lambda x, at, rows: x.scatter_add_(1, at.expand(4, 2), rows),
        lambda x, at, rows: x.__setitem__((slice(None), at - 4), rows[0]),
        lambda x, at, rows: x.t().index_copy_(0, at, rows.t()),
        lambda x, at, rows: x.new_ones(1).expand(4, 4).index_copy(1, at, rows),
    ],
)
def test_a_write_by_index_reaches_views_and_spares_copies(device, write):
    def run(x, at, rows):
        view, copy = x[1:], x.clone()
        return write(x, at, rows), x, view, copy

    same_on_both(device, run, noise(4, 4), torch.tensor([3, 0]), noise(4, 2))


def test_a_mask_of_bytes_is_resized(device):
    mask = torch.arange(250, 256, dtype=torch.uint8).view(1, 1, 2, 3)
    same_on_both(device, lambda x: F.interpolate(x, (3, 5)), mask)


def test_the_largest_magnitude_has_a_gradient(device):
    def run(pairs):
        pairs.requires_grad_()
        torch.linalg.vector_norm(torch.view_as_complex(pairs), math.inf, 1).sum().backward()
        return pairs.grad

    same_on_both(device, run, noise(50, 3, 2))


@pytest.mark.parametrize("norm", [lambda x: F.layer_norm(x, [6]), lambda x: F.group_norm(x, 2)])
def test_a_norm_has_a_gradient_after_its_statistics_were_offloaded(device, norm):
    def run(x):
        with torch.autograd.graph.save_on_cpu():
            y = norm(x.requires_grad_())
        return torch.autograd.grad(y.sin().sum(), x)

    same_on_both(device, run, noise(2, 4, 6))
