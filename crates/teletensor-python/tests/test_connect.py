"""What `import teletensor` and `connect` do to an interpreter."""

import importlib.util
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import teletensor
from teletensor import _hooks
from teletensor._imports import when_imported


def test_pytorch_is_unchanged_until_a_connect_succeeds(run_script):
    result = run_script("""
        import socket, sys
        import teletensor

        def refusal(kind, *arguments):
            try:
                teletensor.connect(*arguments)
            except kind as error:
                return str(error)
            raise AssertionError(f"connect{arguments} succeeded")

        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        assert "pip install torch" in refusal(ImportError)
        del sys.modules["torch"]

        import torch

        def state():
            owners = torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.nn.Module
            names = [{name: id(value) for name, value in vars(each).items()} for each in owners]
            return names, torch.accelerator.current_accelerator()

        hook = torch._C._acc.DeviceGuard
        del torch._C._acc.DeviceGuard
        assert "lacks torch._C._acc.DeviceGuard" in refusal(RuntimeError)
        torch._C._acc.DeviceGuard = hook

        before = state()
        with socket.socket() as silent:
            silent.bind(("127.0.0.1", 0))
            refusal(ConnectionError, f"ws://127.0.0.1:{silent.getsockname()[1]}")
        refusal(ValueError, "box:3000")
        refusal(OSError, None, "not the token")
        assert state() == before

        torch.manual_seed(7)
        device = teletensor.connect()
        assert state() != before
        assert torch.teletensor.initial_seed() == 7
        kept = torch.ones(2, device="teletensor", requires_grad=True)
        (kept * 3).sum().backward()
        print(kept.grad)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "tensor([3., 3.], device='teletensor:0')\n"


def test_a_backend_that_holds_pytorchs_one_place_is_named():
    with pytest.raises(RuntimeError, match="`teletensor` has taken it"):
        _hooks.check()


def test_connecting_again_gives_the_same_device_and_keeps_its_random_state(server, device):
    torch.rand(3, device=device)
    state = torch.teletensor.get_rng_state(device)
    assert teletensor.connect(server.spec) == device == torch.device("teletensor:0")
    assert torch.equal(torch.teletensor.get_rng_state(device), state)


def test_this_machines_cpu_is_a_device_too():
    local = teletensor.connect("cpu")
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal((x.to(local) @ x.to(local).T).cpu(), x @ x.T)


def test_stats_count_what_crosses_the_link(device):
    before = teletensor.stats(device)
    torch.rand(100_000).to(device).neg().cpu()
    grown = {name: count - before[name] for name, count in teletensor.stats(device).items()}
    assert 400_000 <= grown["bytes_sent"] < 420_000
    assert 400_000 <= grown["bytes_received"] < 420_000
    assert (grown["blocking_reads"], grown["cpu_fallbacks"]) == (1, 0)
    with pytest.raises(ValueError, match="no teletensor:99"):
        teletensor.stats("teletensor:99")
    with pytest.raises(ValueError, match="but got cpu"):
        teletensor.stats("cpu")


def test_moving_a_model_keeps_tied_weights_and_its_optimizer(device):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    weight = model[1].weight = model[0].weight
    before = weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.to(device)
    assert model[0].weight is model[1].weight is weight
    assert weight.device == device
    model(torch.arange(5, device=device)).sum().backward()
    optimizer.step()
    with torch.inference_mode():
        assert torch._has_compatible_shallow_copy_type(torch.ones(1, device=device), before)
    model.cpu()
    assert model[0].weight is model[1].weight is weight
    torch.testing.assert_close(weight.detach(), before - weight.grad)


def test_a_lazy_module_moves_before_it_has_weights(device):
    assert nn.LazyLinear(2).to(device)(torch.ones(3, device=device)).device == device


def test_data_is_not_swapped_with_a_tensor_of_another_kind(device):
    ours = torch.ones(2, device=device)
    for other in torch.ones(2, device="meta"), torch.ones(2).to_sparse():
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            ours.data = other
    model = nn.Linear(2, 2, device="meta").to_empty(device=device)
    assert model.weight.device == device


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_redraws_the_same_dropout(device, use_reentrant):
    x = torch.ones(200, device=device, requires_grad=True)
    dropped = checkpoint(nn.Dropout(), x, use_reentrant=use_reentrant)
    dropped.sum().backward()
    assert set(dropped.tolist()) == {0, 2}
    assert torch.equal(x.grad.cpu(), dropped.detach().cpu())


def test_an_error_in_a_backward_hook_reaches_the_caller(device):
    x = torch.ones(2, device=device, requires_grad=True)
    doubled = x * 2
    doubled.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doubled.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_backward_runs_on_the_thread_that_calls_it(device):
    threads = []

    def differentiate():
        x = torch.ones(2, device=device, requires_grad=True)
        x.register_hook(lambda gradient: threads.append(threading.current_thread()))
        torch.autograd.grad(x.sum(), x)

    thread = threading.Thread(target=differentiate)
    thread.start()
    thread.join()
    assert threads == [thread]


def test_a_transformer_encoder_in_eval_mode_stays_on_the_device(device, no_fallback):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    x = torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.to(device)(x.to(device), src_key_padding_mask=padding.to(device))
    torch.testing.assert_close(actual.cpu(), expected)


def test_each_way_to_set_matmul_precision_reaches_the_device(device, monkeypatch):
    told = {}
    set_precision = teletensor._native.set_matmul_precision

    def record(index, precision):
        set_precision(index, precision)
        told[index] = precision

    monkeypatch.setattr(teletensor._native, "set_matmul_precision", record)
    for precision in "medium", "high", "highest":
        torch.set_float32_matmul_precision(precision)
        assert told == dict.fromkeys(range(torch.teletensor.device_count()), precision)
    for allowed, precision in (True, "high"), (False, "highest"):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        assert told[device.index] == precision


def test_a_library_is_patched_once_as_its_import_ends(tmp_path, monkeypatch):
    (tmp_path / "a_late_library.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    answers = []
    when_imported("a_late_library", lambda module: answers.append(module.answer))
    assert importlib.util.find_spec("a_late_library") and answers == []
    module = importlib.reload(importlib.import_module("a_late_library"))
    assert answers == [42]
    assert isinstance(module.__loader__, importlib.machinery.SourceFileLoader)
    when_imported("a_late_library", answers.append)
    assert answers == [42, sys.modules.pop("a_late_library")]
