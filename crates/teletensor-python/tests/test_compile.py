"""`torch.compile`, with no backend named, on the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from growth import growth
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from teletensor import _native


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The native graphs that the test has made."""
    made = []
    make = _native.Graph

    def record(function):
        made.append(make(function))
        return made[-1]

    monkeypatch.setattr(_native, "Graph", record)
    torch.compiler.reset()
    torch.manual_seed(0)
    return made


def close(actual, expected, tolerance=1e-4):
    assert_close(actual, expected, check_device=False, rtol=tolerance, atol=tolerance)


def replays(graphs):
    return [graph.replays for graph in graphs]


def chain(x):
    for _ in range(20):
        x = (x * 0.9 + 0.1).tanh()
    return x


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "inductor"}, {"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}],
)
def test_a_graph_is_replayed_on_new_inputs(device, graphs, no_fallback, options):
    compiled = torch.compile(chain, fullgraph=True, **options)
    inputs = [torch.randn(4, 4) for _ in range(3)]
    close([compiled(x.to(device)) for x in inputs], [chain(x) for x in inputs])
    assert replays(graphs) == [2]


def test_a_cpu_graph_still_goes_to_inductor(graphs, monkeypatch):
    given = []

    def compile_fx(module, *_, **__):
        given.append(module)
        return module

    # The real one needs a C++ compiler, and most of a minute.
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    x = torch.randn(4)
    close(torch.compile(chain)(x), chain(x))
    assert len(given) == 1 and not graphs


