"""RNN, GRU and LSTM. Each is one scan for each direction, over inputs already multiplied."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import converter
from graphdsl.formats.onnx.converters.indexing import checked_lengths
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

Activation = Callable[[Output], Output]
Step = Callable[..., list[Output]]
"""From a row of the multiplied inputs and the parts of the state, to the new parts."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Output], dict[str, float | None]]] = {
    "relu": (gd.nn.relu, {}),
    "tanh": (gd.tanh, {}),
    "sigmoid": (gd.nn.sigmoid, {}),
    "softsign": (lambda x: x / (1 + abs(x)), {}),
    "softplus": (lambda x: gd.logaddexp(x, 0), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": None, "beta": None}),
    "scaledtanh": (lambda x, alpha, beta: alpha * gd.tanh(beta * x), {"alpha": None, "beta": None}),
    "leakyrelu": (lambda x, alpha: gd.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: gd.where(x < alpha, 0, x), {"alpha": 1.0}),
    "elu": (lambda x, alpha: gd.where(x < 0, alpha * gd.expm1(x), x), {"alpha": 1.0}),
    "hardsigmoid": (
        lambda x, alpha, beta: gd.clip(alpha * x + beta, 0, 1),
        {"alpha": 0.2, "beta": 0.5},
    ),
}
"""Each function, and the defaults of its settings."""


class _Weights(NamedTuple):
    """What the cell of one direction is made from."""

    recurrent: Output
    """`[hidden, gates * hidden]`."""
    input_bias: Output
    recurrent_bias: Output
    peepholes: Output | None
    activations: Sequence[Activation]
    clipped: Activation


def _rnn(node: Node, weights: _Weights) -> tuple[Output, Step]:
    """The bias that is added before the loop, and the step."""
    (f,) = weights.activations

    def step(row: Output, h: Output) -> list[Output]:
        return [f(weights.clipped(row + h @ weights.recurrent))]

    return weights.input_bias + weights.recurrent_bias, step


def _gru(node: Node, weights: _Weights) -> tuple[Output, Step]:
    (f, g), clipped, cut = weights.activations, weights.clipped, 2 * weights.recurrent.shape[0]
    resets_last = bool(node.attr("linear_before_reset"))

    def gated(row: Output, h: Output, for_gates: Output, proposal: Activation) -> list[Output]:
        keep, reset = gd.split(f(clipped(row[:, :cut] + for_gates)), 2, axis=1)
        return [(1 - keep) * g(clipped(row[:, cut:] + proposal(reset))) + keep * h]

    if resets_last:

        def step(row: Output, h: Output) -> list[Output]:
            product = h @ weights.recurrent + weights.recurrent_bias
            return gated(row, h, product[:, :cut], lambda reset: reset * product[:, cut:])

        return weights.input_bias, step

    of_gates, of_proposal = weights.recurrent[:, :cut], weights.recurrent[:, cut:]
    return (
        weights.input_bias + weights.recurrent_bias,
        lambda row, h: gated(row, h, h @ of_gates, lambda reset: (reset * h) @ of_proposal),
    )


def _lstm(node: Node, weights: _Weights) -> tuple[Output, Step]:
    (f, g, squashed), is_coupled = weights.activations, node.choice("input_forget", 0, 1)
    peepholes = None if weights.peepholes is None else gd.split(weights.peepholes, 3)

    def step(row: Output, h: Output, c: Output) -> list[Output]:
        *gates, proposal = gd.split(row + h @ weights.recurrent, 4, axis=1)

        def gate(index: int, seen: Output) -> Output:
            total = gates[index] + peepholes[index] * seen if peepholes else gates[index]
            return f(weights.clipped(total))

        admitted = gate(0, c)  # the gates are in the order input, output, forget
        kept = 1 - admitted if is_coupled else gate(2, c)
        c = kept * c + admitted * g(weights.clipped(proposal))
        return [gate(1, c) * squashed(c), c]

    return weights.input_bias + weights.recurrent_bias, step


