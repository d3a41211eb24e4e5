"""Checks that are written for CUDA. test_runner.py runs them in one `python -m teletensor`."""

import importlib.util
import io
import json
import pickle
import sys
import tempfile
import traceback
import warnings
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

REMOTE = torch.device("teletensor:0")
CUDAS = ["cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0]

# A spawned worker runs this line too.
OFFSET = torch.ones(1, device="cuda").item()


def check_factories():
    x = torch.arange(3.0)
    for cuda in CUDAS:
        made = [
            torch.tensor([0.0, 1, 2], device=cuda),
            torch.as_tensor(x, device=cuda),
            torch.asarray(x, device=cuda),
            torch.arange(3.0, device=cuda),
            torch.linspace(0, 2, 3, device=cuda),
            torch.zeros_like(x, device=cuda).copy_(x),
            x.new_ones(3, device=cuda).cumsum(0) - 1,
            x.new_tensor([0, 1, 2], device=cuda),
            x.cuda().new([0, 1, 2]),
            x.to(cuda),
            x.to(device=cuda, non_blocking=True),
            x.double().to(cuda, torch.float32),
            x.cuda(cuda),
            x.pin_memory().cuda(non_blocking=True),
        ]
        for tensor in made:
            assert tensor.device == REMOTE and tensor.is_cuda
            assert tensor.tolist() == [0, 1, 2]
            assert tensor.to(cuda) is tensor and tensor.cuda() is tensor
    assert not x.is_cuda


def check_every_factory_that_takes_a_default_device():
    from torch.utils._device import _device_constructors

    arguments = {"empty_permuted": ((2,), (0,)), "empty_strided": ((2,), (1,)), "full": ((2,), 1)}
    arguments |= {"linspace": (0, 1, 2), "logspace": (0, 1, 2), "randint": (2, (2,))}
    arguments |= {"range": (0, 2), "tril_indices": (2, 2), "triu_indices": (2, 2)}
    for constructor in _device_constructors():
        name = constructor.__name__.removeprefix("fft_")
        if not any(kind in name for kind in ("sparse", "nested", "quantized")):
            factory = getattr(torch.fft if "fft" in name else torch, name)
            assert factory(*arguments.get(name, (2,)), device="cuda").device == REMOTE, name


def check_modules():
    for move in (nn.Module.cuda, *(lambda module, cuda=cuda: module.to(cuda) for cuda in CUDAS)):
        assert move(nn.Linear(1, 1)).weight.device == REMOTE
    assert nn.Linear(1, 1, device="cuda").weight.device == REMOTE
    assert nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight.device == REMOTE
    assert nn.LazyLinear(2).cuda()(torch.ones(3).cuda()).shape == (2,)
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)]).to("cuda")
    assert packed.is_cuda and nn.GRU(1, 2).cuda()(packed)[1].is_cuda


def check_default_devices():
    with torch.device("cuda"):
        assert torch.ones(1).device == REMOTE
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device() == nn.Linear(1, 1).weight.device == REMOTE
        assert torch.as_tensor([1]).is_cuda and not torch.ones(1, device="cpu").is_cuda
    finally:
        torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    try:
        assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


def check_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert (x.device, x.dtype, x.tolist()) == (REMOTE, torch.float32, [1, 2])
    assert torch.cuda.LongTensor(2, 3).shape == torch.cuda.LongTensor(torch.Size([2, 3])).shape
    assert isinstance(x, torch.cuda.FloatTensor) and x.type() == "torch.cuda.FloatTensor"
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert not isinstance(x, torch.cuda.HalfTensor)
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor", x.half().type()):
        assert_close(x.cpu().type(kind), x.half())
    assert_close(x.type(torch.LongTensor), torch.tensor([1, 2]))
    assert_close(torch.tensor([1, 2]).type_as(x), x)
    assert_close(x.type(torch.int32), x.int())


def check_queries():
    cuda = torch.cuda
    assert cuda.is_available() and cuda.is_initialized() and cuda.is_bf16_supported()
    assert (cuda.device_count(), cuda.current_device()) == (1, 0)
    for device in CUDAS:
        cuda.set_device(device)
        cuda.synchronize(device)
        torch.accelerator.synchronize(device)
        properties = cuda.get_device_properties(device)
        assert properties.name == cuda.get_device_name(device=device) != ""
        assert (properties.major, properties.minor) == cuda.get_device_capability(device)
        assert 0 < cuda.mem_get_info(device)[0] <= properties.total_memory
        with cuda.device(device), cuda.nvtx.range("step"):
            assert cuda.current_stream(device) == cuda.Stream(device)


def check_memory():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated("cuda")
    x = torch.ones(1000, device="cuda")
    assert torch.cuda.memory.memory_allocated() == before + x.nbytes
    del x
    assert torch.cuda.max_memory_allocated() >= before + 4000
    assert f"{before:,} bytes allocated" in torch.cuda.memory_summary()


def check_streams_and_events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream):
        x = torch.ones(3).cuda(non_blocking=True) * 2
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0 and x.tolist() == [2, 2, 2]


def check_random_numbers():
    def draw(**options):
        return torch.rand(4, device="cuda", **options).tolist()

    for seed in (torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all):
        seed(5)
        first = draw()
        seed(5)
        assert first == draw() != draw() and torch.cuda.initial_seed() == 5
    state = torch.cuda.get_rng_state("cuda")
    with torch.random.fork_rng():
        expected = draw()
    assert draw() == expected
    torch.cuda.random.set_rng_state(state)
    assert draw() == expected
    one, other = torch.Generator("cuda"), torch.Generator(device=torch.device("cuda:0"))
    assert draw(generator=one.manual_seed(1)) == draw(generator=other.manual_seed(1)) != expected


