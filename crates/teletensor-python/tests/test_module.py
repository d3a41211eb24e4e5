"""`torch.teletensor`, `torch.accelerator`, generators, pinned memory and printing."""

import copy
import gc
import pickle
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import teletensor


def draw(device, **options):
    return torch.rand(8, device=device, **options).tolist()


def test_a_seed_repeats_its_numbers(device):
    torch.manual_seed(1)
    first, second = draw(device), draw(device)
    torch.teletensor.manual_seed(1)
    assert draw(device) == first != second
    torch.manual_seed(-1)
    assert torch.teletensor.initial_seed() == torch.initial_seed()
    assert draw(device) != first
    torch.teletensor.seed()
    assert torch.teletensor.initial_seed() != torch.initial_seed()


def test_a_random_state_can_be_restored(device):
    draw(device)
    state = torch.teletensor.get_rng_state()
    with torch.random.fork_rng([device], device_type="teletensor"):
        forked = draw(device)
    assert draw(device) == forked
    torch.teletensor.set_rng_state(state)
    assert draw(device) == forked
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.teletensor.set_rng_state(torch.get_rng_state())


def test_a_generator_has_its_own_numbers(device):
    generator = torch.Generator("teletensor").manual_seed(3)
    assert generator.device == device
    twins = generator.clone_state(), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    state = torch.teletensor.get_rng_state()
    first = draw(device, generator=generator)
    assert draw(device, generator=generator) != first
    for twin in twins:
        assert (twin.device, draw(device, generator=twin)) == (device, first)
    assert torch.equal(torch.teletensor.get_rng_state(), state)


def test_generators_of_other_devices_are_pytorchs_own(device):
    class Derived(torch.Generator):
        pass

    assert type(torch.Generator()) is type(torch.Generator(device="cpu")) is torch._C.Generator
    for generator in torch.default_generator, torch.Generator(device), Derived():
        assert isinstance(generator, torch.Generator)
    assert not isinstance(torch.default_generator, Derived)
    assert not isinstance(0, torch.Generator)


def test_a_compiled_function_may_take_a_generator(device):
    def noisy(x, generator):
        return x * 2 + torch.rand(x.shape, device=generator.device, generator=generator)

    x = torch.ones(4, device=device)
    compiled = torch.compile(noisy)(x, torch.Generator(device).manual_seed(5))
    torch.testing.assert_close(compiled, noisy(x, torch.Generator(device).manual_seed(5)))


def test_a_graph_break_compiles_none_of_the_devices_own_code(device):
    def program(x):
        print(x.sin())
        return x.cos() * len(x.cpu().numpy().tobytes())

    torch._dynamo.reset()
    torch.compile(program)(torch.ones(2, device=device))
    seen = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in seen
    assert [name for name in seen if name.startswith(teletensor.__path__[0])] == []


@pytest.mark.parametrize("name", ["teletensor", "accelerator"])
def test_memory_statistics_follow_tensors(device, name):
    module = getattr(torch, name)
    gc.collect()
    module.empty_cache()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    tensor = torch.ones(1000, device=device)
    view = tensor[1:]
    del tensor
    assert module.memory_allocated(device) == module.memory_reserved(0) == before + 4000
    del view
    assert module.memory_allocated() == before
    assert module.max_memory_allocated() == before + 4000
    assert module.memory_stats()["allocated_bytes.all.peak"] == before + 4000


def test_free_memory_is_the_servers(start_server):
    small = teletensor.connect(start_server("--memory-limit", "64MiB", "--threads", "1").spec)
    kept = torch.rand(1 << 20, device=small)
    torch.accelerator.synchronize(small)
    free, total = torch.teletensor.mem_get_info(small)
    assert total == torch.teletensor.get_device_properties(small).total_memory == 64 << 20
    assert total - 2 * kept.nbytes < free <= total - kept.nbytes
    assert "1 thread" in torch.teletensor.get_device_name(small)


def test_the_accelerator_is_the_device(device):
    other = teletensor.connect("cpu")
    assert torch.accelerator.current_accelerator().type == "teletensor"
    assert torch.accelerator.device_count() == torch.teletensor.device_count() > other.index
    with torch.accelerator.device_index(other.index):
        assert torch.teletensor.current_device() == other.index
        assert torch.accelerator.current_stream().device == other
        with torch.teletensor.device(device):
            assert torch.accelerator.current_device_index() == 0
        assert torch.accelerator.current_device_index() == other.index
    assert torch.teletensor.current_device() == 0
    with pytest.raises(ValueError, match="no teletensor:99"):
        torch.teletensor.set_device(99)


def test_streams_run_in_order(device):
    side = torch.teletensor.Stream()
    x = torch.ones(3, device=device)
    side.wait_stream(torch.teletensor.current_stream())
    with torch.teletensor.stream(side):
        x.mul_(2).record_stream(side)
    event = side.record_event()
    torch.accelerator.current_stream().wait_event(event)
    assert event.query() and side.query()
    assert x.tolist() == [2, 2, 2]


def test_events_time_what_lies_between_them(device):
    start, end = (torch.teletensor.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(512, 512, device=device)
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    began = time.perf_counter()
    start.record()
    for _ in range(50):
        x = x @ x / 512
    end.record()
    assert 0 < start.elapsed_time(end) < (time.perf_counter() - began) * 1e3
    assert end.elapsed_time(start) == -start.elapsed_time(end)


def test_pinning_makes_a_copy_that_says_so(device):
    plain = torch.arange(6).view(2, 3).T
    pinned = plain.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and pinned.pin_memory() is pinned
    assert not plain.is_pinned() and not pinned.clone().is_pinned()
    assert pinned.data_ptr() != plain.data_ptr() and pinned.stride() == plain.stride()
    moved = pinned.to(device, non_blocking=True)
    assert not moved.is_pinned()
    assert torch.equal(moved.to("cpu", non_blocking=True), plain)
    with pytest.raises(RuntimeError, match="only dense CPU tensors"):
        moved.pin_memory()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_data_loader_pins_its_batches(device, workers):
    loader = DataLoader(TensorDataset(torch.arange(20.0)), 4, num_workers=workers, pin_memory=True)
    total = torch.zeros((), device=device)
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.to(device, non_blocking=True).sum()
    assert total.item() == 190


@pytest.mark.parametrize(
    "shape", [(), (2,), (3, 4), (100_000,), (300, 400), (2, 7, 900), (7,) * 5, (2,) * 10]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_printing_reads_only_the_edges_and_once(device, no_fallback, shape, dtype):
    local = (torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)) * 9).to(dtype)
    if len(shape) > 1:
        local = local.mH
    remote = local.to(device)
    before = teletensor.stats(device)
    printed = repr(remote)
    after = teletensor.stats(device)
    assert "".join(printed.split()).replace(",device='teletensor:0'", "") == "".join(
        repr(local).split()
    )
    assert after["blocking_reads"] - before["blocking_reads"] <= 1
    assert after["bytes_received"] - before["bytes_received"] < 6**5 * 8 + 4096