_CELLS = {
    "RNN": (_rnn, 1, ["Tanh"]),
    "GRU": (_gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}
"""Each cell, its number of gates, and its usual activations."""
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converter(*_CELLS)
def recurrent(
    node: Node,
    x: Output,
    w: Output,
    r: Output,
    bias: Output | None = None,
    lengths: Output | None = None,
    first_h: Output | None = None,
    first_c: Output | None = None,
    peepholes: Output | None = None,
) -> Sequence[Output]:
    cell, gates, usual = _CELLS[node.type]
    ways, layout = (
        _IS_REVERSED[node.choice("direction", *_IS_REVERSED)],
        node.choice("layout", 0, 1),
    )
    activations, limit = _activations(node, usual, len(ways)), node.attr("clip", None)
    dtype, count, hidden = (
        x.dtype,
        len(ways),
        node.attr("hidden_size", common.ranked(r, 3).shape[2]),
    )

    def given(y: Output | None, *shape: Size) -> Output:
        """Zeros stand for an absent input. 16 bits would lose too much over many steps."""
        return common.widened(
            gd.zeros(shape, dtype=dtype) if y is None else common.shaped(y, shape)
        )

    def swapped(y: Output) -> Output:
        return gd.moveaxis(y, 0, 1) if layout else y

    x = swapped(common.widened(common.ranked(x, 3)))
    w, r = given(w, count, gates * hidden, x.shape[2]), given(r, count, gates * hidden, hidden)
    bias = given(bias, count, 2 * gates * hidden)
    peepholes = None if peepholes is None else given(peepholes, count, 3 * hidden)
    firsts = [
        given(None if y is None else swapped(y), count, x.shape[1], hidden)
        for y in ((first_h, first_c) if node.type == "LSTM" else (first_h,))
    ]
    lengths = None if lengths is None else checked_lengths(lengths, x, 0)[:, None]

    results = []
    for way, is_reversed in enumerate(ways):
        input_bias, recurrent_bias = gd.split(bias[way], 2)
        weights = _Weights(
            r[way].T,
            input_bias,
            recurrent_bias,
            None if peepholes is None else peepholes[way],
            activations[way * len(usual) : (way + 1) * len(usual)],
            lambda y: y if limit is None else gd.clip(y, -limit, limit),
        )
        offset, step = cell(node, weights)
        rows, state = x @ w[way].T + offset, [y[way] for y in firsts]
        results.append(_scanned(step, rows, state, lengths, is_reversed))
    history, *lasts = zip(*results, strict=True)
    y = gd.moveaxis(gd.stack(history, axis=1), 2, 0) if layout else gd.stack(history, axis=1)
    outputs = [y, *(gd.stack(each, axis=layout) for each in lasts)]
    return [each if each.dtype == dtype else gd.astype(each, dtype) for each in outputs]


def _scanned(
    step: Step, rows: Output, first: list[Output], lengths: Output | None, is_reversed: bool
) -> list[Output]:
    """Every hidden state, then the parts of the last state."""

    def advance(old: list[Output], now: Sequence[Output]) -> tuple[list[Output], Output]:
        new = step(now[0], *old)
        if lengths is None:
            return new, new[0]
        is_inside = now[1] < lengths  # in its padding, a sequence keeps its state and gives zeros
        held = [gd.where(is_inside, *pair) for pair in zip(new, old, strict=True)]
        return held, gd.where(is_inside, new[0], 0)

    xs = [rows] if lengths is None else [rows, gd.arange(rows.shape[0])]
    last, history = gd.scan(advance, first, xs, reverse=is_reversed)
    if lengths is not None:  # an empty sequence has no last output, and onnxruntime gives zeros
        last = [gd.where(lengths > 0, each, 0) for each in last]
    return [history, *last]


def _activations(node: Node, usual: list[str], directions: int) -> list[Activation]:
    """The functions of all directions, with their settings."""
    names = [name.lower() for name in node.attr("activations", usual * directions)]
    if node.type == "RNN" and len(names) == 2:  # its default has two, even for one direction
        names = names[:directions]
    if len(names) != len(usual) * directions or not set(names) <= set(_ACTIVATIONS):
        node.refuse(f"activations={node.attr('activations')} is not supported")
    settings = [dict(_ACTIVATIONS[name][1]) for name in names]
    for setting in ("alpha", "beta"):
        values = node.attr(f"activation_{setting}", [])
        takers = [i for i, each in enumerate(settings) if setting in each]
        # Some writers give a value to every function, and others to those that take one.
        if len(values) == len(names) and [values[i] for i in takers] != values[: len(takers)]:
            node.refuse(f"it is not clear which activation each activation_{setting} is for")
        for taker, value in zip(takers, values, strict=False):
            settings[taker][setting] = value
        if any(settings[taker][setting] is None for taker in takers):
            node.refuse(f"it has too few values in activation_{setting}")
    pairs = zip(names, settings, strict=True)
    return [functools.partial(_ACTIVATIONS[name][0], **each) for name, each in pairs]
