"""`+`, `-`, `*` and `/` skip PyTorch's dispatcher only where nothing there would see them."""

import operator

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


def operands(device):
    return torch.tensor([1.0, -2.0, 3.0], device=device), torch.tensor([4, 5, 6], device=device)


def with_gradient(op, a, b):
    return torch.autograd.grad(op(b, a.requires_grad_()).sum(), a)[0]


def with_tangent(op, a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(a, a * 3), b)).tangent


def traced(op, a, b):
    return torch.jit.trace(lambda x, y: op(x, y), (a, b), check_trace=False)(a * 7, b)


USES = {
    "tensors": lambda op, a, b: op(a, b),
    "number": lambda op, a, b: op(b, 2.5),
    "keywords": lambda op, a, b: a.__add__(b, alpha=2) + a.__mul__(other=b),
    "truth": lambda op, a, b: op(a, True) if op is not operator.sub else a,
    "cpu scalar": lambda op, a, b: op(a, torch.tensor(2.0, dtype=torch.float64)),
    "cpu scalar first": lambda op, a, b: op(torch.tensor(2.0), b),
    "complex number": lambda op, a, b: op(a, 2j),
    "negated view": lambda op, a, b: op(a._neg_view(), b) + op(b, a._neg_view()),
    "vmap": lambda op, a, b: torch.vmap(lambda x: op(b, x))(a),
    "gradient": with_gradient,
    "tangent": with_tangent,
    "compiled": lambda op, a, b: torch.compile(lambda x, y: op(x, y.__add__(1)), backend="eager")(
        a, b
    ),
}
if hasattr(torch.jit, "trace"):
    USES["traced"] = traced


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("use", USES)
def test_an_operator_gives_what_it_gives_on_the_cpu(device, use):
    for op in OPERATORS:
        assert_close(USES[use](op, *operands(device)).cpu(), USES[use](op, *operands("cpu")))


def test_modes_and_the_profiler_see_operators(device):
    a, b = operands(device)
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    for mode in (Functions(), Ops()):
        with mode:
            a * b
    assert seen == ["mul", "mul.Tensor"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        a * b
    assert "aten::mul" in [event.name for event in profile.events()]


def test_subclasses_and_other_types_have_their_say(device):
    a, b = operands(device)

    class Marked(torch.Tensor):
        pass

    class Other:
        def __radd__(self, tensor):
            return "reflected"

    assert type(a + b.as_subclass(Marked)) is Marked
    assert a + Other() == "reflected"
    with torch.inference_mode():
        assert (a + b).is_inference()


def test_wrong_operands_get_pytorchs_errors(device):
    a, _ = operands(device)
    with pytest.raises(RuntimeError, match="must match the size"):
        a + a[:2]
    with pytest.raises(RuntimeError, match="same device"):
        a + a.cpu()
