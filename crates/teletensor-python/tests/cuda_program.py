"""A short program for CUDA, which needs only PyTorch. It checks its results against the CPU's.

`cargo xtask wheel-check` runs it on each way to install, and on the oldest PyTorch.
"""

import copy
import io

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import teletensor


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 4)

    def forward(self, images):
        x = self.norm(self.stem(images).flatten(2).transpose(1, 2)).unsqueeze(1)
        return self.head(functional.scaled_dot_product_attention(x, x, x).mean((1, 2)))


def train(model, batches, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for images, labels in batches:
        optimizer.zero_grad()
        logits = model(images.to(device, non_blocking=True))
        loss = functional.cross_entropy(logits, labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_training():
    data = TensorDataset(torch.randn(16, 3, 8, 8), torch.randint(4, (16,)))
    reference = Classifier()
    model = copy.deepcopy(reference).cuda()
    losses = train(model, DataLoader(data, batch_size=4, pin_memory=True), "cuda")
    expected = train(reference, DataLoader(data, batch_size=4), "cpu")
    assert_close(losses, expected, atol=1e-3, rtol=0)


def check_views_alias_and_grow():
    def program(device):
        x = torch.arange(12.0, device=device)
        x.view(3, 4).t()[1:].mul_(2)
        x.resize_(16)[12:] = 7
        return x.cpu()

    assert_close(program("cuda"), program("cpu"))


def check_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.cuda()
    assert model[1].weight is model[0].weight


def check_saving():
    x, file = torch.randn(5), io.BytesIO()
    torch.save(x.cuda(), file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded.device.type == "teletensor"
    assert_close(copy.deepcopy(loaded).cpu(), x)
    assert "1., 1." in repr(torch.ones(2, device="cuda"))


def check_checkpointed_dropout():
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad.cpu(), y.detach().cpu())


def check_autocast():
    x = torch.eye(2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = x @ x
    assert_close(y.cpu(), torch.eye(2, dtype=torch.bfloat16))


def check_compile():
    def function(x):
        return (x @ x).tanh() + 1

    compiled = torch.compile(function)
    for x in torch.randn(2, 3, 3):
        assert_close(compiled(x.cuda()).cpu(), function(x))


def check_a_failing_backward_raises():
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    try:
        (x * 2).backward()
    except ZeroDivisionError:
        return
    raise AssertionError("the hook's error was lost")


def check_fallback():
    assert teletensor.stats("teletensor:0")["cpu_fallbacks"] == 0
    x = torch.randn(3, 3)
    assert_close(torch.linalg.eigvals(x.cuda()).cpu(), torch.linalg.eigvals(x))
    assert teletensor.stats("teletensor:0")["cpu_fallbacks"] > 0


if __name__ == "__main__":
    assert torch.cuda.is_available()
    torch.manual_seed(0)
    check_training()
    check_views_alias_and_grow()
    check_tied_weights_stay_tied()
    check_saving()
    check_checkpointed_dropout()
    check_autocast()
    check_compile()
    check_a_failing_backward_raises()
    check_fallback()
    torch.cuda.synchronize()
    print(f"the program for CUDA passes on torch {torch.__version__}")
