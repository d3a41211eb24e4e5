"""Storages, resizing, saving and copying, each beside the same code on the CPU."""

import copy
import io
import pickle

import pytest
import torch
from torch import UntypedStorage

import teletensor

pytestmark = [
    pytest.mark.usefixtures("no_fallback"),
    pytest.mark.filterwarnings("ignore:TypedStorage is deprecated"),
]

can_resize_storage = pytest.mark.skipif(
    not hasattr(UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot swap storages"
)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype, value.shape, value.stride(), value.storage_offset()
    if isinstance(value, UntypedStorage):
        return value.cpu().tolist()
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    return value


def as_on_cpu(program):
    """Makes a test of a function that takes a tensor of 12 floats, and returns what it saw."""

    def test(device):
        expected = program(torch.arange(12.0))
        assert described(program(torch.arange(12.0).to(device))) == described(expected)

    return test


@as_on_cpu
def test_a_storage_is_made_from_a_size_or_from_bytes(x):
    sized = UntypedStorage(5, device=x.device).fill_(7)
    listed = UntypedStorage([1, 2, 3], device=str(x.device))
    typed = torch.TypedStorage([1.5, 2.5], dtype=torch.float32, device=x.device)
    made = [sized, listed, UntypedStorage(device=x.device), sized.new(), typed.untyped()]
    return made, [each.device == x.device for each in made], typed[1]


@as_on_cpu
def test_a_storage_shows_and_changes_its_tensors_bytes(x):
    storage = x.untyped_storage()
    cloned = storage.clone()
    storage[7] = 64
    storage[8:12].fill_(0)
    storage[16:20].copy_(UntypedStorage([0, 0, 128, 63]))
    return x, cloned, storage[6], storage[4:12], storage.nbytes()


@as_on_cpu
def test_bytes_are_swapped(x):
    x.untyped_storage().byteswap(torch.float32)
    return x.view(torch.int32)


@as_on_cpu
def test_growing_a_tensor_keeps_its_values_and_its_aliases(x):
    alias = x[2:6]
    x.resize_(4, 5).view(-1)[12:] = -1
    alias.mul_(2)
    x[0, 2] = 100
    return x, alias


@as_on_cpu
def test_resizing_within_a_storage_only_rearranges(x):
    tail = x[8:].resize_(2)
    square = x.view(3, 4).T.resize_(2, 2)
    same = x.view(3, 4).T.resize_(4, 3)
    last = x.new_empty(0).resize_(1, 2, 2, 3, memory_format=torch.channels_last).fill_(1)
    return tail, square, same, last, x.new_empty(0).resize_as_(x).copy_(x)


@as_on_cpu
def test_out_arguments_grow(x):
    return torch.add(x, 1, out=x.new_empty(0)), torch.arange(5, out=x.new_empty(0))


@can_resize_storage
@as_on_cpu
def test_a_storage_is_resized_under_its_tensors(x):
    storage = x.untyped_storage()
    head = x[:2]
    sizes = [storage.resize_(nbytes).nbytes() for nbytes in (100, 8)]
    kept = head.clone()
    storage.resize_(0).resize_(48)
    return sizes, kept, x.fill_(3), head


@as_on_cpu
def test_every_form_of_set_aliases(x):
    storage = x.untyped_storage()
    results = [
        x.new_empty(0).set_(x.view(3, 4).T),
        x.new_empty(0).set_(storage),
        x.new_empty(0).set_(storage, 2, (2, 3)),
        x.new_empty(0).set_(storage, 1, (2, 2), (1, 5)),
        x.new_empty(0).set_(x[2:], 1, (3,), (2,)),
        x.clone().set_(),
        x.new_empty(0).set_(storage.new(), 0, (3,)).fill_(1),
    ]
    x.neg_()
    return results, [each.is_set_to(x) for each in results]


@as_on_cpu
def test_windows_and_complex_pairs_are_views(x):
    pairs = torch.view_as_complex(x.view(6, 2))
    views = x.unfold(0, 3, 2), pairs, pairs.view(2, 3).T, torch.view_as_real(pairs[1:]), pairs.imag
    lazy = x._lazy_clone()
    x.add_(1)
    return views, lazy


@as_on_cpu
def test_a_view_is_an_inference_tensor_if_its_base_is(x):
    with torch.inference_mode():
        made = x + 1
        views = [x[1:], x.view(3, 4).T, x.unfold(0, 2, 2), made[1:], x.to(torch.complex64).real]
        views[0].neg_()
    views += [made.view(3, 4), made[2]]
    return views, [each.is_inference() for each in views], x._version


@as_on_cpu
def test_any_dtype_and_rank_can_be_allocated(x):
    made = [
        x.new_empty(2, 3, dtype=torch.complex128),
        x.new_empty((1,) * 9 + (2,)),
        x.new_empty_strided((2, 3), (1, 4), dtype=torch.uint16),
        x.new_empty(0, 2, dtype=torch.float8_e5m2),
    ]
    return [
        (each.dtype, each.shape, each.stride(), each.untyped_storage().nbytes(), each._is_view())
        for each in made
    ]


@as_on_cpu
def test_deepcopy_keeps_aliasing_within_the_copy(x):
    whole, part = copy.deepcopy([x, x[3:].view(3, 3).T])
    whole.mul_(2)
    return x, whole, part, whole.device == x.device


@as_on_cpu
def test_tensors_and_storages_are_pickled(x):
    tensor, storage = pickle.loads(pickle.dumps([x[2:], x.storage()]))
    return tensor, tensor.device == storage.device == x.device, storage.nbytes()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("saved_on", ["cpu", "teletensor"])
@pytest.mark.parametrize("loaded_on", [None, "cpu", "teletensor"])
def test_save_and_load_keep_values_and_aliasing(zipped, saved_on, loaded_on):
    def state(device):
        x = torch.arange(12.0).to(device)
        return [x, x.view(3, 4).T[1:], x > 3, x.bfloat16(), x.to(torch.complex64), x.new_empty(0)]

    file = io.BytesIO()
    torch.save(state(saved_on), file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    loaded = torch.load(file, map_location=loaded_on, weights_only=zipped)
    expected = state("cpu")
    assert {each.device.type for each in loaded} == {loaded_on or saved_on}
    loaded[0].add_(1)
    expected[0].add_(1)
    assert described(loaded) == described(expected)


def test_deepcopy_moves_no_data(device):
    model = torch.nn.Linear(300, 300).to(device)
    torch.teletensor.synchronize()
    before = teletensor.stats(device)
    twin = copy.deepcopy([model, model.weight.detach()])
    torch.teletensor.synchronize()
    after = teletensor.stats(device)
    assert sum(after[name] - before[name] for name in ("bytes_sent", "bytes_received")) < 10_000
    assert torch.equal(twin[0].weight.cpu(), twin[1].cpu())


MISUSES = {
    "a view past its storage": lambda x: x.as_strided((13,), (1,)),
    "a view of the wrong size": lambda x: x.view(5),
    "a negative size": lambda x: x.resize_(-1),
    "a size that overflows": lambda x: x.resize_(2**40, 2**40),
    "a negative storage size": lambda x: x.untyped_storage().resize_(-1),
    "a negative new storage": lambda x: UntypedStorage(-1, device=x.device),
    "a negative offset": lambda x: x.set_(x.untyped_storage(), -1, (2,)),
    "a storage of the CPU": lambda x: x.set_(UntypedStorage(8)),
    "a tensor of the CPU": lambda x: x.set_(torch.ones(2)),
    "a storage for the CPU": lambda x: torch.ones(2).set_(x.untyped_storage()),
    "a tensor for the CPU": lambda x: torch.ones(12).set_(x),
    "a tensor of another dtype": lambda x: x.set_(x.long()),
    "NumPy": lambda x: x.numpy(),
    "a Python callback on its memory": lambda x: x.apply_(abs),
    "shared memory": lambda x: x.untyped_storage()._share_fd_cpu_(),
    "a device that is not connected": lambda x: x.to("teletensor:99"),
    "a sparse layout": lambda x: x.to_sparse(),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_misuse_raises_and_harms_nothing(device, misuse):
    x = torch.arange(12.0).to(device)
    with pytest.raises((RuntimeError, TypeError, ValueError, OverflowError)):
        misuse(x)
    assert x.tolist() == list(range(12))


@can_resize_storage
def test_a_tensor_whose_storage_was_freed_cannot_be_read(device):
    x = torch.ones(12, device=device)
    x.untyped_storage().resize_(0)
    for use in x.tolist, lambda: (x + 1).tolist():
        with pytest.raises(RuntimeError):
            use()


def test_views_of_a_sliced_storage_read_and_write_their_own_elements(device):
    def run(device):
        x = torch.arange(6.0, device=device)
        y = x.new_empty(0).set_(x.untyped_storage()[8:])
        y[2:].neg_()
        return y[1].item(), y.view(2, 2)[1].tolist(), x.tolist()

    assert run(device) == run("cpu")
