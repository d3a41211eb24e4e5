"""transformers, accelerate, diffusers and safetensors choose the device and load onto it."""

import accelerate
import diffusers
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from links import Link
from safetensors import safe_open
from torch.testing import assert_close

import teletensor

IDS = torch.tensor([[1, 2, 3, 4]])


@pytest.fixture(autouse=True)
def forget_accelerate_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def new_llama(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**(sizes | options))
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    new_llama().save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(512)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_logits(model):
    with torch.no_grad():
        actual = model(IDS.to(model.device)).logits.cpu()
        assert_close(actual, new_llama()(IDS).logits, atol=1e-5, rtol=1e-4)


def counted(device, name, action):
    before = teletensor.stats(device)[name]
    result = action()
    torch.teletensor.synchronize(device)
    return teletensor.stats(device)[name] - before, result


@pytest.mark.parametrize("device_map", [0, "teletensor", "teletensor:0", {"": 0}])
def test_from_pretrained_loads_onto_one_device(folder, device, device_map):
    model = load(folder, device_map=device_map)
    assert {weight.device for weight in model.parameters()} == {device}
    assert_same_logits(model)


def test_from_pretrained_offloads_what_does_not_fit(folder, device):
    model = load(folder, device_map="auto", max_memory={0: "1.3MB", "cpu": "1GB"})
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    assert_same_logits(model)


def test_from_pretrained_splits_a_model_over_two_servers(folder, device, start_server):
    other = teletensor.connect(start_server().spec)
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    second = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], other.index)
    model = load(folder, device_map=first | second)
    assert (model.device, model.lm_head.weight.device) == (device, other)
    assert_same_logits(model)
    assert transformers.pipeline("text-generation", model, tokenizer=str(folder)).device == device


def test_from_pretrained_uses_the_weight_store(device, tmp_path):
    model = new_llama(seed=1, hidden_size=512, intermediate_size=1024)
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    first, _ = counted(device, "bytes_sent", lambda: load(tmp_path, device_map=device))
    second, loaded = counted(device, "bytes_sent", lambda: load(tmp_path, device_map=device))
    assert first > 0.9 * size
    assert second < 0.01 * size
    assert_close(loaded.state_dict(), model.state_dict(), check_device=False)


def test_from_pretrained_does_not_wait_for_each_weight(server, tmp_path):
    model = new_llama(num_hidden_layers=12, hidden_size=256)
    model.save_pretrained(tmp_path)
    with Link(server.spec, delay=0.005) as link:
        far = teletensor.connect(link.spec)
        counted(far, "bytes_sent", lambda: load(tmp_path, device_map=far))
        turns = link.counts()["turns"]
        counted(far, "bytes_sent", lambda: load(tmp_path, device_map=far))
        assert link.counts()["turns"] - turns < len(model.state_dict()) / 4


def test_a_library_that_lacks_a_private_name_still_imports(run_script):
    done = run_script("""
        import sys, types, teletensor
        sys.modules["transformers.trainer"] = types.ModuleType("transformers.trainer")
        teletensor.connect()
    """)
    assert done.returncode == 0, done.stderr
    assert "this release of transformers.trainer is not one" in done.stderr


def test_save_pretrained_saves_from_the_device(device, tmp_path):
    new_llama(tie_word_embeddings=True).to(device).save_pretrained(tmp_path)
    assert_close(load(tmp_path).state_dict(), new_llama(tie_word_embeddings=True).state_dict())


