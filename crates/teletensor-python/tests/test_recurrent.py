"""Recurrent layers train on the device as they do on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_fallback")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(3, 4, bias=False, proj_size=2, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True),
    "gru without bias": lambda: nn.GRU(3, 4, bias=False, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, num_layers=2),
}


def train(layer, inputs, lengths):
    """Each step's outputs and last states, then the inputs' gradient and the weights."""
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    inputs = inputs.clone().requires_grad_()
    seen = []
    for _ in range(3):
        if lengths:
            packed = pack_padded_sequence(inputs, lengths, layer.batch_first, enforce_sorted=False)
            outputs, states = layer(packed)
            outputs, _ = pad_packed_sequence(outputs, layer.batch_first)
        else:
            outputs, states = layer(inputs)
        results = [outputs, *(states if isinstance(states, tuple) else [states])]
        optimizer.zero_grad()
        sum((result - 1).square().mean() for result in results).backward()
        optimizer.step()
        seen += results
    return [each.detach().cpu() for each in (*seen, inputs.grad, *layer.parameters())]


@pytest.mark.parametrize("lengths", [None, [2, 4, 1, 4]], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_on_the_cpu(device, name, lengths):
    torch.manual_seed(0)
    layer, inputs = LAYERS[name](), torch.randn(4, 4, 3)
    ours = train(copy.deepcopy(layer).to(device), inputs.to(device), lengths)
    assert_close(ours, train(layer, inputs, lengths))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [0, 1], ids=["hidden state", "cell state"])
def test_an_lstm_cell_has_the_gradient_of_either_output_alone(device, used, create_graph):
    torch.manual_seed(0)
    cell, inputs = nn.LSTMCell(3, 4), torch.randn(3, 2, 4)

    def gradients(place):
        x, *state = inputs.to(place, copy=True).requires_grad_()
        loss = cell.to(place)(x[:, :3], state)[used].sum()
        wanted = [x, *state, *cell.parameters()]
        return [it.cpu() for it in torch.autograd.grad(loss, wanted, create_graph=create_graph)]

    assert_close(gradients(device), gradients("cpu"))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_layer_trains_under_autocast(device, kind):
    torch.manual_seed(0)
    layer, inputs = kind(3, 4), torch.randn(4, 2, 3)
    ours = copy.deepcopy(layer).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        outputs, _ = ours(inputs.to(device))
    outputs.sum().backward()
    layer(inputs)[0].sum().backward()
    for actual, expected in zip(ours.parameters(), layer.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad, rtol=0.05, atol=0.05)


def test_a_state_of_another_batch_size_is_refused(device):
    layer = nn.GRU(3, 4).to(device)
    inputs, state = torch.ones(5, 2, 3, device=device), torch.ones(1, 1, 4, device=device)
    with pytest.raises(RuntimeError, match="do not fit its state"):
        torch.gru(inputs, state, list(layer.parameters()), True, 1, 0.0, False, False, False)
