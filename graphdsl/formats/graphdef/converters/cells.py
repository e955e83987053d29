"""Recurrent cells that TensorFlow has as single ops."""

from collections.abc import Sequence
from typing import Any

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import checked
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output

_LSTM_OUTPUTS = ["i", "cs", "f", "o", "ci", "co", "h"]


@converter("LSTMBlockCell", outputs=_LSTM_OUTPUTS)
def lstm_cell(node: Node, x: Output, cell: Output, h: Output, *weights: Output) -> Sequence[Output]:
    kernel, peep_in, peep_forget, peep_out, bias = weights
    has_peepholes, limit = node.attr("use_peephole", False), node.attr("cell_clip", 3.0)
    entering, candidate, forget, leaving = gd.split(gd.concat([x, h], axis=1) @ kernel + bias, 4, 1)

    def gate(logits: Output, peephole: Output) -> Output:
        return gd.nn.sigmoid(logits + cell * peephole if has_peepholes else logits)

    entering, candidate = gate(entering, peep_in), gd.tanh(candidate)
    forget = gate(forget + node.attr("forget_bias", 1.0), peep_forget)
    cell = candidate * entering + cell * forget
    cell = gd.clip(cell, -limit, limit) if limit > 0 else cell
    leaving, squashed = gate(leaving, peep_out), gd.tanh(cell)
    return entering, cell, forget, leaving, candidate, squashed, squashed * leaving


@converter("BlockLSTM", outputs=_LSTM_OUTPUTS)
def lstm(
    node: Node, steps: Output, xs: Output, cell: Output, h: Output, *weights: Output
) -> Sequence[Output]:
    def step(state: Sequence[Output], x: Output) -> Any:
        results = lstm_cell(node, x, state[0], state[1], *weights)
        return (results[1], results[6]), results

    _, results = gd.scan(step, (cell, h), xs)
    is_valid = (steps >= 0) & (steps <= xs.shape[0])
    steps = checked(steps, is_valid, "seq_len_max must be from 0 to the number of steps")
    is_reached = (gd.arange(xs.shape[0]) < steps)[:, None, None]
    return [gd.where(is_reached, each, 0) for each in results]


@converter("GRUBlockCell", outputs=["r", "u", "c", "h"])
def gru_cell(node: Node, x: Output, h: Output, *weights: Output) -> Sequence[Output]:
    gate_kernel, kernel, gate_bias, bias = weights
    gates = gd.nn.sigmoid(gd.concat([x, h], axis=1) @ gate_kernel + gate_bias)
    reset, update = gd.split(gates, 2, 1)
    candidate = gd.tanh(gd.concat([x, h * reset], axis=1) @ kernel + bias)
    return reset, update, candidate, update * (h - candidate) + candidate
