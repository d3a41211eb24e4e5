"""Random programs of views and in-place writes, and type promotion, against the CPU."""

import itertools
import operator
import random

import pytest
import torch

pytestmark = pytest.mark.usefixtures("no_fallback")


def a_dim(x, rng):
    return rng.randrange(x.dim()) if x.dim() else 0


def sliced(x, rng):
    return x[
        tuple(slice(rng.randrange(size // 2 + 1), None, rng.randint(1, 2)) for size in x.shape)
    ]


def restrided(x, rng):
    sizes = [rng.randint(1, 3), rng.randint(1, 3)]
    strides = rng.choice([(3, 1), (1, 3), (8, 2), (0, 1)])
    return x.as_strided(sizes, strides, rng.randrange(4))


def retyped(x, rng):
    # Floats stay out of it: some bits are NaNs, whose payloads no device has to keep.
    return x.view(rng.choice([torch.int64, torch.int32, torch.int16, torch.uint8]))


def like(x, rng, device):
    values = [rng.randrange(9) for _ in range(x.numel())]
    return torch.tensor(values, dtype=x.dtype).view(x.shape).to(device)


VIEWS = [
    sliced,
    restrided,
    lambda x, rng: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda x, rng: x.select(a_dim(x, rng), rng.choice([0, -1])),
    lambda x, rng: x.unsqueeze(a_dim(x, rng)).expand(rng.randint(1, 2), *[-1] * (x.dim() + 1)),
    lambda x, rng: x.squeeze(),
    lambda x, rng: x.view(-1),
    lambda x, rng: x.reshape(rng.choice([2, 3, 4]), -1),
    lambda x, rng: x.diagonal(rng.randint(-1, 1)),
    lambda x, rng: x.unfold(a_dim(x, rng), 2, rng.randint(2, 3)),
    lambda x, rng: rng.choice(x.chunk(2, a_dim(x, rng))),
    lambda x, rng: x.detach(),
    lambda x, rng: x.detach().transpose_(0, -1),
    lambda x, rng: x.contiguous(),
    lambda x, rng: x.clone(),
    lambda x, rng: x + 1,
]

WRITES = [
    lambda x, rng: x.fill_(rng.randrange(9)),
    lambda x, rng: x.zero_(),
    lambda x, rng: x.add_(rng.randrange(9)),
    lambda x, rng: x.neg_(),
    lambda x, rng: x.clamp_(1, 7),
    lambda x, rng: x.sub_(like(x, rng, x.device)),
    lambda x, rng: x.add_(x),
    lambda x, rng: x.copy_(like(x, rng, "cpu")),
    lambda x, rng: x.copy_(like(x, rng, x.device).double()),
    lambda x, rng: x.copy_(x.flip(a_dim(x, rng))),
    lambda x, rng: x.masked_fill_(like(x, rng, x.device) > 4, 3),
    lambda x, rng: x.index_put_((torch.tensor([0], device=x.device),), x.new_ones(())),
    lambda x, rng: x[0].add_(x[-1].clone()),
    lambda x, rng: torch.mul(like(x, rng, x.device), 2, out=x),
]


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def layouts(tensors):
    """Each tensor's place in its storage, and the first of them that has that storage."""
    storages = [each.untyped_storage()._cdata for each in tensors]
    return [
        (
            each.dtype,
            [
                (size, stride * (size > 1))
                for size, stride in zip(each.shape, each.stride(), strict=True)
            ],
            each.storage_offset(),
            storages.index(storage),
        )
        for each, storage in zip(tensors, storages, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_of_views_and_writes_ends_as_on_the_cpu(device, seed):
    rng = random.Random(seed)
    dtype = [torch.float32, torch.int32][seed % 2]
    steps = VIEWS + WRITES + ([] if dtype.is_floating_point else [retyped] * 4)
    local = [torch.arange(96, dtype=dtype).view(2, 6, 8), torch.ones(1, dtype=dtype)]
    remote = [each.to(device) for each in local]
    for count in range(120):
        step, chosen, step_seed = rng.choice(steps), rng.randrange(len(local)), rng.random()
        # PyTorch leaves such writes undefined.
        if step in WRITES and overlaps_itself(local[chosen]):
            continue
        try:
            expected = step(local[chosen], random.Random(step_seed))
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                step(remote[chosen], random.Random(step_seed))
            continue
        actual = step(remote[chosen], random.Random(step_seed))
        if step not in WRITES and expected.numel() and expected.dim() < 7:
            local.append(expected)
            remote.append(actual)
        # A read changes what the client knows, so most steps go without one.
        if rng.random() < 0.2:
            read = rng.randrange(len(local))
            assert remote[read].tolist() == local[read].tolist(), f"after step {count}"
            assert remote[1].item() == local[1].item(), f"after step {count}"
    assert layouts(remote) == layouts(local)
    assert [each.tolist() for each in remote] == [each.tolist() for each in local]


def test_a_view_in_another_dtype_shares_bits(device):
    def program(x):
        x.view(torch.int32)[0].bitwise_xor_(-(2**31))
        x.view(torch.bfloat16)[1, 1::2] = 5
        x.view(torch.uint8)[2, :4] = 0
        return x.mul_(2).tolist(), x.view(torch.float64).tolist()

    x = torch.arange(1.0, 13.0).view(3, 4)
    assert program(x.to(device)) == program(x)


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
OPERATIONS = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "mod": operator.mod,
    "less": operator.lt,
    "where": lambda a, b: torch.where(a > 1, a, b),
    "add_": lambda a, b: a.clone().add_(b),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_types_are_promoted_as_on_the_cpu(device, operation):
    vectors = [torch.tensor([1, 2, 7]).to(dtype) for dtype in DTYPES]
    scalars = [torch.tensor(3).to(dtype) for dtype in DTYPES]
    tensors = [(each, each.to(device)) for each in vectors + scalars]
    unmoved = [(each, each) for each in (True, 2, 2.5, *scalars)]
    for (a, remote_a), (b, remote_b) in itertools.product(tensors, tensors + unmoved):
        try:
            expected = operation(a, b)
        except NotImplementedError:
            continue
        except RuntimeError:
            with pytest.raises(RuntimeError):
                operation(remote_a, remote_b)
        else:
            actual = operation(remote_a, remote_b)
            assert (actual.device, actual.dtype) == (device, expected.dtype), (a, b)
            # Only rounding may differ, and the exact comparison is far quicker.
            if actual.tolist() != expected.tolist():
                torch.testing.assert_close(actual.cpu(), expected)


def test_a_write_through_a_bool_view_leaves_the_other_bytes(device):
    x = torch.full((8,), 7, dtype=torch.uint8, device=device)
    x[:2].view(torch.bool).fill_(False)
    assert x.tolist() == [0, 0, 7, 7, 7, 7, 7, 7]
