"""Recipe, the value of a dataset in a run; Place, a point in it; and the base of their ops.

A place is plain data that is never changed: reading gives a new one. So an iterator moves by one
assignment, can go back to an earlier place, and can be written to a checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, dataclass_transform

import attrs

from graphdsl.data.elements import Component, Elements, check_components, listed
from graphdsl.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from graphdsl.host.context import RunContext
from graphdsl.host.items import Halt, blames_value
from graphdsl.host.op import HostOp, Opaque, unboxed
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect, handles, scalars
from graphdsl.ir.opdef.fields import DTypeAttr, ShapeAttr, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.reference import NO_MEMORY
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import INTEGER, Array
from graphdsl.ir.types.shapes import TensorType

T = TypeVar("T")

_LONGEST_CHAIN = 64  # a recipe calls the one before it, so Python's stack limits this
_MOST_STEPS = 4096  # with `zip`, a dataset that is read twice counts twice
AT_ONCE = 4096
"""The most elements that a step reads before it lets the run see whether it should stop."""


class Place(NamedTuple):
    """A point in one pass over a dataset."""

    own: Any = None
    """Numbers, arrays and blocks, in tuples."""
    sources: tuple[Place, ...] = ()
    live: Any = None
    """What can be made again from the rest, such as a thread that reads ahead."""


Read: TypeAlias = tuple[Elements, Halt, Place]


def detached(place: Place) -> Place:
    return Place(place.own, tuple(map(detached, place.sources)))


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(attrs.field,))
class _Record:
    def __init_subclass__(cls) -> None:
        attrs.define(cls, eq=False, repr=False, kw_only=True, slots=False)


class Recipe(_Record, Opaque):
    """The run-time value of a dataset: its elements' types, and how to read from a place in it."""

    DTYPE = dtypes.variant
    KIND: ClassVar[str]
    """Its name in checkpoints."""

    at: Operation
    components: Sequence[Component]
    count: float | None
    """The number of elements if none fails, which may be infinite, or None if it is unknown."""
    sources: Sequence[Recipe] = ()
    operands: Sequence[Any] = attrs.field(default=(), init=False)
    """What its op's kernel was given, with a Recipe for each dataset."""
    depth: int = attrs.field(default=0, init=False)
    steps: int = attrs.field(default=1, init=False)

    def first(self, before: Any) -> Any:
        """The `own` of a new pass. `before` is that at the end of the last pass, or None."""
        return None

    def start(self, before: Place | None = None) -> Place:
        """The start of a pass. It may depend on where the last one ended, as a shuffle's does."""
        earlier = before.sources if before else [None] * len(self.sources)
        places = (source.start(each) for source, each in zip(self.sources, earlier, strict=True))
        return Place(self.first(before and before.own), tuple(places))

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        """Up to `count` elements, what halted it if there are fewer, and the place after those.

        An element that fails is a halt, and the new place is past it. With no halt it may still
        give fewer elements, or none, so that the caller keeps its progress.
        """
        raise NotImplementedError

    def skip(self, place: Place, count: int, run: RunContext) -> tuple[int, Halt, Place]:
        """Reads and discards up to `count` elements, failed ones included, and counts them."""
        elements, halt, place = self.read(place, min(count, AT_ONCE), run)
        has_failed = blames_value(halt)
        return len(elements) + has_failed, None if has_failed else halt, place

    def detached(self, place: Place) -> Place:
        return detached(place)

    @property
    def can_rewind(self) -> bool:
        return all(source.can_rewind for source in self.sources)

    @property
    def obstacle(self) -> str | None:
        """Why a pass cannot go on in another process, if it cannot."""
        return next(filter(None, (source.obstacle for source in self.sources)), None)

    @property
    def traits(self) -> tuple[Any, ...]:
        """What another dataset must share with it, to go on from one of its places."""
        return listed(self.components), None if self.sources else str(self.count)

    def fault(self, reason: str, cause: BaseException | None = None) -> InvalidArgumentError:
        """The error for an element that fails."""
        error = InvalidArgumentError([self.at.location.diagnostic(self.at.name, reason)])
        error.__cause__ = cause
        return error

    def __repr__(self) -> str:
        return f"<dataset of {listed(self.components)}>"


