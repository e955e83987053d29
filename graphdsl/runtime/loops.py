"""Runs the loops that may wait, whose program is left for each wait and entered again after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation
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
    keys, position = _keys(transaction), _key_position(loop)
    if position is not None and loop.name in keys:  # it goes on where a stopped run left off
        inputs[segment.parameters.index(loop.inputs[position])] = np.array(
            keys[loop.name], np.uint64
        )
    if isinstance(program, HostProgram):
        results = program.run(inputs, run)
    else:
        results = _run_compiled(segment, program, inputs, run)
    keys.pop(loop.name, None)
    return results


def _run_compiled(
    segment: Segment, program: Executable, inputs: Sequence[Any], run: RunContext
) -> Sequence[Any]:
    loop, transaction, progress = segment.loop, transaction_of(run), Progress()
    assert loop
    position = _key_position(loop) if transaction.is_between_steps else None
    lock = [program.device_lock] if program.device_lock else []

    def enter() -> None:
        try:
            exclusively(lock, run, program.run, inputs, run, progress)
        finally:
            if position is not None and progress.results:
                key = progress.results[segment.results.index(loop.outputs[position])]
                _note_key(loop, key, transaction)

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
    has_key = region is regions[-1] and transaction.draw and transaction.is_between_steps
    if has_key and (position := _key_position(loop)) is not None:
        _note_key(loop, results[position], transaction)
    return results


def _note_key(loop: Operation, key: Any, transaction: Transaction) -> None:
    if transaction.has_committed:
        _keys(transaction)[loop.name] = int(np.asarray(key))


def _keys(transaction: Transaction) -> dict[str, int]:
    return transaction.draw.keys if transaction.draw else {}


def _key_position(loop: Operation) -> int | None:
    """Where the loop's state has the random key for its next turn, if it draws numbers."""
    state = carried(loop) or ()
    return (
        len(state) - 1 if state and state[-1].op.is_a(RandomBits) and not state[-1].rank else None
    )
