"""The datasets that apply a function to each element: to change it, or to choose it."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from graphdsl.data.elements import Component, Element, check_components, component
from graphdsl.data.prefetch import Ahead
from graphdsl.data.recipes import (
    DatasetOp,
    Place,
    Read,
    Reads,
    Recipe,
    Stage,
    check_integers,
    outcome,
)
from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.host.items import blames_value
from graphdsl.host.kernels import Runner
from graphdsl.host.op import may_wait
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, require
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.traversal import running
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.random.keys import KEY, digest

Function: TypeAlias = Callable[[Element, RunContext], Element]

_MOST_CALLS = 256  # at once


class _Keyed(Stage):
    """Adds a new random key to each element. A place has the number of keys so far."""

    KIND = "keyed"

    key: int
    _most: int = attrs.field(default=0, init=False)

    def first(self, before: int | None) -> int:
        return self._most if before is None else before

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        elements, halt, source = self.source.read(place.sources[0], count, run)
        keyed = [
            [*element, np.array(digest(f"{self.key} {number}"), np.uint64)]
            for number, element in enumerate(elements, place.own)
        ]
        self._most = max(self._most, used := place.own + len(keyed))
        return keyed, halt, Place(used, (source,))


class _Mapped(Stage):
    """A place has an element whose function was stopped, and is to run again, or else None."""

    KIND = "map"

    function: Function

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        element, source = place.own, place.sources[0]
        if element is None:
            elements, halt, source = self.source.read(source, 1, run)
            if not elements:
                return (), halt, Place(None, (source,))
            element = elements[0]
        found = outcome(self.function, run, element, run.apart())
        if isinstance(found, BaseException):
            return (), found, Place(None if blames_value(found) else element, (source,))
        return [found], None, Place(None, (source,))


class _MappedAhead(Ahead):
    """A map on threads. One whose function waits at a queue has a thread, so that no step does."""

    KIND = "parallel map"

    uses_queue: bool = False

    @property
    def can_rewind(self) -> bool:
        return not self.uses_queue and super().can_rewind

    @property
    def obstacle(self) -> str | None:
        own = f"{self.at.name} uses a queue, whose items no checkpoint holds"
        return own if self.uses_queue else super().obstacle


class _Kept(Stage):
    """Leaves out the elements for which a filter's function gave nothing."""

    KIND = "filter"

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        elements, halt, source = self.source.read(place.sources[0], count, run)
        return list(filter(None, elements)), halt, Place(None, (source,))


class _FunctionInputs(Reads, family=True):
    other_arguments: SideInputs


class _Function(RegionOp, family=True):
    """The base of the ops that call the region `f` on each element and the other arguments.

    With `keyed`, the first of the other arguments is a random key, which is new in each call.
    """

    @property
    def _parts(self) -> "MapDataset":
        return self  # type: ignore[return-value]  # each has these fields, in an order of its own

    @property
    def width(self) -> int:
        return max(len(self._parts.f.parameters) - len(self._parts.other_arguments), 0)

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"f": [*[self._parts.input_dataset] * self.width, *self._parts.other_arguments]}

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        return {"f": [*[None] * self.width, *(x.type for x in self._parts.other_arguments)]}

    def total_flops(self, flops: Sequence[Size]) -> Size:
        return 0

    def check_function(self) -> None:
        op = self._parts
        Reads.check(op)
        RegionOp.check(self)
        others = op.other_arguments
        require(not any(x.dtype.referent for x in others), "f cannot write a variable")
        require(
            not op.keyed or [x.type for x in others[:1]] == [KEY], "it is keyed, but has no key"
        )
        require(bool(op.f.results), "f must give at least one tensor")
        for x in op.f.results:
            require(x.dtype in DATA, f"an element is {DATA.description}, not {x.type}")

    def applied(
        self,
        at: Operation,
        source: Recipe,
        function: Function,
        key: Sequence[Array],
        components: Sequence[Component],
        count: float | None,
        calls: int = 0,
    ) -> Recipe:
        """The recipe that calls `function`. It has `calls` threads, or none if that is 0."""
        f = self._parts.f
        taken = [component(x.dtype, x.shape) for x in f.parameters[: self.width]]
        check_components(
            source.components, [d for d, _ in taken], [s for _, s in taken], "f is given"
        )
        source = _Keyed(at=at, source=source, key=int(key[0])) if key else source
        uses_queue = any(map(may_wait, running(f.live.operations)))
        kind: Callable[..., Recipe] = _Mapped
        if calls or uses_queue:
            kind = functools.partial(
                _MappedAhead, size=calls, workers=calls or 1, uses_queue=uses_queue
            )
        return kind(at=at, source=source, function=function, components=components, count=count)

    def mapped(
        self, at: Operation, source: Recipe, given: Sequence[Array], f: Runner, calls: int = 0
    ) -> Recipe:
        op = self._parts
        key, others = given[: op.keyed], given[op.keyed :]
        components = [component(y.dtype, y.shape) for y in op.f.results]
        count = source.count if op.preserve_cardinality else None
        return self.applied(
            at, source, lambda x, run: f([*x, *others], run), key, components, count, calls
        )


