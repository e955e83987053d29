"""The ways to go through a graph: forwards over a block, back to what is needed, into regions.

None of them recurses over a graph's depth, and each is linear in what it reaches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ImplicitInput, Source
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import symbols_in

if TYPE_CHECKING:
    from graphdsl.ir.regions import Region

T = TypeVar("T")


class Block(Protocol):
    """Operations in an order in which they can run, from some parameters to some results.

    A graph, a region, a composite's expansion, a plan and each of its segments are all blocks.
    """

    @property
    def parameters(self) -> Sequence[Output]: ...
    @property
    def operations(self) -> Sequence[Operation]: ...
    @property
    def results(self) -> Sequence[Output]: ...


Bodies: TypeAlias = Mapping["Region", Block]
"""For some regions, the block that a run executes in place of the region's own live operations."""


def walk(
    block: Block,
    arguments: Iterable[T],
    visit: Callable[[Operation, list[T]], Sequence[T]],
    drop_after: Mapping[Operation, Sequence[Output]] | None = None,
) -> list[T]:
    """Takes a value for each parameter through the block, and returns one for each result.

    `visit` is given each operation with its operands' values, and returns those of its outputs. A
    value may be anything: an array, a type, a name in StableHLO. An output that is a parameter
    keeps its argument. `drop_after`, from `last_uses`, frees each value as soon as it can.
    """
    values = dict(zip(block.parameters, arguments, strict=True))
    for operation in block.operations:
        outputs = operation.outputs
        if not operation.inputs and operation.is_a(Source):
            continue  # a placeholder or a parameter, which has its argument already
        made = visit(operation, [values[x] for x in operation.inputs])
        for x in outputs:
            values.setdefault(x, made[x.index])
        if drop_after:
            for x in drop_after.get(operation, ()):
                del values[x]
    return [values[x] for x in block.results]


def last_uses(
    operations: Iterable[Operation], kept: Iterable[Output] = ()
) -> dict[Operation, list[Output]]:
    """For each operation, the tensors that no later one reads, apart from those in `kept`."""
    last = {x: op for op in operations for x in op.outputs + op.inputs}
    for x in kept:
        last.pop(x, None)
    found: dict[Operation, list[Output]] = {}
    for x, operation in last.items():
        found.setdefault(operation, []).append(x)
    return found


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that any number of steps lead to."""
    found = set(starts)
    pending = list(found)
    while pending:
        pending += (new := set(neighbours(pending.pop())) - found)
        found |= new
    return found


def predecessors(operation: Operation) -> list[Operation]:
    """The ops behind its inputs and its size tensors, and then its control inputs."""
    tensors = (*operation.inputs, *operation.env.size_tensors(operation))
    return [*(x.op for x in tensors), *operation.control_inputs]


def sinks(block: Block) -> list[Operation]:
    """The operations that are no other's predecessor."""
    operations = block.operations
    used = {each for op in operations for each in predecessors(op)}
    return [op for op in operations if op not in used]


def declared_symbols(outputs: Iterable[Output]) -> set[str]:
    """The names in the shapes of some tensors."""
    return symbols_of_types(x.type for x in outputs)


def symbols_of_types(types: Iterable[TensorType]) -> set[str]:
    return {name for t in types if t.shape.rank for size in t.shape for name in symbols_in(size)}


def size_sources(operation: Operation, given: Collection[str] = ()) -> list[Output]:
    """The outputs that give their values to sizes in the op's attributes, where no feed does."""
    names = (name for name in operation.spec.symbols if name not in given)
    found = (operation.env.source_of(name) for name in sorted(names))
    return [output for output in found if output is not None]


def needed(
    fetches: Iterable[Output | Operation],
    feeds: Collection[Output],
    initial_values: bool = True,
    size_tensors: bool = False,
) -> list[Operation]:
    """The operations that the fetches need, given the feeds, in order.

    Without `initial_values`, it stops at variables, as a run does. With `size_tensors`, it takes in
    the tensors whose values are in attributes already, as an edit must to infer those again.
    """
    fed, given = set(feeds), declared_symbols(feeds)

    def is_fed(operation: Operation) -> bool:
        return bool(operation.outputs) and fed.issuperset(operation.outputs)

    pending = [x.op for x in fetches if isinstance(x, Output) and x not in fed]
    pending += [op for op in fetches if isinstance(op, Operation) and not is_fed(op)]
    found = set()
    while pending:
        operation = pending.pop()
        if operation in found:
            continue
        found.add(operation)
        spec = operation.signature.spec
        if not initial_values and spec.effects == "reads" and spec.is_a(ImplicitInput):
            continue
        for x in operation.inputs:
            if x not in fed:
                pending.append(x.op)
        if operation.scope.control_dependencies:
            pending += [each for each in operation.control_inputs if not is_fed(each)]
        if spec.symbols:
            pending += [x.op for x in size_sources(operation, given) if x not in fed]
        if size_tensors and (env := operation.scope.env).attrs_as_written:
            pending += [x.op for x in env.size_tensors(operation) if x not in fed]
    return sorted(found, key=operator.attrgetter("position"))


def nested(
    operations: Iterable[Operation], body_of: Callable[[Region], Block] = lambda region: region
) -> Iterator[Operation]:
    """The operations, each after those in its regions. A region that is shared comes once.

    `body_of` says which of a region's operations count, by default all.
    """
    seen: set[Region] = set()

    def descend(some: Iterable[Operation]) -> Iterator[Operation]:
        for operation in some:
            for region in operation.signature.spec.regions:
                if region not in seen:
                    seen.add(region)
                    yield from descend(body_of(region).operations)
            yield operation

    return descend(operations)


def running(operations: Iterable[Operation], bodies: Bodies | None = None) -> Iterator[Operation]:
    """The operations, and all that their regions may run. `bodies` replaces some regions' ops."""
    return nested(operations, lambda region: (bodies or {}).get(region, region.live))
