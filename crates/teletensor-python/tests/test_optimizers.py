"""Optimizers step as on the CPU, with no fallback and no read."""

import copy

import pytest
import torch
from growth import growth
from torch import optim
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_fallback")

FORMS = [{}, {"foreach": True}, {"foreach": False}, {"fused": True}]
WHOLE = [
    (optim.Adam, {}),
    (optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    (optim.AdamW, {"weight_decay": 0.1}),
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
]
IN_PARTS = [
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.9, 0.5)}),
    (optim.AdamW, {"amsgrad": True, "maximize": True, "betas": (0.9, 0.5)}),
    (optim.AdamW, {"maximize": True}),
    (optim.SGD, {"momentum": 0.9, "maximize": True, "weight_decay": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}),
]
OTHERS = [
    (optim.Adadelta, {}),
    (optim.Adamax, {}),
    (optim.NAdam, {}),
    (optim.RAdam, {}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True}),
]


def make_weights(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5,), (), (2, 3, 2, 2), (0, 2)]
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    values[3] = values[3].contiguous(memory_format=torch.channels_last)
    return [value.to(device).requires_grad_() for value in values]


def set_gradients(weights, step):
    generator = torch.Generator().manual_seed(step)
    for weight in weights:
        values = torch.randn(weight.shape, generator=generator)
        weight.grad = torch.empty_like(weight).copy_(values)


def take_steps(optimizer, steps=range(4)):
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        set_gradients(weights, step)
        optimizer.step()
    return weights, optimizer.state_dict()["state"]


def close(actual, expected, **tolerances):
    assert_close(actual, expected, check_device=False, **tolerances)


def assert_steps_as_on_cpu(device, kind, options):
    with growth(device) as grown:
        actual = take_steps(kind(make_weights(device), **{"lr": 0.1, **options}))
    assert grown["blocking_reads"] == 0
    close(actual, take_steps(kind(make_weights("cpu"), **{"lr": 0.1, **options})))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("kind, options", WHOLE + IN_PARTS, ids=str)
def test_each_form_steps_as_on_the_cpu(device, kind, options, form):
    assert_steps_as_on_cpu(device, kind, options | form)


@pytest.mark.parametrize("kind, options", OTHERS, ids=str)
def test_other_optimizers_step_as_on_the_cpu(device, kind, options):
    assert_steps_as_on_cpu(device, kind, options)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("kind, options", WHOLE, ids=str)
def test_a_step_is_one_op_for_each_weight(device, kind, options, form):
    weights = [torch.ones(8, device=device, requires_grad=True) for _ in range(10)]
    optimizer = kind(weights, lr=0.1, **options, **form)
    take_steps(optimizer, range(2))
    with growth(device) as grown:
        optimizer.step()
    assert grown["ops"] == len(weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_other_floats_step_to_their_own_precision(device, kind, dtype):
    actual, _ = take_steps(kind(make_weights(device, dtype), lr=0.1))
    expected, _ = take_steps(kind(make_weights("cpu", torch.float64), lr=0.1))
    tolerance = 8 * torch.finfo(dtype).eps
    close(actual, [weight.to(dtype) for weight in expected], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD, optim.Adagrad])
def test_a_scheduler_moves_a_rate_that_is_a_tensor(device, kind):
    def run(device):
        optimizer = kind(make_weights(device), lr=torch.tensor(0.1, device=device), fused=True)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            results = take_steps(optimizer, [step])
            scheduler.step()
        return results

    close(run(device), run("cpu"))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind, options", [WHOLE[2], WHOLE[4], IN_PARTS[4]], ids=str)
def test_a_scaler_unscales_and_skips_steps_that_overflow(device, kind, options, fused):
    def run(device, fused):
        weights = make_weights(device)[:2]
        optimizer = kind(weights, lr=0.1, fused=fused, **options)
        scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=8.0)
        for factor in (float("inf"), 1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(weight.square().sum() for weight in weights) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights, [weight.grad for weight in weights], scaler.get_scale()

    close(run(device, fused), run("cpu", False))


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_the_fused_op_itself_takes_a_scale_and_an_overflow(device, found_inf):
    def run(device):
        lists = [[torch.full((3,), value, device=device)] for value in (1.0, 8.0, 0.5, 0.25)]
        numbers = {"lr": 0.1, "grad_scale": 4.0, "found_inf": found_inf}
        torch._fused_adam_(
            *lists,
            [],
            [torch.tensor(3.0, device=device)],
            **{name: torch.tensor(value, device=device) for name, value in numbers.items()},
            beta1=0.9,
            beta2=0.99,
            weight_decay=0.1,
            eps=1e-8,
            amsgrad=False,
            maximize=True,
        )
        return lists

    close(run(device), run("cpu"))


@pytest.mark.parametrize("kind, options", [WHOLE[0], WHOLE[4]], ids=str)
def test_a_weight_may_get_its_first_gradient_late(device, kind, options):
    def run(device):
        weights = make_weights(device)
        optimizer = kind(weights, lr=0.1, **options)
        set_gradients(weights[:1], 9)
        optimizer.step()
        return take_steps(optimizer)

    close(run(device), run("cpu"))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_go_on_from_a_state_dict_without_reads(device, fused):
    reference = optim.AdamW(make_weights("cpu"), lr=0.1, fused=fused)
    weights, _ = take_steps(reference)
    optimizer = optim.AdamW([weight.detach().to(device).requires_grad_() for weight in weights])
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    with growth(device) as grown:
        actual = take_steps(optimizer)
    assert grown["blocking_reads"] == 0
    close(actual, take_steps(reference))


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_a_step_between_forward_and_backward_is_noticed(device, kind):
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = weight.square().sum()
    take_steps(kind([weight], lr=0.1), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_a_group_may_mix_devices_and_dtypes(device, kind):
    def run(device):
        mixed = make_weights(device) + make_weights(device, torch.float64)
        return [take_steps(kind(each, lr=0.1)) for each in (mixed, mixed + make_weights("cpu"))]

    close(run(device), run("cpu"))


def test_complex_weights_step_as_on_the_cpu(device):
    def run(device):
        return take_steps(optim.Adam(make_weights(device, torch.complex64)[:2], lr=0.1))

    close(run(device), run("cpu"))


def test_a_differentiable_step_has_a_gradient(device):
    def run(device):
        start = torch.arange(3.0, device=device).requires_grad_()
        weight = start.clone()
        optimizer = optim.SGD([start], lr=0.1, differentiable=True)
        optimizer.param_groups[0]["params"] = [weight]
        weight.grad = start.square()
        optimizer.step()
        return torch.autograd.grad(weight.sum(), start)

    close(run(device), run("cpu"))


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("norm_type", [2.0, float("inf")])
def test_gradients_are_clipped_without_a_read(device, norm_type, foreach):
    def run(device):
        weights = make_weights(device)[:4]
        set_gradients(weights, 0)
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, norm_type, foreach=foreach)
        torch.nn.utils.clip_grad_value_(weights, 0.2, foreach=foreach)
        return norm, [weight.grad for weight in weights]

    with growth(device) as grown:
        actual = run(device)
    assert grown["blocking_reads"] == 0
    close(actual, run("cpu"))
