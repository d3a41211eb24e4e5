"""PyTorch in one process. `torch_peer.py WORKLOAD MODEL_FOLDER` prints lines of `row figure`."""

import sys
from typing import Any

import torch
from timing import THREADS, median_seconds


def matmul() -> None:
    a, b = torch.randn(2, 1024, 1024)
    print("matmul", 2 * 1024**3 / 1e9 / median_seconds(15, lambda: (a @ b).sum().item()))


def prefill(folder: str) -> None:
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    prompt = torch.arange(100, 228).unsqueeze(0)

    def seconds(dtype: torch.dtype) -> float:
        model = auto.from_pretrained(folder, dtype=dtype).eval()
        return median_seconds(3, lambda: model(prompt, logits_to_keep=1))

    # Which of the two is faster depends on the processor.
    print("prefill", 128 / min(seconds(torch.float32), seconds(torch.bfloat16)))


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    with torch.inference_mode():
        if sys.argv[1] == "matmul":
            matmul()
        else:
            prefill(sys.argv[2])
