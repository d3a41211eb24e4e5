"""The PyTorch programs that bench.py times. None of them knows which device it is on.

Each function sets one up, and gives the work to time. That ends with a read of its results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

Work = Callable[[], list[float]]

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# For a machine with no network: the models then have their shapes and nothing else.
has_random_weights = False


def chained_adds(device: torch.device, count: int) -> Work:
    one = torch.ones(4, 4, device=device)

    def work() -> list[float]:
        x = one
        for _ in range(count):
            x = x + one
        return [x.sum().item()]

    return work


def language_model() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if has_random_weights:
        config = LlamaConfig(
            vocab_size=49_152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            eos_token_id=None,
        )
        return AutoModelForCausalLM.from_config(config).eval()
    return AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)


def story_prompt() -> Any:
    from transformers import AutoTokenizer, BatchEncoding

    if has_random_weights:
        ids = torch.randint(49_152, (1, 40))
        return BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    chat = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
    return AutoTokenizer.from_pretrained(LANGUAGE_MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


def generate(device: torch.device) -> Work:
    model = language_model().to(device)
    prompt = story_prompt().to(device)

    def work() -> list[float]:
        output = model.generate(**prompt, max_new_tokens=64, do_sample=False)
        tokens: list[float] = output[0, prompt.input_ids.shape[1] :].tolist()
        assert len(tokens) == 64, "the story ended early"
        return tokens

    return work


def training_step(optimizer: torch.optim.Optimizer, loss: Any) -> Any:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def lora_step(device: torch.device) -> Work:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(language_model(), config).to(device)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-4)
    ids = torch.randint(49_152, (4, 128)).to(device)
    return lambda: [training_step(optimizer, model(ids, labels=ids, use_cache=False).loss).item()]


def encode(device: torch.device) -> Work:
    from transformers import AutoModel, BertConfig

    if has_random_weights:
        config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
        model = AutoModel.from_config(config).eval().to(device)
    else:
        model = AutoModel.from_pretrained(ENCODER).to(device)
    mask = (torch.arange(64) < torch.linspace(8, 64, 32).unsqueeze(1)).long()
    ids = (torch.randint(1000, 30_000, (32, 64)) * mask).to(device)
    mask = mask.to(device)

    @torch.inference_mode()
    def work() -> list[float]:
        states = model(ids, attention_mask=mask).last_hidden_state
        embeddings = (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)
        numbers: list[float] = embeddings.flatten().tolist()
        return numbers

    return work


def resnet(device: torch.device, batch_size: int) -> Work:
    from torchvision.models import resnet18

    model = resnet18().eval().to(device)
    images = torch.randn(batch_size, 3, 224, 224).to(device)
    return torch.inference_mode()(lambda: model(images).flatten().tolist())


def resnet_step(device: torch.device) -> Work:
    from torchvision.models import resnet18

    model = resnet18().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    images = torch.randn(8, 3, 224, 224).to(device)
    labels = torch.randint(1000, (8,)).to(device)
    return lambda: [training_step(optimizer, cross_entropy(model(images), labels)).item()]


def small_ops(device: torch.device, is_compiled: bool) -> Work:
    """100 calls of a function of 200 ops."""

    def function(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        for _ in range(50):
            x = (x * scale + shift).tanh() - shift
        return x

    call = torch.compile(function) if is_compiled else function
    start, scale, shift = (torch.rand(4, 4).to(device) for _ in range(3))

    def work() -> list[float]:
        x = start
        for _ in range(100):
            x = call(x, scale, shift)
        return x.flatten().tolist()

    return work


def training_loop(device: torch.device) -> Work:
    """100 steps of an MLP. Each uploads its batch, and every 50th reads the loss."""
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(1024, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    images = torch.randint(256, (100, 128, 784), dtype=torch.uint8)
    labels = torch.randint(10, (100, 128))

    def work() -> list[float]:
        losses = []
        for step in range(100):
            logits = model(images[step].to(device) / 255)
            loss = training_step(optimizer, cross_entropy(logits, labels[step].to(device)))
            if step % 50 == 49:
                losses.append(loss.item())
        return losses

    return work
