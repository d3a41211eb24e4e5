"""Layers reach the server as a few ops, forward and backward, and checkpointing repeats them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from growth import growth
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from teletensor import _native

pytestmark = pytest.mark.usefixtures("no_fallback")

IMAGES = (2, 4, 6, 6)
CLASSES = torch.tensor([1, 0, 3, 3, 2])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


# A layer, its inputs or their shapes, and how many ATen ops compute it and its gradients.
LAYERS = {
    "attention": (lambda: Function(causal_attention), [IMAGES] * 3, 2),
    "linear": (lambda: nn.Linear(6, 3), [IMAGES], 2),
    "convolution": (lambda: nn.Conv2d(4, 2, 3), [IMAGES], 2),
    "layer norm": (lambda: nn.LayerNorm(6), [IMAGES], 2),
    "rms norm": (lambda: nn.RMSNorm(6), [IMAGES], 2),
    "group norm": (lambda: nn.GroupNorm(2, 4), [IMAGES], 2),
    "batch norm": (lambda: nn.BatchNorm2d(4), [IMAGES], 3),
    "embedding": (lambda: nn.Embedding(4, 6), [CLASSES], 2),
    "cross entropy": (nn.CrossEntropyLoss, [(5, 4), CLASSES], 4),
    "mean squared error": (nn.MSELoss, [IMAGES] * 2, 3),
}


class Dispatches(TorchDispatchMode):
    """The ops that reach the device, but for views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().removeprefix("aten::")
        if not op.is_view and not name.startswith("empty"):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_arrives_whole(device, name):
    make, specs, ops = LAYERS[name]
    torch.manual_seed(0)
    reference = make()
    inputs = [x if torch.is_tensor(x) else torch.randn(x, requires_grad=True) for x in specs]
    expected = reference(*inputs)
    seed = torch.randn_like(expected)

    def gradients(layer, inputs, result, seed):
        leaves = [x for x in [*inputs, *layer.parameters()] if x.requires_grad]
        return torch.autograd.grad(result, leaves, seed)

    layer = copy.deepcopy(reference).to(device)
    moved = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    moved_seed = seed.to(device)
    with Dispatches() as dispatches:
        gradients(layer, moved, layer(*moved), moved_seed)
    assert len(dispatches.names) == ops, dispatches.names
    assert set(dispatches.names) <= set(_native.kernel_names())

    with growth(device) as grown:
        result = layer(*moved)
        actual = gradients(layer, moved, result, moved_seed)
    assert grown["blocking_reads"] == 0
    assert_close(
        (result, actual),
        (expected, gradients(reference, inputs, expected, seed)),
        check_device=False,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 3), (5, 1), (5, 3)])
def test_a_bias_of_any_shape_gets_its_gradient(device, shape):
    def gradient(device):
        torch.manual_seed(0)
        x, weight, bias = (torch.randn(size).to(device) for size in [(5, 4), (3, 4), shape])
        y = F.linear(x, weight, bias.requires_grad_())
        return torch.autograd.grad(y.square().sum(), bias)[0].cpu()

    assert_close(gradient(device), gradient("cpu"))


def test_forward_mode_and_transforms_pass_through_linear(device):
    def derivatives(device):
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).to(device)
        x, direction = torch.randn(2, 4).to(device)
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent
        return tangent.cpu(), torch.func.hessian(lambda x: layer(x).sum())(x).cpu()

    assert_close(derivatives(device), derivatives("cpu"))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_with_dropout_gives_the_same_gradients(device, use_reentrant):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.4, batch_first=True).to(device)
    x = torch.randn(2, 5, 8).to(device).requires_grad_()

    def gradients(run, seed):
        torch.manual_seed(seed)
        layer.zero_grad()
        x.grad = None
        (run(run(x)) * x).sum().backward()
        next_draw = torch.rand(3, device=device)
        return [x.grad, *(weight.grad for weight in layer.parameters()), next_draw]

    expected = gradients(layer, 1)
    actual = gradients(lambda x: checkpoint(layer, x, use_reentrant=use_reentrant), 1)
    assert_close(actual, expected)
    assert not torch.allclose(gradients(layer, 2)[0], expected[0])