def test_a_graph_with_no_input_runs_on_the_device(device):
    compiled = torch.compile(lambda: torch.arange(4, device=device) * 2)
    assert [compiled().tolist() for _ in range(2)] == [[0, 2, 4, 6]] * 2


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 16)
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.head(F.gelu(x + attended.transpose(1, 2).reshape(x.shape)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def forward(self, images):
        images = images.contiguous(memory_format=torch.channels_last)
        return self.head(self.features(images).permute(0, 2, 3, 1).reshape(-1, 4)).square().mean()


def train(model, forward, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(forward(batch))
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict()


@pytest.mark.parametrize("make", [Transformer, ConvNet])
def test_training_replays_forward_and_backward(device, graphs, no_fallback, make):
    reference = make()
    model = copy.deepcopy(reference).to(device)
    draw = (
        (lambda: torch.randint(11, (2, 5)))
        if make is Transformer
        else lambda: torch.randn(2, 3, 6, 6)
    )
    batches = [draw() for _ in range(4)]
    moved = [batch.to(device) for batch in batches]
    actual = train(model, torch.compile(model, fullgraph=True), moved)
    close(actual, train(reference, reference, batches))
    assert replays(graphs) == [3, 3]


def test_attention_stays_whole_without_gradients(device):
    q = torch.randn(1, 2, 5, 8)
    moved = q.to(device)
    compiled = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q))
    close(compiled(moved), F.scaled_dot_product_attention(q, q, q))
    with growth(device) as grown:
        compiled(moved)
    assert grown["ops"] <= 10


def test_views_are_right_where_our_strides_differ_from_the_traced_ones(device, graphs):
    def function(images, weight):
        features = F.conv2d(images, weight)
        pooled = F.max_pool2d(images, 2)
        return (
            features.permute(0, 2, 3, 1).reshape(-1),
            pooled.permute(0, 2, 3, 1).reshape(-1),
            pooled.as_strided((5,), (2,), 1) + 1,
            pooled.cumsum(1).flatten(1),
        )

    compiled = torch.compile(function, fullgraph=True)
    for _ in range(2):
        images = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
        weight = torch.randn(4, 3, 3, 3)
        close(compiled(images.to(device), weight.to(device)), function(images, weight))
    assert replays(graphs) == [1]


def test_dropout_draws_anew_in_each_replay_and_follows_the_seed(device, graphs):
    compiled = torch.compile(lambda x: F.dropout(x, 0.5))

    def masks():
        torch.manual_seed(1)
        drawn = []
        for _ in range(3):
            x = torch.ones(200, device=device, requires_grad=True)
            y = compiled(x)
            y.sum().backward()
            close(x.grad, y)
            drawn.append(tuple(y.tolist()))
        return drawn

    first = masks()
    assert len(set(first)) == 3 and set(first[2]) == {0.0, 2.0}
    assert masks() == first
    assert replays(graphs) == [5, 5]


def test_checkpointed_dropout_has_the_gradient_of_its_own_mask(device):
    compiled = torch.compile(
        lambda x: checkpoint(lambda x: F.dropout(x * x, 0.5) * x, x, use_reentrant=False)
    )
    for _ in range(3):
        x = torch.ones(200, device=device, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        close(x.grad, 3 * y)


def test_a_checkpointed_transformer_is_replayed(device, graphs):
    reference = Transformer()
    model = copy.deepcopy(reference).to(device)
    batches = torch.randint(11, (2, 2, 5))
    compiled = torch.compile(lambda tokens: checkpoint(model, tokens, use_reentrant=False))
    actual = train(model, compiled, [batch.to(device) for batch in batches])
    close(actual, train(reference, reference, batches))
    assert replays(graphs) == [1, 1]


def test_inputs_are_mutated_and_outputs_alias_them(device, graphs):
    def function(x, y, count):
        x[1:].mul_(2)
        y.add_(x.sum())
        count += 1
        return x[0], x + y

    def run(function, device):
        x, y = torch.ones(3, 2, device=device), torch.ones(2, device=device)
        count = torch.zeros((), device=device)
        counts = []
        for _ in range(3):
            row, total = function(x, y, count)
            row.add_(1)
            counts.append(count.item())
        return x, y, total, counts

    close(run(torch.compile(function), device), run(function, "cpu"))
    assert replays(graphs) == [2]


def test_dynamic_shapes_share_one_graph(device, graphs):
    def function(x, weight):
        return (x @ weight).t().reshape(-1).sin() * x.shape[0]

    compiled = torch.compile(function, dynamic=True)
    for rows in (3, 7, 3, 7):
        inputs = [torch.randn(rows, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)]
        moved = [x.detach().to(device).requires_grad_() for x in inputs]
        actual, expected = compiled(*moved), function(*inputs)
        close(actual, expected)
        close(torch.autograd.grad(actual.sum(), moved), torch.autograd.grad(expected.sum(), inputs))
    assert replays(graphs) == [2, 2]


def test_numbers_constants_and_cpu_tensors_are_never_stale(device):
    def with_scalars(x, scalar, number):
        return x * scalar + number

    def with_constant(x, scalar, number):
        return x * torch.tensor([1.0, 2.0, 3.0], device=x.device)

    def with_transfers(x, scalar, number):
        return (x.cpu() + scalar).to(x.device), scalar + 1

    for function in (with_scalars, with_constant, with_transfers):
        compiled = torch.compile(function)
        for number in (0.5, 1.5, 2.5, 2.5):
            x, scalar = torch.randn(3), torch.randn(())
            close(compiled(x.to(device), scalar, number), function(x, scalar, number))


def test_autocast_gives_what_it_gives_uncompiled(device, graphs):
    model = Transformer().to(device)
    tokens = torch.randint(11, (2, 5)).to(device)

    def gradients(forward):
        with torch.autocast(device.type, torch.bfloat16):
            loss = forward(tokens)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    compiled = torch.compile(model)
    for _ in range(2):
        close(gradients(compiled), gradients(model), tolerance=2e-2)
    assert replays(graphs) == [1, 1]
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.compile(model.head)(torch.ones(2, 16, device=device)).dtype == torch.bfloat16


def test_a_fallback_in_a_graph_runs_each_time(device, graphs):
    def function(x):
        return torch.linalg.eigvalsh(x @ x.T) + 1

    compiled = torch.compile(function, fullgraph=True)
    with growth(device) as grown:
        for x in torch.randn(3, 4, 4):
            close(compiled(x.to(device)), function(x))
    assert grown["cpu_fallbacks"] == 3
    assert replays(graphs) == [0]


def test_a_custom_op_runs_each_time(device):
    calls = []

    @torch.library.custom_op("compile_test::add_count", mutates_args=())
    def add_count(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + len(calls)

    add_count.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: add_count(x) * 2, fullgraph=True)
    assert [compiled(torch.zeros(1, device=device)).item() for _ in range(3)] == [2, 4, 6]


def test_a_compiled_optimizer_step_is_right(device):
    def run(device, wrap):
        weight = torch.ones(4, device=device, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        step = wrap(optimizer.step)
        for index in range(4):
            weight.grad = torch.arange(4.0, device=device) - index
            step()
        return weight

    close(run(device, torch.compile), run("cpu", lambda step: step))


def test_a_replay_notices_an_input_that_changed_before_backward(device, graphs):
    function = torch.compile(lambda weight, x: (weight * x).sum())
    weight = torch.ones(2, device=device, requires_grad=True)
    for _ in range(3):
        x = torch.ones(2, device=device)
        loss = function(weight, x)
        x.add_(10)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert any(replays(graphs))


def test_each_call_swaps_an_inputs_data(device):
    def double(x):
        x.data = x * 2

    function = torch.compile(double)
    x = torch.ones(2, device=device)
    with torch.no_grad():
        for _ in range(3):
            function(x)
    assert x.tolist() == [8, 8]


def test_replayed_outputs_share_their_storage(device, graphs):
    function = torch.compile(lambda x: (x * 2).split([1, 2]))
    for _ in range(3):
        head, tail = function(torch.arange(3.0, device=device))
        assert head.untyped_storage().data_ptr() == tail.untyped_storage().data_ptr()
        assert head.tolist() + tail.tolist() == [0, 2, 4]
    assert any(replays(graphs))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_biases_that_are_shared_split_or_penalised_get_their_gradients(device, backend):
    def loss(attention, x, memory):
        shared = attention.out_proj(x).sum() + attention.out_proj(x[:1]).square().sum()
        attended = attention(x, memory, memory)[0].square().sum()
        return shared + attended + attention.out_proj.bias.exp().sum()

    reference = nn.MultiheadAttention(8, 2)
    moved = copy.deepcopy(reference).to(device)
    x, memory = torch.randn(5, 2, 8), torch.randn(7, 2, 8)
    loss(reference, x, memory).backward()
    torch.compile(loss, backend=backend)(moved, x.to(device), memory.to(device)).backward()
    close([it.grad for it in moved.parameters()], [it.grad for it in reference.parameters()])
