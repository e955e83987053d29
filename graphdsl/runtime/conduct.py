"""Conduct: in what order some operations wait and have effects, which decides a run's steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import attrs

from graphdsl.host.op import outlives_run, role_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.regions import Region, RegionOp
from graphdsl.ir.traversal import Bodies


@attrs.define
class Conduct:
    """What some operations may do, as they run one after another."""

    takes: bool = False
    puts: bool = False
    acts: bool = False
    """Whether they have a lasting effect: a write, a put, or a call of the user's Python."""
    calls: bool = False
    """Whether they do something outside the graph, which must not happen again in a new attempt."""
    loops: bool = False
    written: set[Output] = attrs.field(factory=set)
    """The handles of the variables that they write."""
    exposed: set[Output] = attrs.field(factory=set)
    """Those that are written before a take or in a loop, at either of which a run may stop."""
    has_writing_loop: bool = False
    has_waiting_loop: bool = False
    waits_after_call: bool = False
    acts_after_take: bool = False
    is_final: bool = False
    """Whether they cannot be undone, as after a take and then a put."""
    takes_after_put: bool = False
    has_steps: bool = False
    """Whether they are more than one step: they take when final, or have a loop of steps."""

    @property
    def waits(self) -> bool:
        return self.takes or self.puts

    def must_end_before(self, later: Conduct) -> bool:
        """Whether `later` might have to wait when these can no longer be undone."""
        return (self.is_final and later.takes) or (self.takes and later.takes_after_put)

    def add(self, later: Conduct) -> None:
        self.has_steps |= later.has_steps or self.must_end_before(later)
        self.is_final |= later.is_final or (self.takes and later.puts)
        self.takes_after_put |= later.takes_after_put or (self.puts and later.takes)
        self.waits_after_call |= later.waits_after_call or (self.calls and later.waits)
        self.acts_after_take |= later.acts_after_take or (self.takes and later.acts)
        self.exposed |= later.exposed | (self.written if later.takes or later.loops else set())
        self.written |= later.written
        self.takes |= later.takes
        self.puts |= later.puts
        self.acts |= later.acts
        self.calls |= later.calls
        self.loops |= later.loops
        self.has_writing_loop |= later.has_writing_loop
        self.has_waiting_loop |= later.has_waiting_loop


def carried(operation: Operation) -> Sequence[Output] | None:
    """The state of a loop, or None for any other op."""
    return region_op(operation).carried() if operation.spec.regions else None


def region_op(operation: Operation) -> RegionOp:
    return cast(RegionOp, operation.op_class.wrap(operation))


def region_arguments(operation: Operation) -> Iterator[tuple[Region, dict[Output, Output]]]:
    """Each region of an op, with the input behind each of its parameters."""
    op = region_op(operation)
    for name, given in op.arguments().items():
        region: Region = getattr(op, name)
        yield region, dict(zip(region.parameters, given, strict=True))


class Conducts:
    """Works out conducts. `bodies` has what some regions run in place of their own ops."""

    def __init__(self, bodies: Bodies) -> None:
        self._bodies, self._regions = bodies, dict[Region, Conduct]()

    def of_all(self, operations: Iterable[Operation]) -> Conduct:
        whole = Conduct()
        for operation in operations:
            if conduct := self.of(operation):
                whole.add(conduct)
        return whole

    def of(self, operation: Operation) -> Conduct | None:
        """The conduct of one operation, or None if it only computes."""
        if operation.spec.regions and not outlives_run(operation):
            conduct = self.of_turn(operation)
            if carried(operation) is not None:
                conduct.has_steps |= conduct.waits and conduct.acts
                conduct.has_waiting_loop |= conduct.waits
                conduct.has_writing_loop |= conduct.acts
                conduct.waits_after_call |= conduct.calls and conduct.takes and not conduct.acts
                conduct.loops = True
                conduct.exposed |= conduct.written
            return conduct
        if operation.spec.effects != "writes":
            return None
        match role_of(operation):
            case "takes":
                return Conduct(takes=True)
            case "puts":
                return Conduct(puts=True, acts=True, calls=True)
            case "changes":
                return Conduct(acts=True, is_final=True)
            case "shows":
                return Conduct(calls=True)
        handles = {x for x in operation.inputs if x.dtype.referent}
        return Conduct(acts=True, calls=not handles, written=handles)

    def of_turn(self, operation: Operation) -> Conduct:
        """The conduct of one call of each of an op's regions, in terms of the op's inputs."""
        whole = Conduct()
        for region, given in region_arguments(operation):
            if region not in self._regions:
                body = self._bodies.get(region, region.live)
                self._regions[region] = self.of_all(body.operations)
            inner = self._regions[region]
            written, exposed = ({given[x] for x in each} for each in (inner.written, inner.exposed))
            whole.add(attrs.evolve(inner, written=written, exposed=exposed))
        return whole
