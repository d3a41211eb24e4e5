"""The PyTorch programs that bench.py times. None of them knows which device it is on.

Each function sets one up, and gives the work to time. That ends with a read of its results.

Those with hashed inputs are also the peers of xtask/bench/src/models, which makes the same numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

Work = Callable[[], list[float]]

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# For a machine with no network: the models then have their shapes and nothing else.
has_random_weights = False


def hashes(seed: int, shape: Sequence[int]) -> Any:
    """24 bits for each element, from MurmurHash3's finalizer of its index."""
    x = numpy.arange(math.prod(shape), dtype=numpy.uint32)
    x += numpy.uint32(seed * 0x9E3779B9 % 2**32)
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        x ^= x >> shift
        x *= numpy.uint32(factor)
    x ^= x >> 16
    return (x >> 8).reshape(shape)


def integers(seed: int, shape: Sequence[int], end: int) -> torch.Tensor:
    return torch.from_numpy((hashes(seed, shape) % end).astype(numpy.int64))


def uniform(seed: int, shape: Sequence[int], mean: float = 0, std: float = 1) -> torch.Tensor:
    x = torch.from_numpy(hashes(seed, shape).astype(numpy.float32))
    return x.div_(2**23).sub_(1).mul_(math.sqrt(3) * std).add_(mean)


def initialize(model: nn.Module) -> None:
    """Sets weights that keep activations of order 1, and batch norms that are no identity.

    With its default weights, MobileNetV2 in evaluation mode gives about 0 for any image.
    """
    state = [(name, it) for name, it in model.state_dict().items() if it.is_floating_point()]
    # The lower seeds are the inputs'.
    for seed, (name, tensor) in enumerate(state, 2):
        if tensor.ndim > 1:
            mean, std = 0.0, math.sqrt(2 / tensor[0].numel())
        elif name.endswith("weight"):
            # Below 1, to make up for what residual connections add.
            mean, std = 0.8, 0.1
        elif name.endswith("running_var"):
            mean, std = 1.0, 0.1
        else:
            mean, std = 0.0, 0.1
        tensor.copy_(uniform(seed, tensor.shape, mean, std))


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


def encode(device: torch.device, checkpoint: str = ENCODER) -> Work:
    from transformers import AutoModel, BertConfig

    if has_random_weights:
        config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
        model = AutoModel.from_config(config).eval().to(device)
    else:
        model = AutoModel.from_pretrained(checkpoint).to(device)
    lengths = 8 + 56 * torch.arange(32) // 31
    mask = (torch.arange(64) < lengths.unsqueeze(1)).long()
    ids = ((1000 + integers(0, (32, 64), 29_000)) * mask).to(device)
    mask = mask.to(device)

    @torch.inference_mode()
    def work() -> list[float]:
        states = model(ids, attention_mask=mask).last_hidden_state
        embeddings = (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)
        numbers: list[float] = embeddings.flatten().tolist()
        return numbers

    return work


def model_and_images(
    model: Any, shape: Sequence[int], device: torch.device, is_channels_last: bool
) -> tuple[Any, torch.Tensor]:
    initialize(model)
    images = uniform(0, shape)
    if is_channels_last:
        model = model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    return model.to(device), images.to(device)


def classify(model: Any, images: torch.Tensor) -> Work:
    model.eval()
    return torch.inference_mode()(lambda: model(images).flatten().tolist())


def sgd_step(model: Any, images: torch.Tensor, classes: int) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    labels = integers(1, images.shape[:1], classes).to(images.device)
    return lambda: [training_step(optimizer, cross_entropy(model(images), labels)).item()]


def resnet(device: torch.device, batch_size: int, is_channels_last: bool = False) -> Work:
    from torchvision.models import resnet18

    shape = (batch_size, 3, 224, 224)
    return classify(*model_and_images(resnet18(), shape, device, is_channels_last))


def mobilenet(device: torch.device, is_channels_last: bool = False) -> Work:
    from torchvision.models import mobilenet_v2

    return classify(*model_and_images(mobilenet_v2(), (8, 3, 224, 224), device, is_channels_last))


def resnet_step(device: torch.device, is_channels_last: bool = False) -> Work:
    from torchvision.models import resnet18

    model, images = model_and_images(resnet18(), (8, 3, 224, 224), device, is_channels_last)
    return sgd_step(model, images, classes=1000)


def cnn_step(device: torch.device, is_channels_last: bool = False) -> Work:
    cnn = nn.Sequential()
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        cnn.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), nn.MaxPool2d(2)])
    cnn.extend([nn.Flatten(), nn.Linear(128 * 4 * 4, 10)])
    model, images = model_and_images(cnn, (64, 3, 32, 32), device, is_channels_last)
    return sgd_step(model, images, classes=10)


def attention(device: torch.device, has_backward: bool) -> Work:
    """It reads 8 positions of the output, from the first to the last, and of each gradient."""
    q, k, v, gradient = (uniform(seed, (1, 8, 4096, 40)).to(device) for seed in range(4))
    inputs = [it.requires_grad_(has_backward) for it in (q, k, v)]

    @torch.inference_mode(not has_backward)
    def work() -> list[float]:
        output = scaled_dot_product_attention(q, k, v)
        gradients = torch.autograd.grad(output, inputs, gradient) if has_backward else ()
        rows = [it.detach()[:, :, ::585] for it in (output, *gradients)]
        return torch.cat(rows).flatten().tolist()

    return work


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
