"""The nodes of a graph: Operation, and Output, one of an operation's results."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import attrs

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir.locations import Location, here, misuse
from graphdsl.ir.operators import Operators
from graphdsl.ir.types.sizes.dims import Condition, Dim
from graphdsl.ir.types.sizes.facts import NO_FACTS, Facts

if TYPE_CHECKING:
    from graphdsl.ir.opdef.op import Op
    from graphdsl.ir.opdef.signature import Signature, Spec
    from graphdsl.ir.scope import Environment, Scope
    from graphdsl.ir.types.dtypes import Array, DType
    from graphdsl.ir.types.shapes import Shape, TensorType

_set_attribute = object.__setattr__


@attrs.frozen(eq=False, repr=False, init=False)
class Operation:
    """One use of an op in a graph, with its inputs and its outputs. It cannot be changed.

    Functions such as `gd.add` make operations. Reach one as `x.op`, or by `Graph.operation`.

    >>> with gd.Graph():
    ...     op = gd.sum(gd.placeholder(gd.float32, ["n", 3]), axis=0).op
    >>> op.type, op.attrs["axis"], op.is_a(gd.ops.Sum)
    ('Sum', (0,), True)
    """

    name: str
    """The full name, which is unique in its graph."""
    signature: Signature
    inputs: tuple[Output, ...]
    result_types: Sequence[TensorType]
    scope: Scope
    location: Location
    position: int
    """Operations that were made later have greater positions."""
    exact: Array | float | None = None
    """The float64 values of a result that is float32 only by default: see `ir/untyped.py`."""
    facts: Facts = NO_FACTS
    """What holds of the sizes once it has run: its requirements and those behind its operands."""
    outputs: tuple[Output, ...] = attrs.field(init=False)

    def __init__(
        self, name: str, signature: Signature, inputs: tuple[Output, ...],
        result_types: Sequence[TensorType], scope: Scope, location: Location, position: int,
        exact: Array | float | None = None, facts: Facts = NO_FACTS,
    ) -> None:  # fmt: skip
        # attrs' own constructor gets past the frozen guard by a call for each field, which makes
        # adding an op a quarter slower. This one lifts the guard once.
        kind = type(self)
        new: Any = self
        _set_attribute(self, "__class__", _Unfrozen)
        new.name, new.signature, new.inputs = name, signature, inputs
        new.result_types, new.scope, new.location = result_types, scope, location
        new.position, new.exact, new.facts = position, exact, facts
        if len(result_types) == 1:
            new.outputs = (Output(self, 0, result_types[0]),)
        else:
            new.outputs = tuple([Output(self, *each) for each in enumerate(result_types)])
        new.__class__ = kind

    def is_a(self, *op_classes: builtins.type[Op]) -> bool:
        """Whether the op is one of these classes, or belongs to a family among them."""
        return not self.signature.spec.op_class.KINDS.isdisjoint(op_classes)

    @property
    def op_class(self) -> builtins.type[Op]:
        """The class that declares the op, as in `gd.ops`."""
        return self.signature.spec.op_class

    @property
    def spec(self) -> Spec:
        """The op's class together with its attributes."""
        return self.signature.spec

    @property
    def type(self) -> str:
        """The op's name in dumps and files, such as "MatMul"."""
        return self.signature.spec.op_class.OP_NAME

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The values of the op's attributes, by name."""
        return self.signature.spec.attrs

    @property
    def named_inputs(self) -> dict[str, Any]:
        """The inputs by the names of their fields: a tensor, a tuple of them, or None if left out.

        >>> with gd.Graph():
        ...     gd.clip(gd.placeholder(gd.float32, name="x"), max=1).op.named_inputs
        {'x': <Placeholder 'x:0' float32[...]>, 'min': None, 'max': <Const 'Const:0' float32[]>}
        """
        schema = self.op_class.schema
        groups = schema.grouped(self.inputs, self.spec.arity)
        return {field.name: group for field, group in zip(schema.inputs, groups, strict=True)}

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The values that `Scope.with_metadata` gave it."""
        return MappingProxyType(dict(self.scope.metadata))

    def copy(self, scope: Scope, /, **changes: Any) -> Operation:
        """Adds an op like this one to `scope`, with other values for some inputs or attributes.

        The copy keeps the source line, the metadata, the device and, in the same graph, the control
        inputs. What `scope` sets is added to those. In another graph, every input must be given.

        >>> with gd.Graph() as graph:
        ...     total = gd.sum(gd.ones((2, 3)), axis=0)
        >>> total.op.copy(graph.scope, axis=1).outputs[0]
        <Sum 'Sum_1:0' float32[2]>
        """
        if not hasattr(scope, "add_copy"):
            raise misuse(f"copy() takes a Scope first, not {scope!r}", self.name)
        return scope.add_copy(self, changes)

    @property
    def env(self) -> Environment:
        """The graph, region or eager environment that the operation belongs to."""
        return self.scope.env

    @property
    def control_inputs(self) -> tuple[Operation, ...]:
        """The operations that must run first, although this one reads none of their outputs."""
        return self.scope.control_dependencies

    @property
    def device(self) -> int | None:
        """The device that `Scope.with_device` chose for it, if any."""
        return self.scope.device

    @property
    def path(self) -> str:
        """The name within its graph or region."""
        return self.name.removeprefix(self.env.scope.names.prefix)

    @property
    def writes_variable(self) -> bool:
        """Whether it may change a variable that it is given, by itself or in a region."""
        spec = self.spec
        if spec.effects != "writes":
            return False
        if spec.regions:  # whose effect may be on something else, such as a queue
            return any(region.writes_variable for region in spec.regions)
        return any(x.dtype.referent for x in self.inputs)

    @property
    def file(self) -> str:
        """The source file in which the op was made, or the graph file that it came from."""
        return self.location.file

    @property
    def line(self) -> int:
        """The line of `file`."""
        return self.location.line

    def __getstate__(self) -> Environment:
        return self.env

    def __setstate__(self, state: Environment) -> None:
        """Leaves the operation to be filled in by its graph: see `ir/snapshots.py`."""

    def __copy__(self) -> Operation:
        return self

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"


class _Unfrozen(Operation):
    """The class of an operation while its constructor runs."""

    __slots__ = ()
    __setattr__, __delattr__ = object.__setattr__, object.__delattr__


class Output(Operators):
    """A tensor: one result of an operation. It has a dtype and a shape, but no value yet.

    It takes NumPy's operators and indexing, each of which adds an op to its graph.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ["n", 3])
    ...     y = x[1:] @ x.T
    >>> y.dtype, y.shape[1]
    (float32, n)
    """

    __slots__ = ("index", "op", "type")

    def __init__(self, op: Operation, index: int, type: TensorType) -> None:
        self.op, self.index, self.type = op, index, type

    @property
    def name(self) -> str:
        """The op's name and the output's index, as in "dense/MatMul:0"."""
        return f"{self.op.name}:{self.index}"

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """Its sizes, each an integer or a symbolic `Dim`."""
        return self.type.shape

    @property
    def rank(self) -> int | None:
        """The number of axes, or None if that is unknown."""
        return self.type.shape.rank

    ndim = rank

    @property
    def size(self) -> int | Dim | None:
        """The number of elements, or None if the rank is unknown."""
        return self.type.shape.size

    @property
    def consumers(self) -> tuple[Operation, ...]:
        """The operations that read it so far, as an input or as a size, each once and in order.

        A branch or a loop that uses it inside counts as one.
        """
        return self.op.env.consumers(self.as_node())

    def as_output(self, scope: Scope | None = None) -> Output:
        """The tensor to use as an operand. A variable gives a read of itself here."""
        return self

    def as_node(self) -> Output:
        """The output to use as a fetch or a feed. A variable gives its handle here."""
        return self

    def as_tensor(self) -> Array:
        """The value, which only an eager output has."""
        reason = "a tensor in a graph has no value until a session runs it"
        raise FailedPreconditionError(here(reason, self.op.name, "fetch it with Session.run"))

    def __repr__(self) -> str:
        return f"<{self.op.type} {self.name!r} {self.type}>"


def label(output: Output) -> str:
    """The short name that dumps and errors use, without `:0`."""
    return output.name if output.index else output.op.name


class SupportsOutput(Protocol):
    """An Output, or the result of `create` for an op that has one."""

    def as_output(self) -> Output: ...


class _ArrayLike(Protocol):
    def __array__(self) -> Any: ...


Operand: TypeAlias = (
    SupportsOutput | Dim | Condition | complex | str | bytes | Sequence[Any] | _ArrayLike
)
