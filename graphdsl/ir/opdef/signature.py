"""What operations share: an op with its attributes (Spec), used at some types (Signature)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from graphdsl._util.interning import InternTable
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.ir.types.sizes.facts import NO_FACTS, Facts
from graphdsl.ir.types.sizes.polynomial import Poly

if TYPE_CHECKING:
    from graphdsl.ir.nodes import Operation, Output
    from graphdsl.ir.opdef.constraints import Fault, Requirement
    from graphdsl.ir.opdef.op import Effects, Op
    from graphdsl.ir.regions import Region
    from graphdsl.ir.types.shapes import TensorType

_LARGEST_SHARED_ARRAY = 64  # bytes


class _UnsharedError(Exception):
    """An attribute that a process-wide cache must not keep alive, such as a weight."""


class Spec:
    """An op class with values for its attributes, and the number of operands in each input.

    Make one with `spec_of`. Specs are compared by identity.
    """

    __slots__ = (
        "__weakref__", "arity", "attrs", "effects", "op_class", "regions", "shared", "sizes",
        "symbols",
    )  # fmt: skip

    def __init__(
        self, op_class: type[Op], attrs: Mapping[str, Any], arity: tuple[int, ...], shared: bool
    ) -> None:
        self.op_class, self.arity, self.shared = op_class, arity, shared
        self.attrs = MappingProxyType(attrs)
        self.sizes: set[Poly] = set()
        """The symbolic sizes in its attributes."""
        map_dims(tuple(attrs.values()), lambda size: self.sizes.add(size.poly))
        self.symbols: set[str] = set()
        """The named sizes whose values it needs: those in its attributes and regions."""
        if self.sizes and not op_class.NAMES_SIZES:
            self.symbols.update(*(size.symbols for size in self.sizes))
        self.regions: Sequence[Region] = tuple(attrs[name] for name in op_class.schema.regions)
        self.effects: Effects = op_class.effects_of(attrs)
        """The op's own effects, together with those inside its regions."""
        for region in self.regions:
            self.symbols |= region.symbols
            if self.effects != "writes" and region.effects != "none":
                self.effects = region.effects

    def is_a(self, *op_classes: type[Op]) -> bool:
        """Whether the op is one of these, or belongs to a family among them."""
        return not self.op_class.KINDS.isdisjoint(op_classes)

    @property
    def needs_state(self) -> bool:
        """Whether it uses state from outside the graph, and so has no meaning without that."""
        return self.op_class.NEEDS_STATE and self.effects != "none"

    def with_sizes(self, value_of: Callable[[Dim], Size]) -> Spec:
        """The spec with another size in place of each one whose value it needs."""
        return self.with_all_sizes(value_of) if self.symbols else self

    def with_all_sizes(self, value_of: Callable[[Dim], Size]) -> Spec:
        attrs = {name: map_dims(value, value_of) for name, value in self.attrs.items()}
        return spec_of(self.op_class, attrs, self.arity)


_specs: InternTable[Spec] = InternTable()


def spec_of(op_class: type[Op], attrs: Mapping[str, Any], arity: tuple[int, ...] = ()) -> Spec:
    """Returns the same Spec for the same arguments, so that its rules need run only once."""
    try:
        key = (op_class, arity, *map(_key, attrs.values()))
    except _UnsharedError:
        return Spec(op_class, attrs, arity, shared=False)
    return _specs.get(key) or _specs.add(key, Spec(op_class, attrs, arity, shared=True))


def _key(value: Any) -> object:
    """Tells apart what `==` does not: 1 from True, 0.0 from -0.0, two ways to write a size."""
    if value is None or value is ... or type(value) in (int, str, DType):
        return (type(value), value)
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, bool | float):
        return repr(value)
    if isinstance(value, Dim):
        return value.poly
    if isinstance(value, slice):
        return (slice, _key((value.start, value.stop, value.step)))
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_SHARED_ARRAY:
        content = tuple(value.flat) if value.dtype == object else (value.tobytes(),)
        if sum(map(len, content)) <= _LARGEST_SHARED_ARRAY:
            return (value.dtype, value.shape, content)
    raise _UnsharedError


def map_dims(value: Any, change: Callable[[Dim], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(map_dims(item, change) for item in value)
    if isinstance(value, slice):
        return slice(*map_dims((value.start, value.stop, value.step), change))
    return change(value) if isinstance(value, Dim) else value


@attrs.frozen(eq=False)
class Body:
    """A plain `Block`, such as a composite's expansion or the live part of a region."""

    parameters: Sequence[Output]
    operations: Sequence[Operation]
    results: Sequence[Output]


@attrs.define(eq=False)
class Signature:
    """A Spec applied to operands of some types, with all that its rules say about that."""

    spec: Spec
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...] = ()
    fault: Fault | None = None
    requirements: tuple[Requirement, ...] = ()
    unnamed: bool = False
    """Whether some result has a size that is new to the graph, and whose value a run finds."""
    facts: Facts = NO_FACTS
    """What its requirements say of the sizes."""
    refined: dict[Facts, tuple[Sequence[TensorType], Facts]] | None = None
    """For what may be known of the operands, the result types and what is known of them."""
    op: Op = attrs.field(init=False)
    """The instance on which rules run. Its inputs are stand-ins, named after their fields."""
    body: Body | None = None
    """A composite's expansion, once it has been built."""

    def operand_sizes(self) -> Iterator[Size]:
        return (size for type_ in self.operands if type_.shape.rank for size in type_.shape)

    def compute(self, operands: Sequence[Array], *regions: Callable[..., Any]) -> Sequence[Array]:
        """Runs the op's reference, which takes a function for each region after its operands."""
        spec = self.spec
        values = self.op.reference(*spec.op_class.schema.grouped(operands, spec.arity), *regions)
        values = values if isinstance(values, tuple | list) else (values,)
        return [np.asarray(v, dtype=object if isinstance(v, bytes) else None) for v in values]
