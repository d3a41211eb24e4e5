"""Runs one entry of PyTorch's `op_db` on the CPU and on a device, and compares the two."""

import contextlib
import random
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

from teletensor import _fallback

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.int64)
RTOL, ATOL = 1e-4, 1e-5
# Past those, an error against f64 may be this many times the CPU's own in f32.
ERROR_RATIO = 8
DRAWS = 16
ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass
class Verdict:
    samples: int = 0
    failure: str | None = None
    fallbacks: tuple = ()
    accepted: tuple = ()


def copy_to(device, values, widen=False):
    """Copies whole storages, so that strides, offsets and aliasing stay as they are."""
    storages, tensors = {}, {}

    def copy_tensor(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().to(device)
        plain = tensor.detach().resolve_conj().resolve_neg()
        key = (plain.untyped_storage().data_ptr(), plain.dtype)
        if key not in storages or not plain.numel():
            flat = plain.new_empty(0).set_(plain.untyped_storage())
            dtype = torch.float64 if widen and flat.dtype == torch.float32 else flat.dtype
            storages[key] = (plain, flat.to(device, dtype, copy=True))
        return storages[key][1].as_strided(plain.shape, plain.stride(), plain.storage_offset())

    def copy(value):
        if isinstance(value, torch.Tensor):
            if id(value) not in tensors:
                tensors[id(value)] = copy_tensor(value).detach().requires_grad_(value.requires_grad)
            return tensors[id(value)]
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        return torch.float64 if widen and value is torch.float32 else value

    return tree_map(lambda v: v if isinstance(v, torch.Size) else copy(v), values, is_leaf=is_size)


def is_size(value):
    return isinstance(value, torch.Size)


def tensors_of(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def picked_values(result, x, dim):
    """Which of several equal elements an index names is not defined, but its value is."""
    values, indices = result
    if x.dim() == 0:
        return result
    spread = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    return values, x.detach().gather(dim, spread)


def argument(args, kwargs, place, name, default):
    return args[place] if len(args) > place else kwargs.get(name, default)


def defined_part(name, result, args, kwargs):
    """What of a result PyTorch defines."""
    if "empty" in name:
        return result.new_zeros(result.shape), result.stride() if result.numel() > 1 else ()
    if name in ("resize_", "resize_as_"):
        return result.shape, result.flatten()[: args[0].numel()]
    if name in ("topk", "kthvalue"):
        return picked_values(result, args[0], argument(args, kwargs, 2, "dim", -1))
    if name == "mode":
        return picked_values(result, args[0], argument(args, kwargs, 1, "dim", -1))
    if name in ("svd_lowrank", "pca_lowrank"):
        u, s, v = result
        return u * s.unsqueeze(-2) @ v.mT
    return result


def observe(entry, sample, device, form="function", widen=False):
    """All that a call does: its results, their aliasing, its operands after it, and gradients."""
    args, kwargs = copy_to(device, ((sample.input, *sample.args), sample.kwargs), widen)
    if entry.name == "tensor_split" and isinstance(args[1], torch.Tensor):
        args = (args[0], args[1].cpu(), *args[2:])
    if entry.is_factory_function:
        kwargs = {"device": device, **kwargs}
    operands = tensors_of((args, kwargs))
    with torch.set_grad_enabled(form == "function"):
        result = (entry.inplace_variant if form == "in place" else entry)(*args, **kwargs)
        if form == "out":
            out = tree_map(lambda tensor: tensor.new_empty(0), result)
            result = out if isinstance(out, torch.Tensor) else tuple(out)
            entry(*args, **kwargs, out=result)
    made = tensors_of(result)
    assert all(tensor.device == device for tensor in made), "a result is on another device"
    seen = {
        "aliasing": [
            torch._C._is_alias_of(each, operand)
            for each in made
            for operand in operands
            if each.numel() and each.layout == torch.strided
        ],
        "operands": [] if "empty" in entry.name or "resize" in entry.name else operands,
    }
    if form != "in place" or "resize" not in entry.name:
        seen["result"] = defined = defined_part(entry.name, result, args, kwargs)
    leaves = [operand for operand in operands if operand.requires_grad]
    if form == "function" and leaves:
        ends = tensors_of(sample.output_process_fn_grad(result) if defined is result else defined)
        ends = [end for end in ends if end.requires_grad]
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(end.shape, generator=generator).to(end.dtype) for end in ends]
        if ends:
            seeds = [seed.to(device) for seed in seeds]
            grads = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True)
            seen["gradients"] = grads
    return {part: [download(leaf) for leaf in tree_leaves(seen[part])] for part in seen}


def download(value):
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def pairs(actual, expected):
    assert actual.keys() == expected.keys(), f"it gave {[*actual]}, not {[*expected]}"
    for part in expected:
        assert len(actual[part]) == len(expected[part]), f"the number of {part} differs"
        for place, pair in enumerate(zip(actual[part], expected[part], strict=True)):
            yield part, place, *pair


def assert_same(actual, expected, in_f64):
    for part, place, ours, theirs in pairs(actual, expected):
        if not isinstance(theirs, torch.Tensor | float):
            assert ours == theirs, f"{part} {place}: {ours}, not {theirs}"
            continue
        is_f32 = getattr(theirs, "dtype", None) in (torch.float32, torch.complex64)
        tolerances = {"rtol": RTOL, "atol": ATOL} if is_f32 else {}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
        except AssertionError as error:
            if not (is_f32 and is_as_accurate(ours, theirs, in_f64()[part][place])):
                raise AssertionError(f"{part} {place}: {error}") from None


