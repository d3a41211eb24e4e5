"""The PyTorch backend as its users meet it: the command, and a PyTorch client."""

import random
import resource
import subprocess
import sys

import pytest
import torch
from conftest import Server, command_after

import teletensor

COMMAND = [sys.executable, "-m", "teletensor._command"]
LIMIT = 256 << 20


@pytest.fixture(scope="module")
def mixed(environment):
    """Our CPU backend as device 0, and PyTorch's as device 1."""
    server = Server("--device", "torch:cpu", "--threads", "2", "--memory-limit", str(LIMIT))
    yield server
    server.stop()


@pytest.fixture(scope="module")
def served(mixed):
    return teletensor.connect(f"{mixed.spec}?device=1")


def error_line(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


def peak_bytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_a_device_that_pytorch_lacks_is_refused_with_those_that_it_has():
    line = error_line(*COMMAND, "serve", "--device", "torch:cuda:99")
    assert "has no cuda:99 here; it has " in line and "torch:cpu" in line


def test_without_pytorch_the_command_says_how_to_install_it():
    command = command_after("import sys; sys.modules['torch'] = None")
    assert "-m pip install torch" in error_line(*command, "serve", "--device", "torch:cpu")


def test_gpus_that_cuda_hides_are_not_left_to_wgpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = command_after("import torch; torch.version.cuda = '13.0'")
    assert "has no cuda:0 here" in error_line(*command, "serve", "--device", "cuda:0")


def test_a_dtype_that_the_device_lacks_is_refused_in_one_line(start_server):
    prelude = "from teletensor._torch_backend.device import DTYPES; del DTYPES['f64']"
    server = start_server("--device", "torch:cpu", prelude=prelude)
    ones = torch.ones(3, device=teletensor.connect(f"{server.spec}?device=1"))
    with pytest.raises(RuntimeError, match=r"^[^\n]*f64 is not supported by CPU .PyTorch[^\n]*$"):
        ones.double()
    assert ones.sum().item() == 3


def test_tf32_is_allowed_only_while_a_client_asks_for_it(start_server):
    prelude = """
        import torch
        from teletensor._torch_backend.kernels import KERNELS

        def report(a, b):
            flags = [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]
            return torch.tensor([flags], dtype=a.dtype)

        KERNELS["matmul"] = report
    """
    server = start_server("--device", "torch:cpu", prelude=prelude)
    ones = torch.ones(2, 2, device=teletensor.connect(f"{server.spec}?device=1"))
    assert (ones[:1] @ ones).tolist() == [[0, 0]]
    torch.set_float32_matmul_precision("high")
    try:
        assert (ones[:1] @ ones).tolist() == [[1, 1]]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (ones[:1] @ ones).tolist() == [[0, 0]]


def test_new_tensors_show_nothing_of_another_session(mixed, served, run_script):
    source = """
        import teletensor, torch
        device = teletensor.connect()
        for size in [100, 10_000, 1_000_000]:
            assert torch.rand(size, device=device).add(7).min() >= 7
    """
    done = run_script(source, spec=f"{mixed.spec}?device=1")
    assert done.returncode == 0, done.stderr
    for size in [100, 10_000, 1_000_000]:
        assert not torch.empty(size, device=served).cpu().any()


def test_a_client_is_told_to_start_a_server():
    with pytest.raises(ValueError, match="teletensor serve --device torch:cpu"):
        teletensor.connect("torch:cpu")


@pytest.mark.parametrize("subcommand", ["devices", "status"])
def test_the_backend_is_named(mixed, subcommand):
    said = subprocess.check_output([*COMMAND, subcommand, mixed.spec], text=True)
    assert f"CPU (PyTorch {torch.__version__}, 2 threads)" in said


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_seed_gives_the_numbers_of_our_own_backend(device, served, dtype):
    def draw(device):
        torch.manual_seed(2**63 + 5)
        # That is more than one chunk.
        return [
            make(300_001, dtype=dtype, device=device).cpu() for make in [torch.rand, torch.randn]
        ]

    (uniform, normal), (our_uniform, our_normal) = draw(served), draw(device)
    assert torch.equal(uniform, our_uniform)
    torch.testing.assert_close(normal, our_normal)


# On small whole numbers these are exact in any dtype. Some write to tensors that others view.
STEPS = [
    lambda a, b: (a + b) % 7,
    lambda a, b: (a * b + b) % 11,
    lambda a, b: torch.where(a < b, a, b.t()),
    lambda a, b: a.t(),
    lambda a, b: a.clone(),
    lambda a, b: a.flip(0),
    lambda a, b: a.sort(dim=1, descending=True, stable=True).values,
    lambda a, b: b.gather(1, a.sort(dim=0, stable=True).indices),
    lambda a, b: b[a.argmax(1)],
    lambda a, b: a.scatter(0, b.long() % 3, b),
    lambda a, b: a.scatter_add(1, b.long() % 3, b % 2) % 7,
    lambda a, b: (a % 3) @ (b % 2) % 7,
    lambda a, b: (a.long().cumsum(0) % 13).to(a.dtype),
    lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b: a.add_(b.clone()).remainder_(9),
    lambda a, b: (a[1:].copy_(b[:1].clone()), a)[1],
]


def run_sequence(seed, dtype, device):
    choose = random.Random(seed)
    side = choose.choice([3, 8, 17])
    values = torch.randint(7, (3, side, side), generator=torch.Generator().manual_seed(seed))
    pool, read = [it.to(dtype).to(device) for it in values], []
    for _ in range(60):
        place = choose.randrange(len(pool))
        a = pool.pop(place) if len(pool) > 3 and choose.random() < 0.5 else pool[place]
        pool.append(choose.choice(STEPS)(a, choose.choice(pool)))
        del a
        if choose.random() < 0.1:
            read.append(choose.choice(pool).cpu())
    return torch.stack(read + [it.cpu() for it in pool])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_random_sequences_agree_with_our_cpu_backend(device, served, dtype):
    for seed in range(8):
        assert torch.equal(run_sequence(seed, dtype, served), run_sequence(seed, dtype, device)), (
            seed
        )


@pytest.mark.parametrize("shapes", [[(90, 90), ()], [(90, 1), (90,)], [(2, 90, 90)] * 2])
def test_a_large_where_keeps_every_bit(served, shapes):
    special = torch.tensor([float("nan"), float("inf"), -0.0, 1e-40, -3.5])
    a, b = (special[torch.randint(5, shape)] for shape in shapes)
    condition = torch.rand(90, 90) < 0.5
    expected = torch.where(condition, a, b).view(torch.int32)
    moved = [it.to(served) for it in [condition, a, b]]
    # The first has inputs that are used again, and the second may overwrite one.
    results = [torch.where(*moved), torch.where(moved[0], moved[1].neg().neg(), moved[2])]
    assert all(torch.equal(it.cpu().view(torch.int32), expected) for it in results)


def test_a_pool_of_many_channels_has_the_values_and_indices_of_our_own(device, served):
    x = torch.randint(3, (2, 19, 9, 8)).float()
    x[0, :, 4, 4], x[1, :, :3, :3] = float("nan"), -float("inf")
    ours, theirs = (
        torch.nn.functional.max_pool2d(x.to(it), 3, 2, 1, return_indices=True)
        for it in [device, served]
    )
    torch.testing.assert_close(theirs, ours, equal_nan=True, check_device=False)


def test_a_last_use_is_overwritten_and_a_view_takes_no_memory(served):
    x = torch.ones(LIMIT // 4 * 3 // 4, device=served)
    for _ in range(3):
        x.mul_(2)
    assert x.view(3, -1).t()[::2].max().item() == 8


def test_scratch_space_is_counted_before_pytorch_is_asked(mixed, served):
    before = peak_bytes(mixed)
    with pytest.raises(torch.OutOfMemoryError, match="are needed"):
        # PyTorch would make 2 GiB of `int64` to sum.
        torch.ones(1, dtype=torch.int32, device=served).expand(1 << 28).sum().item()
    assert peak_bytes(mixed) < before + LIMIT


def test_an_op_that_would_run_for_minutes_is_refused(served):
    with pytest.raises(RuntimeError, match="would run for about"):
        torch.ones(1, device=served).expand(1 << 40).sum().item()
    assert torch.ones(3, device=served).sum().item() == 3


def test_running_out_inside_pytorch_poisons_one_op(start_server):
    server = start_server("--device", "torch:cpu", "--memory-limit", "512GiB", "--threads", "2")
    device = teletensor.connect(f"{server.spec}?device=1")
    kept = torch.arange(4.0, device=device) + 1
    assert kept.sum().item() == 10
    with open(f"/proc/{server.process.pid}/statm") as pages:
        mapped = int(pages.read().split()[0]) * resource.getpagesize()
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, [mapped + (1 << 30)] * 2)
    with pytest.raises(torch.OutOfMemoryError, match="PyTorch found no room"):
        kept[:1].expand(1 << 30).exp().sum().item()
    assert kept.sum().item() == 10
