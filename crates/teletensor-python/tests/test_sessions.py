"""Several devices, errors, interrupts, forks, failing links and long runs."""

import itertools
import multiprocessing
import os
import signal
import statistics
import threading

import psutil
import pytest
import torch
from links import Link
from torch import nn

import teletensor


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 1), nn.Tanh()).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.batches = torch.randn(16, 32, 8)
        self.device = device
        self.steps = 0

    def run(self, steps):
        for _ in range(steps):
            batch = self.batches[self.steps % 16].to(self.device)
            loss = nn.functional.mse_loss(self.model(batch), batch[:, :1])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.steps += 1
        return loss.item()

    def weights(self):
        return torch.cat([each.detach().cpu().flatten() for each in self.model.parameters()])


def test_a_model_spans_two_servers_and_moves_go_directly(device, start_server):
    second = teletensor.connect(start_server().spec)
    assert second.index > 0
    x = torch.randn(512, 64)
    first_half, second_half = nn.Linear(64, 64), nn.Linear(64, 1)
    weights = [*first_half.parameters(), *second_half.parameters()]
    expected = torch.autograd.grad(second_half(first_half(x)).square().mean(), weights)

    first_half.to(device)
    second_half.to(second)
    before = [teletensor.stats(each) for each in (device, second)]
    second_half(first_half(x.to(device)).to(second)).square().mean().backward()
    for each in device, second:
        torch.teletensor.synchronize(each)
    after = [teletensor.stats(each) for each in (device, second)]

    def grown(name):
        return sum(new[name] - old[name] for old, new in zip(before, after, strict=True))

    assert (grown("moves_direct"), grown("moves_through_client")) == (2, 0)
    assert grown("bytes_received") < x.nbytes / 10
    for weight, gradient in zip(weights, expected, strict=True):
        assert weight.grad.device == weight.device
        torch.testing.assert_close(weight.grad.cpu(), gradient)

    pairs = torch.randn(3, 2, dtype=torch.complex64)
    assert torch.equal(pairs.to(device).mH.to(second).cpu(), pairs.mH)
    with pytest.raises(RuntimeError, match="same device"):
        first_half.bias + second_half.bias


def test_a_session_goes_over_iroh(start_server):
    # A ticket without a relay keeps the client from the public ones.
    server = start_server("--iroh", "--relays", "disabled", "--iroh-listen", "127.0.0.1:0")
    spec = server.next_spec()
    assert spec.startswith("iroh://")
    assert Training(teletensor.connect(spec)).run(5) == pytest.approx(Training("cpu").run(5), 1e-5)


def test_a_session_goes_on_after_running_out_of_memory(start_server):
    small = teletensor.connect(start_server("--memory-limit", "32MiB").spec)
    kept = torch.arange(3, device=small)
    with pytest.raises(torch.OutOfMemoryError):
        torch.rand(16 << 20, device=small).sum().item()
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(16 << 20).to(small).sum().item()
    assert (kept + 1).tolist() == [1, 2, 3]


def test_a_late_error_names_its_op_and_spoils_only_what_depends_on_it(start_server):
    device = teletensor.connect(start_server().spec)
    table = torch.ones(4, 2, device=device)
    spoiled = table.index_select(0, torch.tensor([1, 9], device=device)) * 2
    with pytest.raises(IndexError, match="index_select: index 9"):
        spoiled.cpu()
    assert table.sum().item() == 8


def test_ctrl_c_ends_a_waiting_read_and_the_session_goes_on(start_server):
    # A shell starts a job in the background with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    server = start_server()
    device = teletensor.connect(server.spec)
    x = torch.arange(3, device=device)
    for wait in (x + 1).tolist, x.sum().item, lambda: torch.teletensor.synchronize(device):
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
        server.process.send_signal(signal.SIGCONT)
    assert (x * 2).tolist() == [0, 2, 4]


def test_connect_works_again_after_a_lost_session(start_server):
    server = start_server()
    device = teletensor.connect(server.spec)
    lost = torch.rand(3, device=device)
    server.process.send_signal(signal.SIGINT)
    server.process.wait()
    with pytest.raises(ConnectionError):
        lost.cpu()
    torch.manual_seed(11)

    start_server("--listen", server.spec.removeprefix("ws://"))
    assert teletensor.connect(server.spec) == device
    assert torch.rand(3, device=device).tolist() == torch.rand(3, device="teletensor:0").tolist()
    with pytest.raises(ConnectionError):
        (lost + torch.ones(3, device=device)).cpu()
    assert torch.ones(3, device=device).sum().item() == 3


def use_after_fork(tensors, results):
    try:
        results.put((tensors[0] + 1).tolist())
    except ConnectionError as error:
        tensors.clear()
        torch.manual_seed(0)
        results.put(str(error))


def test_a_forked_child_is_refused_and_leaves_its_parents_session_alone(device):
    tensors = [torch.arange(3, device=device)]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=use_after_fork, args=(tensors, results))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert "fork" in results.get()
    assert (tensors[0] + 1).tolist() == [1, 2, 3]


def test_a_forked_child_frees_the_tensors_of_other_threads(device):
    local, is_held, is_forked = threading.local(), threading.Event(), threading.Event()

    def hold():
        local.tensor = torch.ones(2, device=device)
        is_held.set()
        is_forked.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    child = multiprocessing.get_context("fork").Process(target=int, daemon=True)
    child.start()
    is_forked.set()
    child.join(60)
    assert child.exitcode == 0


def test_training_over_a_link_that_is_cut_ends_with_the_same_weights(server, device):
    with Link(server.spec, cut_every=0.3) as link:
        interrupted = Training(teletensor.connect(link.spec))
        while link.counts()["cuts"] < 6:
            interrupted.run(10)
        weights = interrupted.weights()
    steady = Training(device)
    steady.run(interrupted.steps)
    assert torch.equal(weights, steady.weights())


def test_memory_is_flat_on_both_sides_over_10_000_steps(start_server):
    server = start_server()
    training = Training(teletensor.connect(server.spec))

    def after(steps):
        for _ in range(steps // 50):
            training.run(50)
        torch.teletensor.synchronize(training.device)
        held = teletensor.stats(training.device)["tensors"]
        allocated = torch.teletensor.memory_allocated(training.device)
        resident = [psutil.Process(pid).memory_info().rss for pid in (None, server.process.pid)]
        return (held, allocated), resident

    counts, residents = zip(*(after(1_000) for _ in range(10)), strict=True)
    assert len(set(counts)) == 1
    # A heap also grows in rare jumps, but a leak is steady. This finds one of 64 bytes a step.
    for sizes in zip(*residents, strict=True):
        assert statistics.median(new - old for old, new in itertools.pairwise(sizes)) < 64_000
