"""The nodes of a graph: Operation, and Output, one of an operation's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir.locations import Site, here
from graphdsl.ir.operators import Operators
from graphdsl.ir.types.sizes.dims import Condition, Dim

if TYPE_CHECKING:
    from graphdsl.ir.opdef.signature import Signature
    from graphdsl.ir.scope import Environment, Scope
    from graphdsl.ir.types.dtypes import Array, DType
    from graphdsl.ir.types.shapes import Shape, TensorType


class Operation:
    """One use of an op, with its inputs and its results. It never changes once made."""

    __slots__ = (
        "env",
        "exact",
        "inputs",
        "name",
        "outputs",
        "position",
        "scope",
        "signature",
        "site",
    )

    name: str
    env: Environment
    inputs: tuple[Output, ...]
    outputs: tuple[Output, ...]
    position: int
    scope: Scope
    signature: Signature
    site: Site

    def __init__(self) -> None:
        self.exact: Array | float | None = None
        """The float64 values of a result that is float32 only by default: see `ir/untyped.py`."""

    @property
    def type(self) -> str:
        return self.signature.spec.op_class.OP_NAME

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.signature.spec.attrs

    @property
    def control_inputs(self) -> tuple[Operation, ...]:
        return self.scope.control_dependencies

    @property
    def device(self) -> int | None:
        return self.scope.device

    @property
    def path(self) -> str:
        """The name within its graph or region."""
        return self.name.removeprefix(self.env.scope.names.prefix)

    @property
    def file(self) -> str:
        return self.site.file

    @property
    def line(self) -> int:
        return self.site.line

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"


class Output(Operators):
    """A tensor: one result of an operation."""

    __slots__ = ("index", "op", "type")

    def __init__(self, op: Operation, index: int, type: TensorType) -> None:
        self.op, self.index, self.type = op, index, type

    @property
    def name(self) -> str:
        return f"{self.op.name}:{self.index}"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int | None:
        return self.type.shape.rank

    ndim = rank

    @property
    def size(self) -> int | Dim | None:
        return self.type.shape.size

    def as_output(self, scope: Scope | None = None) -> Output:
        """The tensor that this is as an operand."""
        return self

    def as_node(self) -> Output:
        """The output that this is as a fetch or a feed."""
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
    SupportsOutput | Dim | Condition | float | str | bytes | Sequence[Any] | _ArrayLike
)
