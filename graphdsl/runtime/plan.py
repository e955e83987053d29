"""Plans a run: which operations execute, where, and what passes between them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphdsl.host.context import Cancellation
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.check.validation import prune
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, ImplicitInput
from graphdsl.ir.traversal import size_sources
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.lower.registry import has_known_shapes, runs_on_device
from graphdsl.passes.repeats import repeated_blocks
from graphdsl.queues.infeed import Enqueues
from graphdsl.queues.outfeed import FromOutfeed
from graphdsl.runtime.backend import Backend, Program, Segment
from graphdsl.runtime.cache import Cache
from graphdsl.runtime.forwarding import copies_of_feeds
from graphdsl.runtime.placement import Placement
from graphdsl.taps.probes import Watches, running, tapped
from graphdsl.variables import ReadVariable

Programs: TypeAlias = Cache[Cache[Program]]
"""By a plan and some shapes, then by segment, so that a plan of many segments takes one place."""

_shape = operator.attrgetter("shape")


class Plan:
    """The steps from some feeds to some fetches. Without host ops there is one."""

    def __init__(
        self,
        feeds: Sequence[Output],
        fetches: Sequence[Output | Operation],
        placement: Placement,
        programs: Programs,
        watches: Watches = (),
        sizes: Bindings | None = None,
    ) -> None:
        self.feeds, self.fetches = list(feeds), fetches
        self._programs, self._sizes, self._mesh = programs, sizes, placement.mesh
        self._host, self._recompiles = placement.host, placement.recompiles
        self.outputs = [x for x in fetches if isinstance(x, Output)]
        self.copies = copies_of_feeds(self.outputs, self.feeds)
        operations = prune(fetches, feeds, self._mesh)
        self.provided = [
            op for op in operations if op.spec.effects == "reads" and op.is_a(ImplicitInput)
        ]
        """The ops whose results the session supplies, after the feeds."""
        self._inputs = [*feeds, *(op.outputs[0] for op in self.provided)]
        if self.provided:
            operations = [op for op in operations if not op.is_a(ImplicitInput)]
        self.operations = operations = tapped(operations, self._inputs, watches)
        self.hosted = [op for op in running(operations, watches) if op.spec.needs_state]
        """The ops that need the session's resources, in regions too."""
        if _serves_a_queue(self.hosted) and not any(x.dtype.referent for x in self._inputs):
            placement = placement.aside
        blocks = repeated_blocks(operations) if placement.reuses_blocks and not watches else []
        fetched = {x.op for x in self.outputs}
        self._segments = _cut(operations, fetched, placement.place, watches, blocks)
        _connect(self._segments, self._inputs, self.outputs)
        first = self._segments[0]
        is_direct = len(self._segments) == 1 and len(first.outputs) == len(self.outputs)
        if is_direct:
            first.inputs = self._inputs
        self.backend = first.backend if is_direct else None
        """Where all the outputs end up, if that is one place."""
        rehearsal = Segment(_REHEARSAL, (), operations, self._inputs)
        self.check = functools.partial(self._program, first if is_direct else rehearsal)
        """Raises if the shapes of the inputs' values are not valid. `execute` does so too."""
        self.execute: Program = self._dispatcher(first) if is_direct else self._in_sequence()
        """Takes an array of the right dtype for each feed, and gives one for each output."""

    def _in_sequence(self) -> Program:
        steps = [(segment, self._dispatcher(segment)) for segment in self._segments]
        last_use = {x: segment for segment in self._segments for x in segment.inputs}
        for x in self.outputs:
            last_use.pop(x, None)

        def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            self.check(values)
            known = dict(zip(self._inputs, values, strict=True))
            for segment, step in steps:
                given = [
                    known.pop(x) if last_use.get(x) is segment else known[x] for x in segment.inputs
                ]
                results = step(given, cancellation)
                known.update(zip(segment.outputs, results, strict=True))
            return [known[x] for x in self.outputs]

        return execute

    def _dispatcher(self, segment: Segment) -> Program:
        """Runs the segment's program for the shapes given, which it compiles when first seen."""
        programs, first = self._programs, self._segments[0]

        def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            try:
                program = programs[(first, *map(_shape, values))][segment]
            except KeyError:
                program = None
            if program is None:
                program = self._program(segment, values)
                cancellation.check()
            return program(values, cancellation)

        return execute

    def _program(self, segment: Segment, values: Sequence[Any]) -> Program:
        def compiled() -> Program:
            pairs = zip(segment.inputs, values, strict=True)
            types = {x: TensorType(x.dtype, value.shape) for x, value in pairs}
            program = segment.backend.compile(segment, Specialiser(types, self._sizes, self._mesh))
            if segment.backend not in (self._host, _REHEARSAL):
                self._recompiles.note(segment, types)
            return program

        key, room = (self._segments[0], *map(_shape, values)), len(self._segments) + 1
        return self._programs.make(key, lambda: Cache(room)).make(segment, compiled)


