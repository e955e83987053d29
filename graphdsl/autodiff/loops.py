"""The vjp of a while_loop, whose number of turns no type can know.

The backward loop needs the state before each turn, last first. It keeps one state for each bit of
the turn's number, and computes the others again. The state after `j` turns goes in the slot
numbered by how many bits of `j` are set. So at turn `i`, the slots hold the states for `i` with
its lowest set bits cleared one by one. A loop of `n` turns runs its body about `n * log2(n) / 2`
more times.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphdsl.array.dynamic_slices import dynamic_slice, dynamic_update_slice
from graphdsl.array.ranges import arange
from graphdsl.array.reductions import sum as sum_of
from graphdsl.array.reshapes import broadcast_to
from graphdsl.autodiff.cotangents import Cotangents, is_differentiable, total
from graphdsl.autodiff.reverse import Replay, makers_of, no_gradient, spread_by_loop
from graphdsl.control.loop_state import changing_axes
from graphdsl.control.while_loop import While, while_loop
from graphdsl.ir.nodes import Output

State: TypeAlias = dict[int, Output]
"""Some tensors by their positions among the body's parameters."""

_SLOTS = 32  # an int32 has at most 31 bits set


def pull_back(op: While, given: Sequence[Cotangents], wanted: Sequence[bool]) -> list[Cotangents]:
    count = len(op.state)
    if any(map(changing_axes, op.body.parameters[:count])) or any(x.rank is None for x in op.state):
        reason = "a loop whose state changes its size has no gradient"
        hint = "keep its shape, with gd.ensure_shape or a buffer for gd.dynamic_update_slice"
        raise no_gradient(op.op, reason, hint)
    places = [*range(count), *range(count + len(op.keep_going_inputs), len(wanted))]
    gradients = _Backwards(op, given, [wanted[i] for i in places]).gradients()
    found = {places[i]: gradient for i, gradient in gradients.items()}
    return [[found[i]] if want and i in found else [] for i, want in enumerate(wanted)]


def needed_state(op: While, wanted: Sequence[int]) -> list[int]:
    """The positions `wanted`, with those of the state that they and the test depend on."""
    test, body, count = op.keep_going, op.body, len(op.state)
    read = makers_of(test.results, test.parameters)
    first = {*wanted, *(i for i in range(count) if test.parameters[i].op in read)}
    used = makers_of([body.results[i] for i in first], body.parameters, body.results)
    return sorted(first | {i for i in range(count) if body.parameters[i].op in used})


def keeps_going(op: While, state: State) -> Output:
    arguments = [*map(state.get, range(len(op.state))), *op.keep_going_inputs]
    return Replay(op.keep_going, arguments)[op.keep_going.results[0]]


def _slot(turn: Output) -> Output:
    return sum_of((turn >> arange(_SLOTS - 1)) & 1)


def _starts(turn_slot: Output, x: Output) -> list[Any]:
    return [turn_slot, *[0] * (len(x.shape) - 1)]


class _Backwards:
    def __init__(self, op: While, given: Sequence[Cotangents], wanted: Sequence[bool]) -> None:
        self._op, self._given, count = op, given, len(op.state)
        active = spread_by_loop(op.body, wanted, count, is_differentiable)
        self._varies = [x in active for x in op.body.parameters]
        self._kept = needed_state(op, [i for i in range(count) if given[i] and self._varies[i]])

    def gradients(self) -> State:
        op, count = self._op, len(self._op.state)
        start = {i: op.state[i] for i in self._kept}
        slots = {i: broadcast_to(x, [_SLOTS, *x.shape]) for i, x in start.items()}
        turns, _, slots = while_loop(
            lambda turn, state, slots: keeps_going(op, state), self._forward, (0, start, slots)
        )
        sums = {i: total(self._given[i], op.results[i]) for i in start if self._varies[i]}
        sums |= {i: total([], x) for i, x in enumerate(op.body_inputs, count) if self._varies[i]}
        _, _, found = while_loop(lambda turns, *_: turns > 0, self._backward, (turns, slots, sums))
        return dict(found)

    def _replay(self, state: State) -> Replay:
        op = self._op
        arguments = [*map(state.get, range(len(op.state))), *op.body_inputs]
        return Replay(op.body, arguments, outputs=[op.body.results[i] for i in self._kept])

    def _forward(self, turn: Output, state: State, slots: State) -> tuple[Output, State, State]:
        """Takes one turn, and stores the new state."""
        replay, slot = self._replay(state), _slot(turn + 1)
        new = {i: replay[self._op.body.results[i]] for i in state}
        stored = {
            i: dynamic_update_slice(x, new[i][None], _starts(slot, x), mode="clip")
            for i, x in slots.items()
        }
        return turn + 1, new, stored

    def _backward(self, turns: Output, slots: State, sums: State) -> tuple[Output, State, State]:
        """Pulls the cotangents back through the last of `turns`, from the nearest stored state."""
        last, count = turns - 1, len(self._op.state)
        slot = _slot(nearest := turns & last)
        state = {
            i: dynamic_slice(x, _starts(slot, x), [1, *x.shape[1:]], mode="clip")[0]
            for i, x in slots.items()
        }
        _, state, slots = while_loop(
            lambda turn, *_: turn < last, self._forward, (nearest, state, slots)
        )
        given: list[Cotangents] = [[sums[i]] if i in sums else [] for i in range(count)]
        found = self._replay(state).pull_back(given, self._varies)
        new = {
            i: total(found[i], state[i]) if i < count else total([old, *found[i]], old)
            for i, old in sums.items()
        }
        return last, slots, new