class _MapInputs(_FunctionInputs, family=True):
    f: RegionAttr


class MapDataset(DatasetOp, _MapInputs, _Function):
    """`f(*element, *other_arguments)` for each element, computed when the element is read.

    With `keyed`, the first of the other arguments is a random key, which is new in each call.
    """

    use_inter_op_parallelism: bool = True
    preserve_cardinality: bool = False
    keyed: bool = False

    def check(self) -> None:
        self.check_function()

    def recipe(
        self, run: RunContext, at: Operation, source: Recipe, given: Sequence[Array], f: Runner
    ) -> Recipe:
        return self.mapped(at, source, given, f)


class _ParallelInputs(_FunctionInputs, family=True):
    num_parallel_calls: SideInput
    f: RegionAttr


class ParallelMapDatasetV2(DatasetOp, _ParallelInputs, _Function):
    """`MapDataset` on `num_parallel_calls` threads, or one for each processor if that is -1.

    The elements keep their order.
    """

    preserve_cardinality: bool = False
    keyed: bool = False

    def check(self) -> None:
        self.check_function()
        check_integers(self.num_parallel_calls)

    def recipe(
        self,
        run: RunContext,
        at: Operation,
        source: Recipe,
        given: Sequence[Array],
        num_parallel_calls: Array,
        f: Runner,
    ) -> Recipe:
        calls = int(num_parallel_calls)
        if calls != -1 and not 1 <= calls <= _MOST_CALLS:
            raise ValueFault(f"num_parallel_calls is from 1 to {_MOST_CALLS}, or -1, not {calls}")
        return self.mapped(at, source, given, f, calls if calls > 0 else os.cpu_count() or 1)


class FilterDataset(DatasetOp, _MapInputs, _Function):
    """The elements for which `f(*element, *other_arguments)`, a bool scalar, is true."""

    keyed: bool = False

    def check(self) -> None:
        self.check_function()
        types = [y.type for y in self.f.results]
        is_verdict = len(types) == 1 and types[0].dtype is dtypes.bool_ and not types[0].shape.rank
        require(is_verdict, f"a filter's function must give one bool scalar, not {types}")

    def recipe(
        self, run: RunContext, at: Operation, source: Recipe, given: Sequence[Array], f: Runner
    ) -> Recipe:
        key, others, width = given[: self.keyed], given[self.keyed :], self.width

        def chosen(element: Element, run: RunContext) -> Element:
            (verdict,) = f([*element, *others], run)
            if verdict.ndim:
                reason = f"its function gave shape {list(verdict.shape)}, not a scalar"
                raise InvalidArgumentError([at.location.diagnostic(at.name, reason)])
            return element[:width] if verdict else ()

        made = self.applied(at, source, chosen, key, source.components, None)
        return _Kept(at=at, source=made)
