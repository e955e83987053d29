"""Divides a block that may wait into steps, each of which is done whole or not at all."""

import math
from collections.abc import Collection, Iterable, Sequence

import attrs

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.runtime.conduct import Conduct, Conducts, carried
from graphdsl.runtime.partition import Segment

_SMALL_VARIABLE = 2**24  # bytes


@attrs.frozen
class Step:
    """Consecutive segments that can be undone and run again, or one that has steps inside."""

    segments: Sequence[Segment]
    has_steps: bool
    can_undo: bool
    hands_on: bool
    """Whether its items are for the later steps, since it has no effect after it takes them."""


class Division:
    """The steps of a block's operations, and what they ask of the cut into segments."""

    def __init__(self, operations: Sequence[Operation], conducts: Conducts) -> None:
        self.starts: set[Operation] = set()
        """The operations that start a step."""
        self.loops: set[Operation] = set()
        """The loops that wait. Each is a segment, which can be left and entered again."""
        self.on_host: set[Operation] = set()
        """The ops that the host must drive, since a program can be left only at its own turns."""
        self.pauses: set[Operation] = set()
        """The ops at which other runs may get at the variables."""
        self._conducts, so_far = conducts, Conduct()
        after_effects = None  # a step starts with its reads, so that it makes them again
        for operation in operations:
            if operation.is_a(Const):
                continue
            conduct, after_effects = conducts.of(operation), after_effects or operation
            if so_far.has_steps or (conduct and conduct.has_steps):
                self.starts.add(operation)
                so_far = Conduct()
            elif conduct and so_far.must_end_before(conduct):
                self.starts.add(after_effects)
                so_far = Conduct()
            if conduct:
                so_far.add(conduct)
                after_effects = None
                if conduct.has_steps or conduct.has_waiting_loop:
                    self.pauses.add(operation)
                    self._place(operation)
        self.pauses |= self.starts

    def _place(self, operation: Operation) -> None:
        turn, tests = self._conducts.of_turn(operation), operation.spec.regions[:-1]
        is_loop = carried(operation) is not None and turn.waits
        if is_loop:
            self.loops.add(operation)
        is_simple = not turn.has_steps and not turn.has_waiting_loop
        if not is_loop or not is_simple or any(test.effects == "writes" for test in tests):
            self.on_host.add(operation)

    def steps(self, segments: Sequence[Segment], kept: Collection[Output]) -> list[Step]:
        """Groups the segments, and tells each which variables to keep beside those in `kept`."""
        groups: list[list[Segment]] = []
        for segment in segments:
            if not groups or self.starts.intersection(segment.operations):
                groups.append([])
            groups[-1].append(segment)
        return [self._step(group, kept, group is groups[-1]) for group in groups]

    def _step(self, segments: Sequence[Segment], kept: Collection[Output], is_last: bool) -> Step:
        whole = self._conducts.of_all(op for segment in segments for op in segment.operations)
        has_steps, loop = whole.has_steps, _loop_of(segments[0], self.loops)
        if has_steps and loop:
            whole = self._conducts.of_turn(loop)
        # With no item at stake, a long loop's writes stand when it is stopped, as in any other run.
        can_undo = whole.takes or not whole.has_writing_loop
        exposed = {*kept, *(whole.exposed if whole.takes else ())}
        # Any later segment may fail too, which is worth a second buffer only if that is small.
        small = set(_small(whole.written)) if can_undo and not has_steps else set()
        last = segments[-1] if segments[-1].device is not None else None
        marked = [
            attrs.evolve(
                segment,
                kept=exposed if segment is last else exposed | small,
                loop=_loop_of(segment, self.loops),
            )
            for segment in segments
        ]
        return Step(marked, has_steps, can_undo, not is_last and not whole.acts_after_take)


def _loop_of(segment: Segment, loops: Collection[Operation]) -> Operation | None:
    return next((op for op in segment.operations[-1:] if op in loops), None)


def _small(handles: Iterable[Output]) -> Iterable[Output]:
    for x in handles:
        assert x.dtype.referent
        if math.prod(map(int, x.shape)) * x.dtype.referent.dtype.itemsize <= _SMALL_VARIABLE:
            yield x
