"""Special functions and distances agree with the CPU over their whole domains."""

import math
from functools import partial

import pytest
import torch
from torch import special
from torch.testing import assert_close

from teletensor._compositions import distance

pytestmark = pytest.mark.usefixtures("no_fallback")

FLOATS = [torch.float32, torch.float64]
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan]


def wide_range(dtype):
    """Every magnitude, the halves and integers, and many points where series meet."""
    top = math.log10(torch.finfo(dtype).max)
    sizes = torch.cat(
        [
            torch.logspace(1 - top, top - 1, 300, dtype=torch.float64),
            torch.linspace(0.013, 30, 500, dtype=torch.float64),
            torch.arange(1, 41) / 2,
            1 - torch.logspace(-16, -1, 40, dtype=torch.float64),
        ]
    )
    return torch.cat([sizes, -sizes, torch.tensor(EDGES)]).to(dtype)


def on(device, function, *operands):
    return function(*(it.to(device) for it in operands))


def agree(actual, expected, **tolerances):
    assert_close(actual, expected, equal_nan=True, check_device=False, **tolerances)


# The absolute error that is allowed in f64, where a function crosses zero.
UNARY = {
    "erfc": 0,
    "erfcx": 0,
    "erfinv": 0,
    "ndtri": 0,
    "log_ndtr": 0,
    "exp2": 0,
    "gammaln": 1e-14,
    "digamma": 1e-13,
    "i0": 0,
    "i0e": 0,
    "i1": 0,
    "i1e": 0,
    "modified_bessel_i0": 0,
    "modified_bessel_i1": 0,
    "modified_bessel_k0": 0,
    "modified_bessel_k1": 0,
    "scaled_modified_bessel_k0": 0,
    "scaled_modified_bessel_k1": 0,
    "spherical_bessel_j0": 1e-15,
    # These are the errors of PyTorch's own kernels.
    "bessel_j0": 1e-6,
    "bessel_j1": 1e-6,
    "bessel_y0": 1e-6,
    "bessel_y1": 1e-6,
    "entr": 0,
    "logit": 1e-7,
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY)
def test_a_function_has_all_but_the_last_digits(device, name, dtype):
    function, x = getattr(special, name), wide_range(dtype)
    if name == "digamma":
        # The CPU loses digits just above a pole.
        x = x[~((x > -1) & (x < -0.999))]
    rtol = 1e-12 if dtype == torch.float64 else 3e-7
    atol = UNARY[name] + torch.finfo(dtype).tiny
    agree(on(device, function, x), function(x.double()).to(dtype), rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
@pytest.mark.parametrize("function", [torch.erfc, torch.lgamma, torch.i0, torch.exp2])
def test_results_have_the_dtype_of_the_cpu(device, function, dtype):
    x = torch.arange(-3, 9).to(dtype).view(3, 4).T
    agree(on(device, function, x), function(x), check_stride=True)


@pytest.mark.parametrize("n", range(1, 6))
def test_polygamma(device, n):
    x = wide_range(torch.float64)
    # The CPU takes a step for each unit below zero, and gives NaN for the limit of 0.
    x = x[~((x < -1000) | (x == math.inf))]
    function = partial(torch.polygamma, n)
    # The CPU's trigamma has only nine digits.
    agree(on(device, function, x), function(x), rtol=1e-8 if n == 1 else 1e-12, atol=1e-9)


def test_zeta(device):
    s = torch.tensor([-2, 0.5, 1, 1.001, 1.5, 2, 3, 7.5, 20, 61, 300, math.nan]).double()[:, None]
    q = torch.tensor([-30.25, -3, -0.7, 0, 1e-3, 0.5, 1, 2, 9.5, 40, 1e3, 1e9, math.nan]).double()
    agree(on(device, special.zeta, s, q), special.zeta(s, q), rtol=1e-12, atol=1e-300)
    agree(special.zeta(q.to(device), 2), special.zeta(q, 2))


@pytest.mark.parametrize("name", [name for name in special.__all__ if "_polynomial_" in name])
def test_a_polynomial(device, name):
    function = getattr(special, name)
    x = torch.cat([torch.arange(-24, 25) / 8, torch.tensor([1e4, *EDGES])]).double()
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.5, 7, 12, 25])[:, None]
    agree(on(device, function, x, degrees), function(x, degrees), rtol=1e-11, atol=1e-11)
    agree(function(x.to(device), 4), function(x, 4))


def extremes(dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([info.tiny * info.eps, info.tiny / 3, info.tiny, 0.75, 1, 3], dtype=dtype)
    sizes = torch.cat([sizes, torch.tensor([info.max / 2, info.max], dtype=dtype)])
    return torch.cat([sizes, -sizes, torch.tensor(EDGES, dtype=dtype)])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16, torch.bfloat16])
def test_functions_of_the_bits_are_exact(device, dtype):
    x = extremes(dtype)
    neighbours = on(device, torch.nextafter, x[:, None], x)
    agree(neighbours, torch.nextafter(x[:, None], x), rtol=0, atol=0)
    agree(tuple(on(device, torch.frexp, x)), tuple(torch.frexp(x)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [torch.hypot, torch.xlogy, special.xlog1py, torch.heaviside])
def test_a_function_of_two_extremes(device, function, dtype):
    x, info = extremes(dtype), torch.finfo(dtype)
    expected = function(x[:, None], x)
    agree(on(device, function, x[:, None], x), expected, rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("function", [torch.gcd, torch.lcm])
def test_euclid_ends_on_its_slowest_operands(device, function, dtype):
    info = torch.iinfo(dtype)
    values = [0, 6, info.max, info.min + 1]
    # Neighbours among the Fibonacci and the Pell numbers take the most steps.
    for weight in (1, 2):
        low, high = 1, weight
        while weight * high + low <= info.max:
            low, high = high, weight * high + low
        values += [low, high]
    x = torch.tensor(values, dtype=dtype)
    agree(on(device, function, x[:, None], x), function(x[:, None], x))


def test_a_distribution_trains(device):
    def gradient(place):
        raw = torch.tensor([[0.3, 2.0, 7.5], [1.0, 40.0, 0.01]], device=place, requires_grad=True)
        torch.distributions.Dirichlet(raw).entropy().sum().backward()
        return raw.grad

    agree(gradient(device), gradient("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, math.inf])
def test_distances_and_their_gradients_are_made_in_blocks(device, monkeypatch, p):
    monkeypatch.setattr(distance, "_BLOCK_ELEMENTS", 40)
    torch.manual_seed(0)
    points = torch.randn(2, 5, 3).double()

    def results(place):
        x = points.to(place, copy=True).requires_grad_()
        distances = [torch.cdist(x, x[0, :3], p), torch.pdist(x[1], p)]
        return [*distances, *(torch.autograd.grad(it.sin().sum(), x)[0] for it in distances)]

    agree(results(device), results("cpu"))
