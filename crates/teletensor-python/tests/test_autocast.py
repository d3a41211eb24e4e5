"""Autocast follows CUDA's policy, and GradScaler does as it does on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import teletensor._autocast

LOWER, FLOAT32 = "lower", torch.float32

# Each takes an f32 matrix and one in the lower precision, both 4 by 4.
CASES = {
    "matmul": (lambda x, low: x @ low, LOWER),
    "linear": (lambda x, low: functional.linear(x, x, x[0]), LOWER),
    "einsum": (lambda x, low: torch.einsum("ij,jk->ik", x, low), LOWER),
    "conv2d": (lambda x, low: functional.conv2d(low[None, None], x[None, None]), LOWER),
    "attention": (
        lambda x, low: functional.scaled_dot_product_attention(x[None], low[None], x[None], x),
        LOWER,
    ),
    "exp": (lambda x, low: low.exp(), FLOAT32),
    "pow": (lambda x, low: low**2, FLOAT32),
    "rpow": (lambda x, low: 2**low, FLOAT32),
    "layer_norm": (lambda x, low: functional.layer_norm(low, (4,), x[0]), FLOAT32),
    "mse_loss": (lambda x, low: functional.mse_loss(low, x), FLOAT32),
    "cross_entropy": (lambda x, low: functional.cross_entropy(low, x.argmax(1)), FLOAT32),
    "norm": (lambda x, low: low.norm(), FLOAT32),
    "softmax": (lambda x, low: low.softmax(1), FLOAT32),
    "sum": (lambda x, low: low.sum(), FLOAT32),
    "sum of a dimension": (lambda x, low: low.sum(0), FLOAT32),
    "softmax with a dtype": (lambda x, low: x.softmax(1, low.dtype), LOWER),
    "sum with a dtype": (lambda x, low: x.sum(dtype=low.dtype), LOWER),
    "sum of integers": (lambda x, low: x.argmax(1).sum(), torch.int64),
    "dot of two dtypes": (lambda x, low: low[0].dot(x[0]), FLOAT32),
    "dot of one dtype": (lambda x, low: low[0].dot(low[1]), LOWER),
    "index_put": (lambda x, low: x.index_put((x[0].argsort(),), low), FLOAT32),
    "relu": (lambda x, low: low.relu(), LOWER),
    "an op composed of f32 ops": (lambda x, low: functional.elu(low), LOWER),
    "an op composed of matmuls": (lambda x, low: torch.linalg.matrix_exp(x), FLOAT32),
    "f64": (lambda x, low: x.double() @ x.double(), torch.float64),
    "in place": (lambda x, low: x.clone().addmm_(x, x), FLOAT32),
}


@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_an_op_runs_in_the_dtype_of_its_policy(name, lower, device):
    function, dtype = CASES[name]
    torch.manual_seed(0)
    x, low = torch.randn(4, 4) / 2, torch.randn(4, 4).to(lower)
    with torch.autocast("teletensor", lower):
        actual = function(x.to(device), low.to(device))
    assert actual.dtype == (lower if dtype == LOWER else dtype)
    expected = function(x, low.float())
    assert_close(actual.cpu(), expected, atol=3e-2, rtol=3e-2, check_dtype=False)


def test_every_op_of_the_policy_for_cuda_has_one_here():
    def ops(key):
        return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))

    cuda_only = ("cudnn", "_thnn_fused", "flash_attention", "sqrth", "torchvision::")
    missing = ops("AutocastCUDA") - ops(teletensor._autocast._KEY)
    assert [name for name in missing if not any(part in name for part in cuda_only)] == []


def test_binary_cross_entropy_is_refused(device):
    x = torch.rand(3, device=device)
    with torch.autocast("teletensor"), pytest.raises(RuntimeError, match="with_logits"):
        functional.binary_cross_entropy(x, x)


def test_cpu_tensors_and_disabled_regions_keep_their_dtype(device):
    x = torch.ones(2, 2)
    with torch.autocast("teletensor"):
        assert (x @ x).dtype == torch.float32
        with torch.autocast("teletensor", enabled=False):
            assert (x.to(device) @ x.to(device)).dtype == torch.float32


def test_a_recurrent_layer_takes_a_lower_precision_input(device):
    torch.manual_seed(0)
    layer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected, _ = layer(x)
    with torch.autocast("teletensor"):
        actual, _ = layer.to(device)(x.to(device, torch.float16))
    assert_close(actual.cpu(), expected.half(), atol=5e-3, rtol=0)


def test_a_weight_is_cast_once_and_never_stale(device):
    weight = nn.Parameter(torch.ones(64, 64, device=device))
    x = torch.ones(1, 64, device=device, dtype=torch.float16)
    before = torch.teletensor.memory_allocated(device)
    with torch.autocast("teletensor"):
        with torch.no_grad():
            x @ weight
        outputs = [x.requires_grad_() @ weight for _ in range(8)]
        assert torch.teletensor.memory_allocated(device) - before < 2 * weight.nbytes
        sum(outputs).sum().backward()
        assert_close(weight.grad.cpu(), torch.full((64, 64), 8.0))
        with torch.no_grad():
            weight.mul_(2)
        assert (x @ weight)[0, 0] == 128
    weight.data.mul_(2)
    with torch.autocast("teletensor"):
        assert (x @ weight)[0, 0] == 256


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_and_grows_as_on_the_cpu(fused, device, no_fallback):
    def train(device):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 2).to(device), torch.randn(8, 4).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19, growth_interval=3)
        scales = []
        for _ in range(10):
            with torch.autocast(device.type, torch.float16):
                loss = functional.mse_loss(model(x), x[:, :2])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.weight.cpu()

    (scales, weight), (expected_scales, expected) = train(device), train(torch.device("cpu"))
    assert scales == expected_scales
    assert sorted(scales) != scales != sorted(scales, reverse=True)
    assert_close(weight, expected, atol=1e-3, rtol=0)
