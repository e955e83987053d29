"""The jvp of branches, loops and calls: the same op again, with tangents beside its values.

The rules take the arguments of `forward.RegionRule`.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphdsl.autodiff.cotangents import filled, is_differentiable
from graphdsl.autodiff.forward import REGION_RULES, Tangent, through
from graphdsl.autodiff.loops import State, keeps_going, needed_state
from graphdsl.autodiff.reverse import makers_of, spread_by_loop
from graphdsl.control.checkpoint import Checkpoint, Recompute
from graphdsl.control.cond import Cond, cond
from graphdsl.control.function import Call, Calling
from graphdsl.control.scan import Scan, scan
from graphdsl.control.while_loop import While, while_loop
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region


def _once(
    region: Region, inputs: Sequence[Output], tangents: Sequence[Tangent], wanted: Sequence[bool]
) -> list[Output]:
    arguments = [None if x.dtype.referent else x for x in inputs]
    pushed = list(itertools.compress(region.results, wanted))
    return through(region, arguments, tangents, [], pushed)[1]


def _placed(made: Iterable[Output], wanted: Sequence[bool]) -> list[Tangent]:
    each = iter(made)
    return [next(each) if want else None for want in wanted]


def _call(op: Calling, tangents: Sequence[Tangent], wanted: Sequence[bool]) -> list[Tangent]:
    return _placed(_once(op.body, op.inputs, tangents, wanted), wanted)


def _cond(op: Cond, tangents: Sequence[Tangent], wanted: Sequence[bool]) -> list[Tangent]:
    end = 1 + len(op.true_inputs)
    made = cond(
        op.pred,
        lambda: _once(op.if_true, op.true_inputs, tangents[1:end], wanted),
        lambda: _once(op.if_false, op.false_inputs, tangents[end:], wanted),
    )
    return _placed(made, wanted)


def _turn(
    body: Region, count: int, others: Sequence[Tangent], stacked: Sequence[int] = ()
) -> Callable[[State, State, Sequence[Output]], tuple[State, State, list[Output]]]:
    """One turn of a loop on its state and that state's tangents. `others` are the rest of those."""

    def turn(state: State, moved: State, inputs: Sequence[Output]) -> Any:
        arguments = [*map(state.get, range(count)), *inputs]
        ends = ([body.results[i] for i in each] for each in (state, [*moved, *stacked]))
        new, made = through(body, arguments, [*map(moved.get, range(count)), *others], *ends)
        carried = dict(zip(moved, made, strict=False))
        return dict(zip(state, new, strict=True)), carried, made[len(moved) :]

    return turn


def _start(
    body: Region, state: Sequence[Output], tangents: Sequence[Tangent], kept: Iterable[int]
) -> tuple[State, State]:
    """The state at the positions `kept`, and a tangent for each that can come to have one."""
    active = spread_by_loop(body, [t is not None for t in tangents], len(state), is_differentiable)
    values = {i: state[i] for i in kept}
    given = {i: tangents[i] for i in values if body.parameters[i] in active}
    return values, {i: filled(state[i], 0) if t is None else t for i, t in given.items()}


def _scan(op: Scan, tangents: Sequence[Tangent], wanted: Sequence[bool]) -> list[Tangent]:
    step, count, end = op.step, len(op.carry), len(op.carry) + len(op.xs)
    ends = list(itertools.compress(step.results, wanted))
    used = makers_of(ends, step.parameters, step.results[:count])
    kept = [i for i in range(count) if wanted[i] or step.parameters[i].op in used]
    stacked = [i for i in range(count, len(wanted)) if wanted[i]]

    def both(carry: tuple[State, State], rows: Any) -> Any:
        turn = _turn(step, count, [*rows[1], *tangents[end:]], stacked)
        *new, made = turn(*carry, [*rows[0], *op.inputs])
        return tuple(new), made

    start, xs = _start(step, op.carry, tangents, kept), (op.xs, tangents[count:end])
    (_, last), rows = scan(both, start, xs, reverse=op.reverse, max_size=op.max_size)
    found = last | dict(zip(stacked, rows, strict=True))
    return [found.get(i) for i in range(len(wanted))]


def _while(op: While, tangents: Sequence[Tangent], wanted: Sequence[bool]) -> list[Tangent]:
    count = len(op.state)
    others = tangents[count + len(op.keep_going_inputs) :]
    kept = needed_state(op, [i for i, want in enumerate(wanted) if want])
    _, last = while_loop(
        lambda state, moved: keeps_going(op, state),
        lambda state, moved: _turn(op.body, count, others)(state, moved, op.body_inputs)[:2],
        _start(op.body, op.state, [*tangents[:count], *others], kept),
        max_size=op.max_size,
    )
    return [last.get(i) for i in range(count)]


REGION_RULES.update(
    {Call: _call, Checkpoint: _call, Cond: _cond, Recompute: _call, Scan: _scan, While: _while}
)
