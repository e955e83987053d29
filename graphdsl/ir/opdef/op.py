"""Op, the base of the one class that declares each op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

from graphdsl.ir.locations import misuse
from graphdsl.ir.names import checked
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.fields import Schema, define_fields, result

if TYPE_CHECKING:
    from graphdsl.ir.mesh import Mesh
    from graphdsl.ir.opdef.batches import Batch
    from graphdsl.ir.opdef.constraints import Fault
    from graphdsl.ir.opdef.samples import Gen
    from graphdsl.ir.scope import Environment, Scope
    from graphdsl.ir.types.dtypes import Array
    from graphdsl.ir.types.shapes import TensorType
    from graphdsl.ir.types.sizes.dims import Size

P = ParamSpec("P")
T = TypeVar("T")
Effects: TypeAlias = Literal["none", "reads", "writes"]

registry: dict[str, type[Op]] = {}
"""Every op class by its OP_NAME. A user's op never displaces one of ours."""


class _OfTheOutput:
    """A descriptor for a property of an op's only output. A field of the same name hides it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op | None, owner: type) -> Any:
        return self if op is None else getattr(op.as_output(), self.name)


@dataclass_transform(eq_default=False, field_specifiers=(result,))
class Op:
    """The base class of ops. Fields are inputs, attributes and outputs, and methods are rules.

    Every op defines `reference`, and `sample` for property tests. A primitive adds `infer`; a
    composite adds `expand`, from which its types follow. A base class for several ops passes
    `family=True`. An op with one output has that output's `shape`, `dtype`, `rank` and `size`.
    docs/new-ops.md describes the parts.

    >>> class Double(gd.extend.Op):
    ...     x: gd.extend.Input
    ...     y: gd.Output = gd.extend.result()
    ...
    ...     def expand(self, scope):
    ...         return self.x + self.x
    ...
    ...     def reference(self, x):
    ...         return 2 * x
    >>> graph = gd.Graph()
    >>> gd.Session(graph, "numpy").run(Double.create(graph.scope, [1, 2]).y)
    array([2, 4], dtype=int32)
    """

    OP_NAME: ClassVar[str]
    SIZED_BY_DATA: ClassVar[bool] = False
    """Whether the inputs' values, not only their types, decide the size of a result."""
    EFFECTS: ClassVar[Effects] = "none"
    """Whether the op reads or changes something outside the graph. Edits leave such ops alone."""
    HOLDS_VARIABLES: ClassVar[bool] = False
    """Whether the op may take or give a variable's handle."""
    STAYS_WITH_INPUT: ClassVar[bool] = False
    """Whether the op runs where its one input was made, be that the host or a device."""
    IS_ELEMENTWISE: ClassVar[bool] = False
    """Whether each element of its result follows from the same element of each operand."""
    BROADCASTS: ClassVar[bool] = False
    """Whether it works on the same last axes of each operand, and broadcasts over those before.
    `vmap` then needs no rule."""
    IS_COMMUTATIVE: ClassVar[bool] = False
    """Whether its two operands may change places, so that a pattern matches either way round."""
    IS_IDENTITY: ClassVar[bool] = False
    """Whether each of its results is the operand in the same place."""
    MOVED_INPUTS: ClassVar[tuple[str, ...]] = ()
    """The inputs whose elements a primitive only moves, so that sizes among them stay known."""
    SHAPE_INPUTS: ClassVar[tuple[str, ...]] = ()
    """The inputs that it reads only for their shapes."""
    READS_ONLY_SHAPES: ClassVar[bool] = False
    """Whether its result follows from the shapes of its operands, whatever their elements."""
    NAMES_SIZES: ClassVar[bool] = False
    """Whether the op gives the names in its attributes their values, instead of needing them."""
    HAS_WIDE_VJP: ClassVar[bool] = True
    """Whether a built-in op is differentiated in float32 when its operands are bfloat16. Matrix
    products are not: bfloat16 has float32's range, they sum in float32, and it is far faster."""
    NEEDS_STATE: ClassVar[bool] = False
    """Whether its effects are on state that is kept between runs, such as a queue."""
    IS_SHARDED: ClassVar[bool] = False
    """Whether its attribute `sharding` says how its result is split over a mesh."""
    RAISES: ClassVar[tuple[type[Exception], ...]] = ()
    """Python's classes that all of its errors also belong to, as IndexError for indexing."""
    IS_FAMILY: ClassVar[bool]
    KINDS: ClassVar[frozenset[type]]
    """The class itself and the families that it belongs to, which `is_a` looks in."""
    schema: ClassVar[Schema]

    op: Operation
    shape: Any = _OfTheOutput()
    dtype: Any = _OfTheOutput()
    rank: Any = _OfTheOutput()
    size: Any = _OfTheOutput()

    def __init_subclass__(cls, family: bool = False) -> None:
        cls.OP_NAME = vars(cls).get("OP_NAME", cls.__name__)
        cls.schema = define_fields(cls)
        cls.IS_FAMILY = family
        cls.KINDS = frozenset([cls, *(base for base in cls.__mro__ if vars(base).get("IS_FAMILY"))])
        for name in cls.schema.fields:
            if name in _RESERVED and not isinstance(vars(Op).get(name), _OfTheOutput):
                raise misuse(f"a field cannot be called {name!r}, which every op has", cls.OP_NAME)
        if family:
            return
        checked(cls.OP_NAME.lstrip("_"))
        if not (cls.defines("infer") or cls.defines("expand")) or not cls.defines("reference"):
            raise misuse("an op needs reference(), and either infer() or expand()", cls.OP_NAME)
        if cls.OP_NAME not in registry or not registry[cls.OP_NAME].is_builtin():
            registry[cls.OP_NAME] = cls

    @classmethod
    def create(cls: Callable[P, T], scope: Scope, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Adds this op to `scope`, and returns it with its inputs and outputs as attributes.

        The other arguments are the class's inputs and attributes, in the order of its fields. A
        plain value for an input becomes a constant.
        """
        if not hasattr(scope, "with_sub_scope"):
            reason = f"create() takes a Scope first, not {scope!r}"
            raise misuse(reason, cls.__name__, "pass graph.scope or gd.current_scope()")
        op: Any = unchecked(cls, args, kwargs)
        created: T = op.wrap(scope.add(op))
        return created

    @classmethod
    def wrap(cls, operation: Operation) -> Self:
        """An existing operation, with its inputs, attributes and outputs by name."""
        spec, schema = operation.spec, cls.schema
        if spec.op_class is not cls:
            raise misuse(f"this is a {operation.type}, not a {cls.OP_NAME}", operation.name)
        op = cls.__new__(cls)
        fields = vars(op)
        fields.update(spec.attrs, op=operation)
        for field, operand in zip(
            schema.inputs, schema.grouped(operation.inputs, spec.arity), strict=True
        ):
            fields[field.name] = operand
        for index, field in enumerate(schema.outputs if operation.outputs else ()):
            single = field.annotation is Output
            fields[field.name] = operation.outputs[index] if single else operation.outputs[index:]
        return op

    @classmethod
    @functools.cache
    def defines(cls, rule: str) -> bool:
        """Whether the class overrides the method named `rule`."""
        return inspect.getattr_static(cls, rule) is not vars(Op)[rule]

    @classmethod
    def is_builtin(cls) -> bool:
        """Whether the class is part of graphdsl."""
        return cls.__module__.startswith("graphdsl.")

    @classmethod
    def effects_of(cls, attrs: Mapping[str, Any]) -> Effects:
        """The effects of the op with these attributes, which by default are `EFFECTS`."""
        return cls.EFFECTS

    @classmethod
    def attrs_for_replay(cls, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The attributes with which a gradient runs the op again, without repeating an effect."""
        return attrs

    def obstacle_to(self, purpose: Literal["export", "freeze"]) -> Fault | None:
        """Why the op cannot be in an exported module or in a frozen graph, if it cannot."""
        return None

    def aliases_input(self) -> bool:
        """Whether fetching its result may give the very array that was fed for its input."""
        return False

    def checks_values(self) -> bool:
        """Override this to say that a run may fail on its operands' values, as on a bad index.

        A rewrite then does not drop it. A composite has the checks of its expansion.
        """
        return False

    def rank_of_axes(self) -> int | None:
        """The rank that a negative `axis` attribute counts back from, if that is known."""
        return self.op.inputs[0].rank if self.is_builtin() and self.op.inputs else None

    def result_size(self, *args: Any) -> float | None:
        """For an op sized by data with no bound: about how many elements `reference` would give."""
        return None

    def check(self) -> None:
        """Override this to raise Fault for bad operands or attributes, in this op's own terms.

        It runs before `infer` or `expand`, so a composite's error need not come from an inner op.
        """

    def check_on(self, mesh: Mesh) -> None:
        """Raises Fault if the op's sharding does not fit `mesh`."""

    def infer(self) -> TensorType | Sequence[TensorType]:
        """Override this to return each output's TensorType, from the inputs and attributes.

        Sizes may be symbolic. Raise Fault for operands that can never be valid, and state
        conditions on sizes with `require` or `same_size`.
        """
        raise NotImplementedError

    def expand(self, scope: Scope) -> Output | Sequence[Output]:
        """Override this to build the outputs from other ops in `scope`, and return them.

        The code may branch on dtypes, ranks and attributes, but not on a symbolic size.
        """
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Override this to compute the outputs with NumPy, from one argument for each input.

        It defines what the op means: the "numpy" backend runs it, and tests compare against it.
        """
        raise NotImplementedError

    def on_sizes(self, *args: Any) -> Any:
        """Does what `reference` does, on arrays of objects: integers, Dims, and None for unknown.

        A tensor that is computed from shapes can then serve as an exact size.
        """
        return NotImplemented

    def vjp(self, *args: Any, **kwargs: Any) -> Any:
        """Override this as `vjp(self, scope, *gradients)` to give the op a gradient rule.

        It takes a gradient for each output, and returns a gradient or None for each input. A
        gradient may have the shape that its input was broadcast to. A composite that has no such
        rule is differentiated through its expansion.
        """
        return NotImplemented

    def vmap(self, batch: Batch) -> Any:
        """Override this to compute the outputs of many examples at once, along a new first axis.

        Without this rule or `BROADCASTS`, a composite is mapped through its expansion, and a
        primitive by a loop.
        """
        return NotImplemented

    def flops(self) -> Size:
        """The number of arithmetic operations. A composite's count follows from its expansion."""
        return 0

    @classmethod
    def sample(cls, g: Gen) -> Self:
        """Override this to return a valid instance, with operands from `g`, for property tests."""
        raise NotImplementedError

    @property
    def env(self) -> Environment:
        """The graph, region or eager environment that holds the op."""
        return self.op.env

    def as_output(self) -> Output:
        """The op's only output. Raises MisuseError if it has none or several."""
        if len(self.op.outputs) != 1:
            names = ", ".join(f".{field.name}" for field in self.schema.outputs)
            reason = f"{self.OP_NAME} has {len(self.op.outputs)} outputs, where one is needed"
            raise misuse(reason, self.op.name, names and f"choose from {names}")
        return self.op.outputs[0]

    def as_tensor(self) -> Array:
        """The value of the op's only output in eager mode, as a read-only NumPy array.

        In a graph it raises FailedPreconditionError, since only a session's run gives values.
        """
        return self.as_output().as_tensor()

    def __eq__(self, other: object) -> bool:
        return self.op is other.op if isinstance(other, Op) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.op)

    def __repr__(self) -> str:
        return repr(vars(self).get("op") or f"<{self.OP_NAME}, not yet in a graph>")


def unchecked(op_class: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """An instance that only holds its arguments. Wrong or missing ones raise MisuseError."""
    try:
        return op_class(*args, **kwargs)
    except TypeError:
        declared: Any = op_class
        try:
            declared.schema.call.bind(*args, **kwargs)
        except TypeError as error:
            raise misuse(str(error), declared.OP_NAME, f"it takes {declared.schema.call}") from None
        raise


_RESERVED = frozenset([*dir(Op), "op", "schema", "OP_NAME", "IS_FAMILY", "KINDS"])
