"""Real models on the device, with no fallback, against the same code on PyTorch's CPU."""

import copy
import os

import diffusers
import peft
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_fallback")


def download(name):
    """A model's file of weights. The hub may refuse one, and a machine may be offline."""
    try:
        return hf_hub_download(name, "model.safetensors")
    except Exception as error:
        answers = [it for it in (error, error.__cause__) if isinstance(it, HfHubHTTPError)]
        refused = any(it.response.status_code in (403, 404) for it in answers)
        if os.environ.get("REQUIRE_MODELS") and not refused:
            raise
        pytest.skip(f"cannot download {name}: {error}")


class Pair:
    """One model on the CPU, and as `from_pretrained` puts it on the device."""

    def __init__(self, kind, name, device):
        download(name)
        self.name = name
        self.local = kind.from_pretrained(self.name, dtype=torch.float32)
        self.remote = kind.from_pretrained(self.name, dtype=torch.float32, device_map=device)
        assert {weight.device for weight in self.remote.parameters()} == {device}


@pytest.fixture(scope="module")
def smollm(device):
    return Pair(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", device)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return transformers.AutoTokenizer.from_pretrained(smollm.name, padding_side="left")


def prompts(tokenizer):
    return tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")


def test_smollm_generates_the_same_greedy_tokens(smollm, tokenizer, device):
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = smollm.local.generate(**prompts(tokenizer), **options)
    actual = smollm.remote.generate(**prompts(tokenizer).to(device), **options)
    assert actual.tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(actual[0])
    assert smollm.remote.lm_head.weight is smollm.remote.model.embed_tokens.weight


def test_smollm_samples_by_its_seed(smollm, tokenizer, device):
    def sample(seed):
        torch.manual_seed(seed)
        return smollm.remote.generate(
            **prompts(tokenizer).to(device),
            max_new_tokens=5,
            do_sample=True,
            temperature=1.5,
            top_k=40,
            top_p=0.95,
            repetition_penalty=1.1,
        ).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_smollm_finds_the_same_beams(smollm, tokenizer, device):
    options = {"max_new_tokens": 5, "num_beams": 3, "do_sample": False}
    expected = smollm.local.generate(**prompts(tokenizer), **options)
    actual = smollm.remote.generate(**prompts(tokenizer).to(device), **options)
    assert actual.tolist() == expected.tolist()


def test_minilm_encodes_padded_sentences(device):
    pair = Pair(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(pair.name)
    batch = tokenizer(["A cat sits on the mat.", "Rain."], padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = pair.local(**batch).last_hidden_state
        actual = pair.remote(**batch.to(device)).last_hidden_state
    assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_whisper_transcribes_the_same_tokens(device):
    pair = Pair(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny", device)
    seconds = torch.arange(16000) / 16000
    chirp = torch.sin(2 * torch.pi * (200 + 400 * seconds) * seconds)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(pair.name)
    features = extractor(chirp.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    options = {"max_new_tokens": 6, "language": "en", "return_dict_in_generate": True}
    expected = pair.local.generate(features, output_logits=True, **options)
    actual = pair.remote.generate(features.to(device), output_logits=True, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(actual.logits, expected.logits, atol=5e-3, rtol=1e-3, check_device=False)


def test_a_unet_denoises_and_has_the_same_gradients(device):
    torch.manual_seed(0)
    local = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=16,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    noise, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)

    def denoise(unet):
        scheduler = diffusers.DDIMScheduler()
        scheduler.set_timesteps(3, device=unet.device)
        sample, condition = noise.to(unet.device), text.to(unet.device)
        with torch.no_grad():
            for step in scheduler.timesteps:
                predicted = unet(sample, step, condition).sample
                sample = scheduler.step(predicted, step, sample).prev_sample
        functional.mse_loss(unet(sample, 10, condition).sample, sample).backward()
        return sample, [weight.grad for weight in unet.parameters()]

    actual = denoise(copy.deepcopy(local).to(device))
    assert_close(actual, denoise(local), atol=1e-4, rtol=1e-3, check_device=False)


def test_a_mixture_of_experts_has_the_same_gradients(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(num_hidden_layers=1, **sizes, **heads)
    local, ids = transformers.MixtralForCausalLM(config), torch.randint(16, (2, 3))

    def gradients(model):
        model(ids.to(model.device), labels=ids.to(model.device)).loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_close(gradients(copy.deepcopy(local).to(device)), gradients(local), check_device=False)


def test_resnet_trains_with_the_same_losses(device):
    weights = download("timm/resnet18.a1_in1k")
    torch.manual_seed(0)
    local = timm.create_model("resnet18", checkpoint_path=weights)
    local.reset_classifier(4)
    images, labels = torch.randn(2, 8, 3, 64, 64), torch.randint(4, (2, 8))

    def train(model, device):
        # At a rate of 2e-3, a last-bit change of the images moves the CPU's own losses by 2e-3.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
        losses = []
        for step in range(20):
            logits = model(images[step % 2].to(device))
            loss = functional.cross_entropy(logits, labels[step % 2].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu()

    actual = train(copy.deepcopy(local).to(device), device)
    expected = train(local, "cpu")
    assert_close(actual, expected, atol=1e-3, rtol=0)
    assert expected[-2] < expected[0] - 0.1


def test_lora_through_trainer_has_the_same_losses(smollm, tokenizer, device, tmp_path):
    texts = ["The moon is made of blue glass.", "Otters write the best poems."]
    examples = [{"input_ids": tokenizer(text).input_ids} for text in texts]

    def train(use_cpu):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        base = transformers.AutoModelForCausalLM.from_pretrained(smollm.name, dtype=torch.float32)
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=use_cpu,
            max_steps=20,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            peft.get_peft_model(base, config),
            arguments,
            train_dataset=examples,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return base.device, torch.tensor(losses)

    (chosen, actual), (cpu, expected) = train(use_cpu=False), train(use_cpu=True)
    assert (chosen, cpu) == (device, torch.device("cpu"))
    assert len(actual) == 20
    assert_close(actual, expected, atol=1e-3, rtol=0)
    assert expected[-1] < expected[0] - 0.5
