"""Eager PyTorch on the `gpu-` rows of a real GPU, in one process.

`gpu_peer.py WORKLOAD DEVICE` prints lines of `row figure`, and nothing if there is no CUDA. The sizes
and the work are those of xtask/bench/src/gpu.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

WARM_UP_SECONDS = 1.0
TOKENS = 64
LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}


def median_seconds(runs: int, work: Callable[[], object]) -> float:
    """The median time of `runs` calls after a warm-up. `work` has to end with a read."""

    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    # The first call loads the kernels, and the next ones raise the GPU's clock.
    work()
    warmed = 0.0
    while warmed < WARM_UP_SECONDS:
        warmed += seconds()
    return statistics.median(seconds() for _ in range(runs))


def uniform(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1)


def seconds_per_call(compute: Callable[[], Tensor], calls: int, expected: Tensor) -> float:
    """The time of `compute`, whose output's last row has to be `expected`."""

    def work() -> Tensor:
        rows = [compute().flatten(0, -2)[-1].float() for _ in range(calls)]
        return torch.stack(rows).mean(0).cpu()

    tolerance = 1e-4 if compute().dtype == torch.float32 else 2e-2
    error = (work() - expected).abs().max() / expected.abs().max()
    if not error <= tolerance:
        sys.exit(f"the result is {error:.2g} away from the host's")
    return median_seconds(7, work) / calls


def matmul_gflops(device: str, dtype: torch.dtype, size: int = 8192) -> float:
    a, b = (uniform((size, size), dtype, device) for _ in range(2))
    expected = a[-1].cpu().double() @ b.cpu().double()
    return 2 * size**3 / 1e9 / seconds_per_call(lambda: a @ b, 4, expected)


def attention_gflops(device: str, heads: int = 32, positions: int = 4096, size: int = 128) -> float:
    q, k, v = (uniform((1, heads, positions, size), torch.float16, device) for _ in range(3))
    q *= 4
    query, keys, values = (it[0, -1].cpu().double() for it in (q, k, v))
    expected = (keys @ query[-1] / size**0.5).softmax(0) @ values
    seconds = seconds_per_call(
        lambda: scaled_dot_product_attention(q, k, v, is_causal=True), 16, expected
    )
    # Two matmuls, of which the mask leaves half.
    return 2 * heads * size * positions**2 / 1e9 / seconds


def tokens_per_second(device: str, sizes: dict[str, int]) -> float:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes, eos_token_id=None)
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.tensor([[100]], device=device)
    if not model(prompt).logits.isfinite().all():
        sys.exit("the logits are not finite")

    def work() -> None:
        tokens = model.generate(prompt, max_new_tokens=TOKENS, do_sample=False)[0, 1:].tolist()
        if len(tokens) != TOKENS:
            sys.exit(f"it gave {len(tokens)} tokens")

    return TOKENS / median_seconds(5, work)


def gigabytes_per_second(device: str, count: int = 1 << 29) -> float:
    """The rate at which sums read a tensor that no cache holds."""
    x = torch.ones(count, device=device)
    seconds = median_seconds(7, lambda: torch.stack([x.sum() for _ in range(8)]).tolist())
    return 8 * x.nbytes / 1e9 / seconds


def main(workload: str, device: str) -> None:
    if workload == "gpu-matmul":
        print("gpu-matmul-f32", matmul_gflops(device, torch.float32))
        print("gpu-matmul-f16", matmul_gflops(device, torch.float16))
    elif workload == "gpu-attention":
        print("gpu-attention", attention_gflops(device))
    elif workload == "gpu-decode" and importlib.util.find_spec("transformers"):
        # PyTorch has no Q4_0, so both of our formats are compared with its bf16.
        rate = tokens_per_second(device, LLAMA_8B)
        print(f"gpu-decode-bf16 {rate}\ngpu-decode-q4_0 {rate}")
    elif workload == "bandwidth":
        rate = gigabytes_per_second(device)
        print(f"gpu-decode-bf16-reads {rate}\ngpu-decode-q4_0-reads {rate}")


if __name__ == "__main__" and torch.cuda.is_available():
    with torch.inference_mode():
        main(*sys.argv[1:])