def is_as_accurate(ours, theirs, exact):
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    their_error = (theirs - exact).abs().nan_to_num(0, 0, 0).max()
    is_near = (ours - exact).abs() <= ERROR_RATIO * their_error
    return bool((is_near | ours.isclose(theirs, RTOL, ATOL, equal_nan=True)).all())


def draws(entry, sample, device, form):
    """A random op under several seeds. `op_db` sets one of its own, which is undone here."""
    seed_all = torch.manual_seed
    seen = []
    with mock.patch("torch.manual_seed"):
        for seed in range(DRAWS):
            seed_all(seed)
            seen.append(observe(entry, sample, device, form))
    return seen


def is_same_draw(first, second):
    return all(
        torch.equal(ours.nan_to_num(), theirs.nan_to_num())
        for _, _, ours, theirs in pairs(first, second)
        if isinstance(ours, torch.Tensor)
    )


def assert_same_distribution(actual, expected):
    """Two bounded moments of each tensor agree, within six standard errors over the seeds."""

    def moments(seen, part, place):
        angles = torch.stack([each[part][place].double().nan_to_num().atan() for each in seen])
        angles = angles.reshape(DRAWS, -1)
        return torch.stack([angles.mean(1), angles.square().mean(1)])

    for part, place, ours, theirs in pairs(actual[0], expected[0]):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{part} {place}: {ours}, not {theirs}"
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{part} {place} differs"
        if theirs.numel():
            ours, theirs = moments(actual, part, place), moments(expected, part, place)
            error = ((ours.var(1) + theirs.var(1)) / DRAWS).sqrt()
            gap = (ours.mean(1) - theirs.mean(1)).abs()
            assert (gap <= 6 * error + RTOL).all(), f"{part} {place}: moments differ by {gap}"


def is_random(entry):
    return "wrapper_set_seed" in getattr(getattr(entry.op, "__code__", None), "co_names", ())


def compare(entry, sample, device, form):
    """Raises if the device differs. False if the CPU cannot run the sample."""
    try:
        expected = observe(entry, sample, CPU, form)
    except ERRORS:
        return False
    if is_random(entry):
        theirs = draws(entry, sample, CPU, form)
        if not all(is_same_draw(theirs[0], other) for other in theirs[1:]):
            assert_same_distribution(draws(entry, sample, device, form), theirs)
            return True
    actual = observe(entry, sample, device, form)
    assert_same(actual, expected, lambda: observe(entry, sample, CPU, form, widen=True))
    return True


def cases(entry, limit):
    """Samples and the form to call each in: at most `limit` for each dtype, if there is one."""
    for dtype in DTYPES:
        if not entry.supports_dtype(dtype, "cpu"):
            continue
        has_gradient = dtype in entry.supported_backward_dtypes("cpu")
        torch.manual_seed(0)
        random.seed(0)
        samples = list(enumerate(entry.sample_inputs_func(entry, "cpu", dtype, has_gradient)))
        # Shuffled, so that a shorter run is the start of a longer one.
        random.Random(entry.full_name).shuffle(samples)
        for turn, (number, sample) in enumerate(samples[:limit]):
            label = f"{dtype} sample {number}"
            yield label, sample, "function"
            is_strided = all(each.layout == torch.strided for each in tensors_of(sample.input))
            # The arguments of these name places in the storage.
            if is_strided and not entry.name.startswith("as_strided"):
                yield f"{label}, not contiguous", sample.noncontiguous(), "function"
            if turn < 2 and entry.supports_out:
                yield f"{label}, with out", sample, "out"
            if turn < 2 and entry.inplace_variant and not sample.broadcasts_input:
                yield f"{label}, in place", sample, "in place"


def raises(entry, sample, device):
    try:
        args, kwargs = copy_to(device, ((sample.input, *sample.args), sample.kwargs))
        # Some errors come late, with the read.
        tree_map(download, (entry(*args, **kwargs), args))
    except ERRORS:
        return True
    return False


def accepted_errors(entry, device):
    """The messages of the bad calls that the CPU refuses and the device does not."""
    bad_calls = entry.error_inputs_func(entry, "cpu") if entry.error_inputs_func else ()
    return {
        bad.error_regex
        for bad in bad_calls
        if raises(entry, bad.sample_input, CPU) and not raises(entry, bad.sample_input, device)
    }


def judge(entry, device, limit):
    verdict = Verdict()
    before = _fallback.calls()
    for label, sample, form in cases(entry, limit):
        try:
            verdict.samples += compare(entry, sample, device, form)
        except ERRORS as error:
            verdict.samples += 1
            verdict.failure = f"{label}: {type(error).__name__}: {error} in {sample.summary()}"
            break
    verdict.fallbacks = tuple(sorted(_fallback.calls() - before))
    verdict.accepted = tuple(sorted(accepted_errors(entry, device)))
    # An error that no read took must not be laid at the next entry's door.
    with contextlib.suppress(*ERRORS):
        torch.teletensor.synchronize(device)
    return verdict
