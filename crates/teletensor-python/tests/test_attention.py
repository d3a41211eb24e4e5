"""`scaled_dot_product_attention` is whole where it can be, and right everywhere."""

import pytest
import torch
from growth import growth
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_fallback")

QUERY, KEY = (2, 4, 5, 8), (2, 4, 7, 8)
WHOLE_BACKWARD = "ScaledDotProductFusedAttentionOverrideableBackward0"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_a_hidden_row():
    mask = random(5, 7) > 0
    mask[2] = False
    return mask


# The shapes of the query, the key and the value, and the other arguments.
WHOLE = {
    "plain": (QUERY, KEY, KEY, {}),
    "causal": (QUERY, QUERY, QUERY, {"is_causal": True}),
    "causal with more keys": (QUERY, KEY, KEY, {"is_causal": True}),
    "causal with fewer keys": (KEY, QUERY, QUERY, {"is_causal": True}),
    "scaled": (QUERY, KEY, KEY, {"scale": 0.7}),
    "grouped": (QUERY, (2, 2, 7, 8), (2, 2, 7, 8), {"enable_gqa": True}),
    "narrow values": (QUERY, KEY, (2, 4, 7, 3), {}),
    "bool mask": (QUERY, KEY, KEY, {"attn_mask": random(2, 1, 5, 7) > -1}),
    "float mask": (QUERY, KEY, KEY, {"attn_mask": random(4, 5, 7)}),
    "padding mask": (QUERY, KEY, KEY, {"attn_mask": random(2, 1, 1, 7) > -1}),
    "a row that sees nothing": (QUERY, KEY, KEY, {"attn_mask": with_a_hidden_row()}),
}
IN_PARTS = {
    "rank 2": (QUERY[2:], KEY[2:], KEY[2:], {}),
    "rank 3": (QUERY[1:], KEY[1:], KEY[1:], {"attn_mask": with_a_hidden_row()}),
    "rank 5": ((2, *QUERY), (2, *KEY), (2, *KEY), {"is_causal": True}),
    "broadcast batch": (QUERY, (1, 4, 7, 8), (1, 4, 7, 8), {}),
    "broadcast heads": (QUERY, (2, 1, 7, 8), (2, 1, 7, 8), {}),
    "no queries": ((2, 4, 0, 8), KEY, KEY, {}),
    "learned mask": (QUERY, KEY, KEY, {"attn_mask": random(5, 7).requires_grad_()}),
}


def arguments(case, device):
    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    *shapes, options = (WHOLE | IN_PARTS)[case]
    tensors = [move((random(*shape) + n).requires_grad_()) for n, shape in enumerate(shapes)]
    return tensors, {k: move(v) if torch.is_tensor(v) else v for k, v in options.items()}


def close(actual, expected):
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", WHOLE | IN_PARTS)
def test_results_and_gradients_are_the_cpus(device, case):
    def run(device):
        tensors, options = arguments(case, device)
        result = attention(*tensors, **options)
        leaves = [x for x in [*tensors, *options.values()] if getattr(x, "requires_grad", False)]
        weights = random(*result.shape).to(device)
        return result, torch.autograd.grad(result, leaves, weights, materialize_grads=True)

    actual = run(device)
    close(actual, run("cpu"))
    assert actual[0].grad_fn is None or (actual[0].grad_fn.name() == WHOLE_BACKWARD) == (
        case in WHOLE
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", WHOLE | IN_PARTS)
def test_results_without_gradients_are_the_cpus(device, case, mode):
    def run(device):
        tensors, options = arguments(case, device)
        with mode():
            return attention(*tensors, **options)

    close(run(device), run("cpu"))


def test_the_math_backend_can_be_chosen_and_differentiates_twice(device):
    def run(device):
        tensors, options = arguments("bool mask", device)
        with sdpa_kernel(SDPBackend.MATH):
            result = attention(*tensors, **options)
        (first,) = torch.autograd.grad(result.square().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), tensors)

    close(run(device), run("cpu"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_dropout_drops_weights_and_scales_the_rest(device, mode):
    query = torch.zeros(1, 1, 64, 16, device=device, requires_grad=True)
    identity = torch.eye(16, device=device)[None, None]
    with mode():
        weights = attention(query, identity, identity, dropout_p=0.5).cpu()
    close(weights.unique(), torch.tensor([0, 2 / 16]))
    assert 0.4 < (weights == 0).float().mean() < 0.6


def test_forward_mode_keeps_its_tangent(device):
    def run(device):
        query = random(*QUERY).to(device)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(query, torch.ones_like(query))
            return forward_ad.unpack_dual(attention(dual, query, query)).tangent

    with sdpa_kernel(SDPBackend.MATH):
        expected = run("cpu")
    close(run(device), expected)


@pytest.mark.parametrize("case", ["grouped", "narrow values", "bool mask", "rank 3"])
def test_fake_tensors_get_shapes_and_send_nothing(device, case):
    tensors, options = arguments(case, device)
    expected = attention(*tensors, **options)
    with growth(device) as grown, FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(tensor) for tensor in tensors]
        result = attention(*fakes, **options)
        gradients = torch.autograd.grad(result.sum(), fakes)
    assert grown["ops"] == 0
    assert (result.shape, result.device) == (expected.shape, device)
    assert [each.shape for each in gradients] == [each.shape for each in tensors]


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "key, mask",
    [
        (random(2, 4, 7, 3), None),
        (random(2, 3, 7, 8), None),
        (random(2, 2, 7, 8), None),
        (random(*KEY).double(), None),
        (random(*KEY), random(5, 6)),
        (random(*KEY), random(5, 7).long()),
    ],
)
def test_bad_arguments_raise_as_on_the_cpu(device, key, mask, needs_gradient):
    for place in ("cpu", device):
        query = random(*QUERY).to(place).requires_grad_(needs_gradient)
        with pytest.raises(RuntimeError):
            attention(query, key.to(place), key.to(place), None if mask is None else mask.to(place))