class Stage(Recipe):
    """A recipe that reads one other. By default its elements are like that one's, and as many."""

    source: Recipe
    components: Sequence[Component] = attrs.Factory(lambda s: s.source.components, takes_self=True)
    count: float | None = attrs.Factory(lambda self: self.source.count, takes_self=True)
    sources: Sequence[Recipe] = attrs.Factory(lambda self: [self.source], takes_self=True)


def outcome(function: Callable[..., T], run: RunContext, *arguments: Any) -> T | BaseException:
    """What a function that calls the user's code returns or raises. Ctrl-C may cut it short."""
    try:
        run.check_now()
        return run.interruptibly(function, *arguments)
    except MemoryError:
        return ResourceExhaustedError(here(NO_MEMORY, "the next element"))
    except BaseException as error:
        return CancelledError(here("the run was interrupted")) if run.is_interrupted() else error


class DatasetOp(HostOp, family=True):
    """The base of the ops that return a dataset.

    `output_types` and `output_shapes` are optional, since they follow from the inputs. If given,
    they are checked.
    """

    output_types: Sequence[DTypeAttr] = ()
    output_shapes: Sequence[ShapeAttr] = ()
    metadata: str = ""
    handle: Output = result()

    def infer(self) -> TensorType:
        return TensorType(dtypes.variant, ())

    @property
    def datasets(self) -> int:
        """How many of its first inputs are datasets."""
        return isinstance(self, Reads)

    def recipe(self, run: RunContext, at: Operation, /, *args: Any, **kwargs: Any) -> Recipe:
        """Builds the dataset from the inputs' values. An input dataset arrives as a Recipe."""
        raise NotImplementedError

    def kernel(self, run: RunContext, at: Operation, *given: Any) -> Sequence[Array]:
        flat = [x for each in given for x in (each if isinstance(each, tuple) else [each])]
        values = [_own(flat[i], x, i < self.datasets) for i, x in enumerate(at.inputs)]
        return [self.built(run, at, [*values, *flat[len(values) :]]).boxed()]

    def built(self, run: RunContext, at: Operation, operands: Sequence[Any]) -> Recipe:
        """The dataset for a value of each input, followed by a function for each region."""
        count = len(at.inputs)
        made = self.recipe(
            run, at, *self.schema.grouped(operands[:count], at.spec.arity), *operands[count:]
        )
        check_components(
            made.components, self.op.attrs["output_types"], self.output_shapes, "its elements are"
        )
        inputs = [each for each in operands if isinstance(each, Recipe)]
        made.operands, made.steps = operands, 1 + sum(each.steps for each in inputs)
        made.depth = max((each.depth + 1 for each in inputs), default=0)
        if made.depth > _LONGEST_CHAIN:
            raise ValueFault(f"a pipeline has at most {_LONGEST_CHAIN} steps after its source")
        if made.steps > _MOST_STEPS:
            raise ValueFault(f"a pipeline has at most {_MOST_STEPS} steps in all its branches")
        return made


def _own(value: Array, x: Output, is_dataset: bool) -> Any:
    """An input's value to keep. A feed's owner may change it later, but a constant stays."""
    if is_dataset:
        return dataset_in(value)
    return value if value is x.op.attrs.get("value") else value.copy()


def dataset_in(box: Array) -> Recipe:
    return unboxed(box, Recipe, "a dataset")


def check_integers(*operands: Output) -> None:
    scalars(*operands)
    for x in operands:
        expect(x, INTEGER)


class Reads(Op, family=True):
    """An op whose first input is a dataset."""

    input_dataset: SideInput

    def check(self) -> None:
        handles(dtypes.variant, self.input_dataset)