def test_diffusers_loads_onto_the_device(device, tmp_path):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = diffusers.UNet2DModel(block_out_channels=(32,), **blocks)
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path, device_map="teletensor").unet
    assert loaded.device == device
    assert_close(loaded.state_dict(), model.state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "teletensor"),
        ({"device": 0}, "teletensor"),
        ({"device_map": "teletensor"}, "teletensor"),
        ({"device": "cpu"}, "cpu"),
        ({"device": -1}, "cpu"),
        ({"device_map": "cpu"}, "cpu"),
    ],
)
def test_a_pipeline_takes_the_device_unless_asked_not_to(folder, options, expected):
    pipeline = transformers.pipeline("text-generation", str(folder), **options)
    assert pipeline.device.type == pipeline.model.device.type == expected
    (answer,) = pipeline("w1 w2 w3 w4", max_new_tokens=3, do_sample=False, return_tensors=True)
    tokens = new_llama().generate(IDS, max_new_tokens=3, do_sample=False)
    assert answer["generated_token_ids"] == tokens[0].tolist()


def test_training_arguments_take_the_device_unless_asked_not_to(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(tmp_path)
    assert (arguments.device.type, arguments.n_gpu) == ("teletensor", 1)
    assert transformers.TrainingArguments(tmp_path, use_cpu=True).device.type == "cpu"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert transformers.TrainingArguments(tmp_path).device.type == "cpu"


def train(folder, model, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, learning_rate=1e-2, disable_tqdm=True, **options
    )
    examples = [{"input_ids": IDS[0], "labels": IDS[0]}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate(examples)["eval_loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_mixes_precision(precision, device, tmp_path, no_fallback):
    model, dtypes = new_llama(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    loss = train(tmp_path, model, save_strategy="no", **{precision: True})
    assert model.device == device
    assert dtypes == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
    expected = train(tmp_path, new_llama(), save_strategy="no", use_cpu=True)
    assert loss == pytest.approx(expected, abs=0.1)


def test_trainer_resumes_with_the_same_dropout(tmp_path):
    whole, resumed = (new_llama(attention_dropout=0.5) for _ in range(2))
    train(tmp_path, whole, save_steps=2)
    train(tmp_path, resumed, resume=tmp_path / "checkpoint-2", save_steps=2)
    assert_close(resumed.state_dict(), whole.state_dict())


def test_accelerate_takes_the_device_unless_asked_not_to(device):
    accelerator = accelerate.Accelerator()
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2)
    model, loader = accelerator.prepare(torch.nn.Linear(2, 1), loader)
    for batch in loader:
        accelerator.backward(model(batch).sum())
    assert model.weight.grad.device == device
    assert model.weight.grad.tolist() == [[4, 4]]
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert accelerate.Accelerator(cpu=True).device.type == "cpu"


@pytest.fixture
def tensors():
    torch.manual_seed(2)
    return {
        "matrix": torch.randn(512, 512),
        "half": torch.randn(3).bfloat16(),
        "mask": torch.tensor([True, False]),
        "count": torch.tensor(7),
        "empty": torch.empty(0, 2),
    }


def test_safetensors_saves_and_loads(tensors, device, tmp_path):
    path = tmp_path / "tensors.safetensors"
    safetensors.torch.save_file({name: each.to(device) for name, each in tensors.items()}, path)
    assert_close(safetensors.torch.load_file(path), tensors)
    for name in ("teletensor", str(device), device, 0):
        sent, loaded = counted(
            device, "bytes_sent", lambda name=name: safetensors.torch.load_file(path, device=name)
        )
        assert {each.device for each in loaded.values()} == {device}
        assert_close(loaded, tensors, check_device=False)
    assert sent < 0.01 * tensors["matrix"].nbytes


def test_safe_open_gives_tensors_and_slices(tensors, device, tmp_path):
    path = tmp_path / "tensors.safetensors"
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    with safe_open(path, framework="pt", device=str(device)) as file:
        assert (file.keys(), file.metadata()) == (sorted(tensors), {"format": "pt"})
        assert file.get_slice("matrix").get_shape() == [512, 512]
        assert_close(file.get_slice("matrix")[1:3, :2], tensors["matrix"][1:3, :2].to(device))
        assert_close(file.get_tensor("half"), tensors["half"].to(device))
        with pytest.raises(safetensors.SafetensorError, match="absent"):
            file.get_tensor("absent")
