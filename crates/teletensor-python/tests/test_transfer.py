"""Copies to, from and on the device, and weights on their way through the store."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from links import Link
from torch import nn

import teletensor
from teletensor._transfer import loading_weights

NATIVE = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint8),
]
COMPLEX = [torch.complex64, torch.complex128]
STORED_ONLY = [torch.uint16, torch.uint64, torch.float8_e4m3fn]
WAYS = [("cpu", "teletensor"), ("teletensor", "cpu"), ("teletensor", "teletensor")]

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, :, ::2].mT,
    "expanded": lambda x: x[:1, :, :1].expand(3, 4, 4, 8),
    "empty": lambda x: x[:, :0],
    "scalar": lambda x: x[1, 2, 3, 1],
    "conjugate": lambda x: x.conj(),
    "negative": lambda x: x.conj().imag if x.is_complex() else x,
    "rank 9": lambda x: x.view(3, *[2] * 8)[1:],
    "rank 9, reversed": lambda x: x.view(3, *[2] * 8).permute(*range(8, -1, -1)),
}


def counting(dtype):
    values = torch.arange(768.0).remainder(101).view(3, 4, 8, 8)
    return (torch.complex(values, -values.flip(0)) if dtype.is_complex else values).to(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.cpu().to(torch.complex128).tolist() == expected.to(torch.complex128).tolist()


def traffic(device, action, name="bytes_sent"):
    torch.teletensor.synchronize(device)
    before = teletensor.stats(device)[name]
    action()
    torch.teletensor.synchronize(device)
    return teletensor.stats(device)[name] - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.uint16])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_to_and_clone_keep_values_and_strides(no_fallback, layout, dtype):
    local = layout(counting(dtype))
    expected = local.clone()
    remote = layout(counting(dtype).to("teletensor"))
    for moved in local.to("teletensor"), remote.cpu(), remote.clone():
        assert_same(moved, expected)
        assert moved.stride() == expected.stride() or moved.numel() == 0
        assert not (moved.is_conj() or moved.is_neg() or moved._is_view())


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"expanded"}))
def test_copy_writes_only_its_view(no_fallback, name, dtype):
    expected = counting(dtype)
    view = LAYOUTS[name](expected)
    source = view.clone(memory_format=torch.contiguous_format) + 1
    view.copy_(source)
    for origin, destination in WAYS:
        actual = counting(dtype).to(destination)
        LAYOUTS[name](actual).copy_(source.to(origin))
        assert_same(actual, expected)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("origin, destination", WAYS)
def test_every_dtype_converts_to_every_other(origin, destination):
    for old, new in itertools.product(NATIVE + COMPLEX + STORED_ONLY, repeat=2):
        local = counting(old)[0, 0, :2]
        assert_same(local.to(origin).to(destination, new), local.to(new))


@pytest.mark.parametrize("origin, destination", WAYS)
def test_copy_broadcasts_and_refuses_what_the_cpu_refuses(no_fallback, origin, destination):
    row = torch.arange(3, device=origin)
    assert torch.empty(2, 3, device=destination).copy_(row).tolist() == [[0, 1, 2]] * 2
    assert torch.empty(2, device=destination).copy_(row[2]).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="must match"):
        torch.empty(4, device=destination).copy_(row)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.empty(1, device=destination).expand(3).copy_(row)


def test_a_memory_format_can_be_asked_for(device):
    moved = counting(torch.float32).to(device, memory_format=torch.channels_last)
    assert moved.is_contiguous(memory_format=torch.channels_last)
    back = moved.to("cpu", memory_format=torch.contiguous_format)
    assert back.is_contiguous() and torch.equal(back, counting(torch.float32))


def test_an_upload_takes_the_values_of_its_moment(device):
    local = torch.ones(100_000)
    remote = local.to(device, non_blocking=True)
    with loading_weights():
        weight = local.to(device)
        local.zero_()
    assert remote.sum().item() == weight.sum().item() == 100_000


def test_only_the_narrower_dtype_crosses_and_a_repeated_element_once(device):
    count = 100_000
    narrow = torch.ones(count, dtype=torch.uint8)
    wide = torch.rand(count, dtype=torch.float64)
    assert traffic(device, lambda: narrow.to(device, torch.float32)) < 1.1 * count
    assert traffic(device, lambda: wide.to(device, torch.float16)) < 2.1 * count
    assert traffic(device, lambda: wide[:1].expand(count).to(device)) < 0.1 * count
    remote = wide.to(device)
    assert traffic(device, lambda: remote.to("cpu", torch.float16), "bytes_received") < 2.1 * count


def test_a_meta_tensor_takes_no_data_and_gives_none(device):
    assert torch.ones(2, 3, device=device).T.to("meta").stride() == (1, 3)
    with pytest.raises(NotImplementedError, match="meta"):
        torch.ones(2, device="meta").to(device)


def test_numbers_come_back_from_every_dtype(device):
    for dtype in NATIVE + COMPLEX + STORED_ONLY:
        expected = counting(dtype)[0, 0, 0, 5].item()
        actual = counting(dtype).to(device)[0, 0, 0, 5].item()
        assert (actual, type(actual)) == (expected, type(expected))


def test_gradients_cross_back(device):
    local = torch.ones(3, dtype=torch.float64, requires_grad=True)
    (local.to(device, torch.float32) * 2).cpu().sum().backward()
    assert torch.equal(local.grad, torch.full((3,), 2, dtype=torch.float64))


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(50)))


def test_a_second_move_of_a_model_sends_next_to_nothing_and_waits_once(server):
    with Link(server.spec, delay=0.005) as link:
        far = teletensor.connect(link.spec)
        first = traffic(far, lambda: layers(0).to(far))
        assert first > 50 * 256 * 256 * 4
        model, state = layers(0), layers(0).state_dict()
        for load in lambda: model.to(far), lambda: model.load_state_dict(state):
            turns = link.counts()["turns"]
            assert traffic(far, load) < first / 100
            assert link.counts()["turns"] - turns < len(state) / 4
        for name, weight in model.state_dict().items():
            assert torch.equal(weight.cpu(), state[name])


def test_models_that_share_stored_weights_change_apart(device):
    changed, kept = layers(1)[:1].to(device), layers(1)[:1].to(device)
    changed[0].weight.detach().zero_()
    assert torch.equal(kept[0].weight.cpu(), layers(1)[0].weight)


def is_stored(device, upload):
    """Whether `upload` leaves a new tensor in the weight store."""
    tensor = torch.rand(300_000, generator=torch.Generator().manual_seed(torch.Generator().seed()))
    kept = upload(tensor)
    assert torch.equal(kept.cpu(), tensor)
    return traffic(device, loading_weights()(lambda: tensor.to(device).sum())) < tensor.nbytes / 2


def test_only_the_loading_threads_uploads_are_stored(device):
    def from_new_thread(tensor, include_threads):
        with loading_weights(include_threads), ThreadPoolExecutor(1) as pool:
            return pool.submit(tensor.to, device).result()

    def from_older_threads_child(tensor):
        with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as child:
            older.submit(threading.get_ident).result()
            with loading_weights(include_threads=True):
                return older.submit(lambda: child.submit(tensor.to, device).result()).result()

    def from_thread_that_outlasts_loading(tensor):
        with ThreadPoolExecutor(1) as pool:
            with loading_weights(include_threads=True):
                pool.submit(threading.get_ident).result()
            return pool.submit(tensor.to, device).result()

    def as_gradient(tensor):
        module = nn.ParameterList([torch.zeros_like(tensor)])
        module[0].grad = tensor.clone()
        return module.to(device)[0].grad

    assert not is_stored(device, as_gradient)
    assert is_stored(device, loading_weights()(lambda tensor: tensor.to(device)))
    assert is_stored(device, lambda tensor: from_new_thread(tensor, include_threads=True))
    assert not is_stored(device, lambda tensor: tensor.to(device))
    assert not is_stored(device, lambda tensor: from_new_thread(tensor, include_threads=False))
    assert not is_stored(device, from_older_threads_child)
    assert not is_stored(device, from_thread_that_outlasts_loading)


def test_a_module_that_overrides_parameters_moves(device):
    class Frozen(nn.Linear):
        def parameters(self):
            return [self.bias]

    assert Frozen(2, 2).to(device).weight.device == device


def test_a_batch_is_not_stored_while_a_file_of_weights_is_open(device, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(3)}, tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt", device=str(device)) as file:
        assert file.get_tensor("weight").tolist() == [1, 1, 1]
        assert not is_stored(device, lambda tensor: tensor.to(device))
