"""Compiler, which gives a segment its program on a device: an exact one, or one with padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.traversal import running
from graphdsl.lower.padded.capacities import Ranges
from graphdsl.lower.padded.storage import NoPaddedFormError
from graphdsl.lower.registry import runs_on_device
from graphdsl.runtime.background import Background, Program
from graphdsl.runtime.buckets import Buckets, first_write, sizes_of
from graphdsl.runtime.cache import Cache, ProgramCache
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan
from graphdsl.runtime.recompiles import Recompiles

if TYPE_CHECKING:
    from graphdsl.runtime.xla.executable import Executable

_MOST_PADDED = 256


class AtCapacity:
    """A padded program at the true sizes of some runs.

    `exact` compiles for those sizes. It is given if a run that fails a check may be repeated, so
    that the error is the same as with no padding.
    """

    def __init__(
        self, padded: Executable, sizes: Sequence[int], exact: Callable[[], Executable] | None
    ) -> None:
        self._padded, self._sizes, self._exact = padded, np.array(sizes, np.int32), exact
        self.device_lock = padded.device_lock

    def run(self, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        try:
            return self._padded.run([*inputs, self._sizes], run)
        except InvalidArgumentError:
            if self._exact is None:
                raise
        return self._exact().run(inputs, run)


class Job(NamedTuple):
    program: Callable[[], Program]
    """It raises NoPaddedFormError for a padded loop that the host must drive after all."""
    is_compiled: bool
    """Whether `program` will return at once."""


@attrs.frozen(eq=False)
class Compiler:
    placement: Placement
    buckets: Buckets
    background: Background = attrs.field(factory=Background)
    _padded: Cache[Executable | str] = attrs.field(factory=lambda: ProgramCache(_MOST_PADDED))
    """For a segment and some ranges, the program, or else what stands in its way."""
    _recompiles: Recompiles = attrs.field(factory=Recompiles)

    def job(self, plan: Plan, segment: Segment, specialiser: Specialiser, ordinal: int) -> Job:
        """Chooses between an exact program and a padded one, and compiles neither as yet."""
        device, sizes = self.placement.device(ordinal), sizes_of(segment, specialiser)
        compile_ = functools.partial(device.compile, segment, specialiser, plan)
        obstacle = self._obstacle(plan, segment)
        ranges = {} if obstacle or not sizes else self.buckets.ranges(segment, sizes)

        why_exact = functools.partial(_why_exact, segment)

        def exact(why: str = obstacle) -> Program:
            program = compile_()
            self._recompiles.note(segment, specialiser.inputs, lambda: why or why_exact())
            return program

        if not (varying := [sizes[name] for name, values in ranges.items() if len(values) > 1]):
            return Job(exact, is_compiled=False)
        fixed = (type_ for x, type_ in specialiser.inputs.items() if x.rank is None)
        key = segment, *ranges.items(), *fixed

        def padded() -> Program:
            specialiser.check(segment)
            found = self._padded.make(key, segment, functools.partial(_padded, compile_, ranges))
            if isinstance(found, str):
                return exact(found)
            if first_write(segment):  # each value of a size that is not listed was a compile
                unlisted = self.buckets.unlisted(sizes)
                self._recompiles.note(segment, specialiser.inputs, why_exact, unlisted)
            again = functools.cache(compile_) if _is_repeatable(segment) else None
            return AtCapacity(found, varying, again)

        return Job(padded, not isinstance(self._padded.entry(*key).get(segment, ""), str))

    def _obstacle(self, plan: Plan, segment: Segment) -> str:
        """Why the segment is not padded at any sizes, if that is so."""
        if not self.buckets.is_on:
            return "buckets=False forbids it"
        if self.placement.mesh:
            return "it runs on a mesh"
        if plan.bodies:
            return "a region in it is being watched"
        if segment.loop or segment.padded_on is not None:
            return f"{segment.operations[-1].name} is a loop that waits or grows"
        return ""

    def close(self) -> None:
        self.background.close()
        self._padded.close()


def _padded(compile_: Callable[..., Executable], ranges: Ranges) -> Executable | str:
    try:
        return compile_(ranges)
    except NoPaddedFormError as error:
        return str(error)


def _is_repeatable(segment: Segment) -> bool:
    return not first_write(segment) and all(map(runs_on_device, running(segment.operations)))


def _why_exact(segment: Segment) -> str:
    if (write := first_write(segment)) and not write.writes_variable:
        return f"{write.name} sends a tensor out of the program"
    if write:
        return f"{write.name} writes, and such a program is padded only for the sizes in buckets="
    return "the rank of an input is not declared"
