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

    # Which of the two is faster depends on the CPU.
    print("prefill", 128 / min(seconds(torch.float32), seconds(torch.bfloat16)))


def finetune(folder: str) -> None:
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    # Evaluation mode turns dropout off.
    model = auto.from_pretrained(folder, dtype=torch.float32).eval()
    adamw, ids = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.randint(50_000, (4, 128))

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        adamw.step()
        adamw.zero_grad()

    print("finetune", median_seconds(3, step))


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    with torch.inference_mode(sys.argv[1] != "finetune"):
        if sys.argv[1] == "matmul":
            matmul()
        else:
            {"prefill": prefill, "finetune": finetune}[sys.argv[1]](sys.argv[2])
