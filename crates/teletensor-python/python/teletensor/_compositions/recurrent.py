"""The cells of LSTM and GRU, which PyTorch asks of every accelerator, after their matmuls.

A cell's workspace holds what its backward op needs, side by side along the features.
"""

import torch
from torch import Tensor

from teletensor._dispatch import implements

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    # Autocast lowers the matmul that makes the gates, and not the bias.
    return gates if bias is None else gates + bias.to(gates.dtype)


def _check(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, gates: int) -> None:
    """Broadcasting would hide a state of the wrong size."""
    expected = (state.shape[0], gates * state.shape[1]) if state.dim() == 2 else None
    if not input_gates.shape == hidden_gates.shape == expected:
        raise RuntimeError(
            f"a recurrent cell's gates {list(input_gates.shape)} and {list(hidden_gates.shape)} "
            f"do not fit its state {list(state.shape)}: they must be [batch, {gates} * hidden] "
            "and [batch, hidden]"
        )


@implements(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(input_gates, hidden_gates, cx, 4)
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    width = cx.shape[1]
    workspace = gates.sigmoid()
    input_gate, forget_gate, candidate, output_gate = workspace.chunk(4, 1)
    candidate.copy_(gates.narrow(1, 2 * width, width).tanh())
    cy = torch.addcmul(forget_gate * cx.to(gates.dtype), input_gate, candidate)
    return output_gate * cy.tanh(), cy, workspace


@implements(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    input_gate, forget_gate, candidate, output_gate = workspace.chunk(4, 1)
    if grad_hy is None:
        grad_hy = torch.zeros_like(cy)
    squashed = cy.tanh()
    grad_cell = aten.tanh_backward(grad_hy * output_gate, squashed)
    if grad_cy is not None:
        grad_cell = grad_cell + grad_cy
    grad_gates = torch.cat(
        [
            aten.sigmoid_backward(grad_cell * candidate, input_gate),
            aten.sigmoid_backward(grad_cell * cx.to(cy.dtype), forget_gate),
            aten.tanh_backward(grad_cell * input_gate, candidate),
            aten.sigmoid_backward(grad_hy * squashed, output_gate),
        ],
        1,
    )
    return grad_gates, grad_cell * forget_gate, grad_gates.sum(0) if has_bias else None


@implements(aten._thnn_fused_gru_cell.default)
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check(input_gates, hidden_gates, hx, 3)
    widths = [2 * hx.shape[1], hx.shape[1]]
    input_pair, input_new = _biased(input_gates, input_bias).split_with_sizes(widths, 1)
    hidden_pair, hidden_new = _biased(hidden_gates, hidden_bias).split_with_sizes(widths, 1)
    gates = (input_pair + hidden_pair).sigmoid()
    reset_gate, update_gate = gates.chunk(2, 1)
    candidate = torch.addcmul(input_new, reset_gate, hidden_new).tanh()
    gap = hx.to(gates.dtype) - candidate
    hy = torch.addcmul(candidate, update_gate, gap)
    return hy, torch.cat([gates, candidate, gap, hidden_new], 1)


@implements(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(
    grad_hy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset_gate, update_gate, candidate, gap, hidden_new = workspace.chunk(5, 1)
    grad_hx = grad_hy * update_gate
    grad_new = aten.tanh_backward(grad_hy - grad_hx, candidate)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset_gate)
    grad_update = aten.sigmoid_backward(grad_hy * gap, update_gate)
    grad_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    grad_hidden = torch.cat([grad_reset, grad_update, grad_new * reset_gate], 1)
    if not has_bias:
        return grad_input, grad_hidden, grad_hx, None, None
    return grad_input, grad_hidden, grad_hx, grad_input.sum(0), grad_hidden.sum(0)