def check_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x

    x = torch.ones(2, 2, device="cuda")
    for region, dtype in [
        (torch.autocast("cuda"), torch.float16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (torch.autocast("cuda:0"), torch.float16),
        (torch.cuda.amp.autocast(), torch.float16),
    ]:
        with region:
            assert (x @ x).dtype == dtype == torch.get_autocast_dtype("cuda")
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            assert Square.apply(x @ x).dtype == torch.float32
            with torch.autocast(x.device.type, enabled=False):
                assert (x @ x).dtype == torch.float32
    assert not torch.is_autocast_enabled() and (x @ x).dtype == torch.float32
    for scaler in (torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(x)[0, 0] == 2**16
        scaler.update(torch.tensor(4.0, device="cuda"))
        assert scaler.get_scale() == 4


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def check_checkpoints():
    x = torch.arange(4.0)
    with zipfile.ZipFile(saved(x.cuda())) as archive:
        index = archive.read("archive/data.pkl")
    assert b"cuda:0" in index and b"teletensor" not in index
    assert_close(torch.load(saved(x.cuda())), x.cuda())
    for location in ("cpu", {"cuda:0": "cpu"}):
        assert_close(torch.load(saved(x.cuda()), map_location=location), x)
    for location in (*CUDAS[:4], {"cpu": "cuda:0"}, lambda storage, _: storage.cuda()):
        assert_close(torch.load(saved(x), map_location=location), x.cuda())
    assert_close(pickle.loads(pickle.dumps(x.cuda())), x.cuda())
    assert torch.UntypedStorage(4, device="cuda").is_cuda


def check_compiled_and_scripted_code():
    def function(x):
        assert x.is_cuda
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast("cuda", torch.bfloat16):
            y = x @ torch.eye(2, device=device)
        return y + torch.ones(2).cuda().to(y.dtype) + torch.ones(2).to("cuda", y.dtype)

    def scripted(x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.float64) + torch.ones(2, device=x.device)

    x = torch.ones(2, 2, device="cuda")
    assert_close(torch.compile(function, fullgraph=True)(x), torch.full_like(x, 3).bfloat16())
    assert_close(torch.compile(lambda x: (torch.cuda.synchronize(), x + x)[1])(x), 2 * x)
    assert_close(torch.jit._script.script(scripted)(x), x.double() * 2)


def check_data_parallel_runs_as_on_one_gpu():
    linear, x = nn.Linear(2, 1), torch.ones(4, 2)
    expected = linear(x)
    model = nn.DataParallel(linear)
    assert_close(model(x), expected.cuda())
    assert list(model.state_dict()) == ["module.weight", "module.bias"]


def check_cuda_only_code_is_out_of_reach():
    from torch.utils._triton import has_triton

    assert importlib.util.find_spec("triton") is None and not has_triton()
    assert not torch.distributed.is_nccl_available()
    for action in (torch.cuda.CUDAGraph, torch.cuda.cudart):
        with pytest.raises(RuntimeError, match="needs a real CUDA device"):
            action()
    for action in (lambda: torch.ones(1, device="cuda:1"), lambda: torch.ones(1).cuda(1)):
        with pytest.raises((RuntimeError, ValueError), match="teletensor:1"):
            action()


def add_offset(rows):
    return torch.tensor(rows) + OFFSET


def check_spawned_workers():
    loader = DataLoader(
        range(4), 2, num_workers=1, collate_fn=add_offset, multiprocessing_context="spawn"
    )
    assert [batch.cuda().tolist() for batch in loader] == [[1, 2], [3, 4]]


def check_training_gives_what_the_cpu_gives():
    def train(device):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(32, 1, 8, 8), torch.randint(3, (32,)))
        loader = DataLoader(data, 8, shuffle=True, num_workers=1, pin_memory=True)
        layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(36, 3)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = torch.amp.GradScaler(device.type, init_scale=256)
        for images, labels in [*loader, *loader]:
            images, labels = images.to(device, non_blocking=True), labels.to(device)
            with torch.autocast(device.type, torch.float16):
                loss = functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return torch.load(saved(model.state_dict()))

    actual = train(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert {tensor.device for tensor in actual.values()} == {REMOTE}
    assert_close(actual, train(torch.device("cpu")), atol=2e-2, rtol=0, check_device=False)


def check_transformers():
    import safetensors.torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2, 3]])
    expected = model.generate(ids, max_new_tokens=3).cuda()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for device_map in (*CUDAS, "auto", {"": "cuda"}):
            loaded = type(model).from_pretrained(folder, device_map=device_map)
            assert_close(loaded.generate(ids.cuda(), max_new_tokens=3), expected)
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors", device="cuda")
        assert_close(weights["lm_head.weight"], loaded.lm_head.weight)

        arguments = transformers.TrainingArguments(
            folder, max_steps=2, bf16=True, skip_memory_metrics=False, disable_tqdm=True
        )
        examples = [{"input_ids": ids[0], "labels": ids[0]}]
        transformers.Trainer(model, arguments, train_dataset=examples).train()
    assert model.device == REMOTE
    assert not torch.equal(model.lm_head.weight, loaded.lm_head.weight)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    failures = {}
    for name in sys.argv[2:]:
        try:
            globals()[name]()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):  # noqa: BLE001
            failures[name] = traceback.format_exc()
    with open(sys.argv[1], "w") as report:
        json.dump(failures, report)
