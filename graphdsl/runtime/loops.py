"""Runs the loops that may wait, whose program is left for each wait and entered again after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.regions import Region
from graphdsl.random.keys import RandomBits
from graphdsl.runtime.conduct import carried
from graphdsl.runtime.interpreter import HostProgram
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.transactions import Transaction, transaction_of

if TYPE_CHECKING:
    from graphdsl.runtime.xla.executable import Executable


@attrs.define(eq=False)
class Progress:
    """How far a compiled loop has come. Its program updates this each time that it returns."""

    state: Sequence[Any] | None = None
    results: Sequence[Any] = ()
    """The op's results, as of the last whole turn."""
    has_left: bool = False
    """Whether the program returned because it was asked to, and so perhaps has more turns."""


def run_loop(
    segment: Segment, program: HostProgram | Executable, inputs: list[Any], run: RunContext
) -> Sequence[Any]:
    """Runs the segment of a loop that may wait."""
    loop, transaction = segment.loop, transaction_of(run)
    assert loop
    draw, position = transaction.draw, _key_position(loop)
    if draw and position is not None and transaction.is_between_steps:
        given = _index(segment.parameters, loop.inputs[position])
        # A function may hold the loop, so its first key tells one call from another.
        transaction.loop_names[loop] = name = f"{loop.name} {np.asarray(inputs[given])}"
        if name in draw.keys:  # it goes on where a stopped run left off
            inputs[given] = np.array(draw.keys[name], np.uint64)
    if isinstance(program, HostProgram):
        results = program.run(inputs, run)
    else:
        results = _run_compiled(segment, program, inputs, run)
    if draw and loop in transaction.loop_names:
        draw.keys.pop(transaction.loop_names.pop(loop), None)
    return results


def _run_compiled(
    segment: Segment, program: Executable, inputs: Sequence[Any], run: RunContext
) -> Sequence[Any]:
    loop, transaction, progress = segment.loop, transaction_of(run), Progress()
    assert loop
    lock = [program.device_lock] if program.device_lock else []

    def enter() -> None:
        try:
            exclusively(lock, run, program.run, inputs, run, progress)
        finally:
            if loop in transaction.loop_names and progress.results:
                outputs = [progress.results[_index(segment.results, x)] for x in loop.outputs]
                _note_key(loop, outputs, transaction)

    while True:
        transaction.between_turns(run)
        transaction.attempt(enter, run)
        if not progress.has_left:
            return progress.results


def run_turn(
    loop: Operation, region: Region, steps: Callable[[], Sequence[Any]], run: RunContext
) -> Sequence[Any]:
    """Runs one call of a region of a loop that the host drives."""
    transaction, regions = transaction_of(run), loop.spec.regions
    if region is regions[0]:
        transaction.between_turns(run)
    results = steps()
    if region is regions[-1] and loop in transaction.loop_names:
        _note_key(loop, results, transaction)
    return results


def _note_key(loop: Operation, state: Sequence[Any], transaction: Transaction) -> None:
    if transaction.draw and transaction.has_committed:
        key = np.asarray(state[len(carried(loop) or ()) - 1])
        transaction.draw.keys[transaction.loop_names[loop]] = int(key)


def _index(tensors: Sequence[Output], x: Output) -> int:
    return next(i for i, each in enumerate(tensors) if each is x)  # `==` would build an op


def _key_position(loop: Operation) -> int | None:
    """Where the loop's state has the random key for its next turn, if it draws numbers."""
    state = carried(loop) or ()
    return (
        len(state) - 1 if state and state[-1].op.is_a(RandomBits) and not state[-1].rank else None
    )