class _Rehearsal:
    """Checks what the feeds' shapes decide before any segment runs."""

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program:
        types = dict(specialiser.inputs)
        for operation in segment.operations:
            if all(x in types for x in (*operation.inputs, *size_sources(operation))):
                signature = specialiser.signature(
                    operation, tuple(types[x] for x in operation.inputs)
                )
                for x, type_ in zip(operation.outputs, signature.results, strict=True):
                    if type_.is_static:
                        types.setdefault(x, type_)
        return lambda values, cancellation: ()


_REHEARSAL = _Rehearsal()


def _cut(
    operations: list[Operation],
    fetched: set[Operation],
    place: Callable[[Operation | None], Backend],
    watches: Watches,
    blocks: Sequence[Sequence[Operation]],
) -> list[Segment]:
    """Cuts at each change of place, after each size that data decides, and around each block."""
    block_of = {operation: number for number, block in enumerate(blocks) for operation in block}
    segments: list[Segment] = []
    homes: dict[Operation, Backend] = {}
    finished, block = True, None
    for operation in operations:
        op_class = operation.op_class
        if op_class is Const and operation not in fetched:
            continue  # made in each segment that reads it, so that no weight passes between them
        backend = place(operation)
        if op_class.STAYS_WITH_INPUT and operation.device is None:
            backend = homes.get(operation.inputs[0].op, backend)
        homes[operation] = backend
        if finished or backend is not segments[-1].backend or block_of.get(operation) != block:
            block = block_of.get(operation)
            segments.append(Segment(backend, watches, is_repeated=block is not None))
        segments[-1].operations.append(operation)
        finished = _is_sized_by_data(operation)
    return segments or [Segment(place(None))]


def _serves_a_queue(operations: Sequence[Operation]) -> bool:
    return any(op.is_a(Enqueues, FromOutfeed) for op in operations)


def _is_sized_by_data(operation: Operation) -> bool:
    return not has_known_shapes(operation) and not runs_on_device(operation)


def _is_still_held(operation: Operation, written: dict[Output, int]) -> bool:
    """Whether a read can be done again, which spares copying a variable from one segment on."""
    is_read = operation.is_a(ReadVariable)
    return is_read and written.get(operation.inputs[0], -1) < operation.position


def _connect(segments: list[Segment], feeds: list[Output], outputs: list[Output]) -> None:
    fed, symbolic = set(feeds), [x for x in feeds if not x.type.is_static]
    home: dict[Operation, Segment] = {}
    needed: dict[Output, None] = dict.fromkeys(x for x in outputs if x not in fed)
    written: dict[Output, int] = {}  # the position of each variable's latest write
    for segment in segments:
        home |= dict.fromkeys(segment.operations, segment)
        again: dict[Operation, None] = {}
        carried: dict[Output, None] = {}
        for operation in segment.operations:
            sized = operation.spec.symbols
            sources = [x for x in size_sources(operation) if x.op in home] if sized else []
            for x in (*operation.inputs, *sources):
                source = home.get(x.op)
                if source is segment or x in fed:
                    continue
                if source is None or _is_still_held(x.op, written):
                    again[x.op] = None
                else:
                    carried[x] = needed[x] = None
        segment.operations[:0] = again
        # In the order of use, so that blocks which are alike take their inputs alike.
        read = [x for op in segment.operations for x in op.inputs if x in fed or x in carried]
        is_sized = any(operation.spec.symbols for operation in segment.operations)
        segment.inputs = list(dict.fromkeys([*read, *(symbolic if is_sized else ()), *carried]))
        for operation in segment.operations:
            if operation.spec.effects == "writes":
                written.update(
                    (x, operation.position) for x in operation.inputs if x.dtype.referent
                )
    for x in needed:
        home[x.op].outputs.append(x)
