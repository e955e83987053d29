"""Variables: tensors that a session keeps from run to run."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, ClassVar, NoReturn

import numpy as np

from graphdsl.array.casts import astype
from graphdsl.array.indexing import Mode
from graphdsl.array.promotion import wide_call
from graphdsl.array.scatters import added_to_rows, check_rows, with_rows
from graphdsl.array.sharding import shard, sharding_of
from graphdsl.array.sources import constant_array
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.mesh import Mesh, Sharding, ShardingAttr, ShardingLike, check_sharding
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import Const, ImplicitInput, Placeholder
from graphdsl.ir.opdef.constraints import Fault, broadcasts_to, expect, same_type
from graphdsl.ir.opdef.fields import Input, SideInput, default, result
from graphdsl.ir.opdef.op import Effects, Op
from graphdsl.ir.operands import lift, prepare
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import (
    NUMERIC,
    NUMERIC_OR_BOOL,
    Array,
    DTypeLike,
    Family,
)
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Size, product


class Cell:
    """The run-time value of a variable's handle. A write rebinds `value` to a new array."""

    __slots__ = ("claim", "name", "shape", "value")

    def __init__(self, name: str, shape: Shape) -> None:
        self.name, self.shape = name, shape
        self.value: Any = None
        self.claim: Any = None
        """The latest request for the variable's lock."""


class VariableOp(ImplicitInput):
    """The handle of a variable. `initial` is computed only when a session first needs the value."""

    OP_NAME = "Variable"
    HOLDS_VARIABLES = IS_SHARDED = True

    initial: Input
    trainable: bool = True
    sharding: ShardingAttr = default(None)
    handle: Output = result()

    def infer(self) -> TensorType:
        type_ = expect(self.initial, NUMERIC_OR_BOOL)
        if not type_.is_static:
            raise Fault(f"a variable has a static shape, but initial is {type_}")
        check_sharding(self.initial, self.sharding)
        return TensorType(dtypes.REFERENCES[type_.dtype], type_.shape)

    def obstacle_to(self, purpose: str) -> Fault | None:
        reason = "is a variable, which a module cannot keep: use Session.freeze first"
        return Fault(reason) if purpose == "export" else None

    def check_on(self, mesh: Mesh) -> None:
        mesh.check(self.initial, self.sharding or ())


class _Access(Op, family=True):
    """The base of the ops that read or write a variable, and return its value."""

    HOLDS_VARIABLES = True
    EFFECTS: ClassVar[Effects] = "writes"
    ACCEPTS: ClassVar[Family] = NUMERIC_OR_BOOL

    variable: SideInput
    value: Output = result()

    def infer(self) -> TensorType:
        referent = self.variable.dtype.referent
        if referent is None:
            raise Fault(f"variable must be a variable's handle, not {self.variable.type}")
        if referent not in self.ACCEPTS:
            raise Fault(f"the variable must be {self.ACCEPTS.description}, not {referent}")
        type_ = TensorType(referent, self.variable.shape)
        self.check_update(type_)
        return type_

    def check_update(self, held: TensorType) -> None:
        pass

    def flops(self) -> Size:
        return product(*self.variable.shape) if self.EFFECTS == "writes" else 0


class ReadVariable(_Access):
    """The value that a variable has at this point."""

    EFFECTS = "reads"

    def reference(self, variable: Cell) -> Array:
        return np.asarray(variable.value)


class Assign(_Access):
    """Gives a variable a new value of the same type, which is also the result."""

    update: Input

    def check_update(self, held: TensorType) -> None:
        reason = f"a variable of {held} cannot be assigned {self.update.type}"
        same_type(held, self.update.type, reason, "a variable keeps its shape")

    def reference(self, variable: Cell, update: Array) -> Array:
        variable.value = np.array(update)
        return update


class AssignAdd(_Access):
    """Adds to a variable, and gives its new value. `update` broadcasts."""

    ACCEPTS = NUMERIC

    update: Input

    def check_update(self, held: TensorType) -> None:
        if self.update.dtype is not held.dtype:
            raise Fault(
                f"{self.update.type} cannot be added to a variable of {held}", also=(TypeError,)
            )
        broadcasts_to(self.update, held.shape, like=self.variable)

    def reference(self, variable: Cell, update: Array) -> Array:
        variable.value = wide_call(np.add, np.asarray(variable.value), update)
        return np.asarray(variable.value)


class RowWrite(_Access, family=True):
    """The base of the ops that write some rows of a variable."""

    RAISES = (IndexError,)
    ACCEPTS = NUMERIC

    indices: SideInput
    updates: Input
    mode: Mode = "raise"

    def check_update(self, held: TensorType) -> None:
        if self.updates.dtype is not held.dtype:
            raise Fault(
                f"{self.updates.type} cannot update a variable of {held}", also=(TypeError,)
            )
        check_rows(self.variable, self.indices, self.updates)

    def flops(self) -> Size:
        return product(*self.indices.shape, *self.variable.shape[1:])


class AssignScatterAdd(RowWrite):
    """Adds `updates` to the rows `indices` of a variable, in place, and gives its new value."""

    def reference(self, variable: Cell, indices: Array, updates: Array) -> Array:
        variable.value = added_to_rows(np.asarray(variable.value), indices, updates, self.mode)
        return np.asarray(variable.value)


class AssignScatter(RowWrite):
    """Replaces the rows `indices` of a variable in place. For a repeated index, the last wins."""

    def reference(self, variable: Cell, indices: Array, updates: Array) -> Array:
        variable.value = with_rows(np.asarray(variable.value), indices, updates, self.mode)
        return np.asarray(variable.value)


class AssignRows(_Access, family=True):  # a family stays out of the registry, and so out of files
    """An unchecked row write, for the private graphs of embedding tables.

    An index past the end is skipped. The other indices must be distinct.
    """

    indices: SideInput
    rows: Input

    def reference(self, variable: Cell, indices: Array, rows: Array) -> Array:
        new = np.array(variable.value)
        new[indices[indices < len(new)]] = rows[indices < len(new)]
        variable.value = new
        return new


class NoOp(Op):
    """Does nothing. Running it runs its control inputs."""

    def infer(self) -> list[TensorType]:
        return []

    def reference(self) -> list[Array]:
        return []


class Variable(Output):
    """A tensor whose value a session keeps between runs. `gd.variable` makes one.

    Each use as an operand reads the value at that point in the graph, and fetching the variable
    gives its value at the end of the run. A write happens only in a run that fetches it or depends
    on it. `Variable(graph.output(name))` wraps the variable of that name in a loaded graph.
    """

    __slots__ = ("handle",)

    def __init__(self, handle: Output) -> None:
        referent = handle.dtype.referent if isinstance(handle, Output) else None
        if referent is None:
            raise misuse(f"{handle!r} is not a variable's handle", hint="use gd.variable")
        super().__init__(handle.op, 0, TensorType(referent, handle.shape))
        self.handle = handle

    @property
    def trainable(self) -> bool:
        """Whether an optimiser updates the variable by default."""
        return bool(self.op.attrs["trainable"])

    @property
    def sharding(self) -> Sharding | None:
        """How the variable is split over a mesh, or None if no sharding was given."""
        return sharding_of(self.handle)

    def read(self) -> Output:
        """The value at this point in the graph, which later writes do not change."""
        return ReadVariable.create(scope_for([self]), self.handle).value

    def assign(self, value: Operand) -> Output:
        """Adds an op that sets the variable to `value`, and returns the new value.

        `value` must have the variable's dtype and shape. The write happens only in a run that needs
        the result.
        """
        scope = scope_for([self])
        return Assign.create(scope, self.handle, lift(scope, value, self.dtype, "Assign")).value

    def assign_add(self, value: Operand) -> Output:
        """Adds an op that adds `value` to the variable, and returns the new value.

        `value` has the variable's dtype, and broadcasts to its shape. The write happens only in a
        run that needs the result.
        """
        scope = scope_for([self])
        update = lift(scope, value, self.dtype, "AssignAdd")
        return AssignAdd.create(scope, self.handle, update).value

    def scatter_add(self, indices: Operand, updates: Operand, *, mode: Mode = "raise") -> Output:
        """Adds an op that adds `updates` to the rows `indices`, and returns the whole new value.

        `updates` broadcasts to a row for each index, and repeated indices accumulate. With the
        `mode` "raise", a negative index counts from the end, and one out of range fails the run.
        "strict" also refuses negative indices, and "clip" clamps each index to the range. Fetch the
        result's `.op` to run the write without copying the variable out.

        >>> with gd.Graph() as graph:
        ...     counts = gd.variable([0, 0, 0]).scatter_add([2, 0, 2], 1)
        >>> gd.Session(graph, "numpy").run(counts)
        array([1, 0, 2], dtype=int32)
        """
        scope = scope_for([self])
        rows = lift(scope, updates, self.dtype, "AssignScatterAdd")
        return AssignScatterAdd.create(scope, self.handle, indices, rows, mode).value

    def __iadd__(self, other: Operand) -> NoReturn:
        hint = "to change it, run v.assign_add(x); to compute with it, write y = v + x"
        raise misuse("+= and -= would only rebind the Python name", self.op.name, hint)

    __isub__ = __iadd__

    def as_output(self, scope: Scope | None = None) -> Output:
        """Adds a read of the variable, in `scope` if one is given, and returns the value."""
        return ReadVariable.create((scope or scope_for([self])).unnamed, self.handle).value

    def as_node(self) -> Output:
        """The variable's handle, which stands for it in the graph."""
        return self.handle


def variable(
    initial: Operand,
    name: str | None = None,
    trainable: bool = True,
    sharding: ShardingLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Variable:
    """A new `Variable`, whose value each session keeps between runs.

    `initial` is a value, or a tensor of static shape that needs no feed and no write. It is
    converted to `dtype`, and computed when a session first needs it. By default, optimisers update
    only `trainable` variables. On a mesh, `sharding` splits the variable as in `shard`.

    >>> with gd.Graph() as graph:
    ...     step = gd.variable(10, name="counter").assign_add(1)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step), session.run(step)
    (array(11, dtype=int32), array(12, dtype=int32))
    """
    scope = scope_for([initial], name)
    start: Output | Array
    if isinstance(initial, Output | Op):
        with scope.unnamed:
            start = initial.as_output() if dtype is None else astype(initial, dtype)
            start = start if sharding is None else shard(start, sharding)
        ancestors = needed([start], (), False) if isinstance(scope.env, Graph) else []
        for op in ancestors:
            if op.is_a(Placeholder):
                raise validation_error(
                    f"its initial value needs a feed for {op.name!r}", name or "Variable"
                )
            if op.writes_variable:
                reason = f"its initial value needs {op.name!r}, which writes a variable"
                raise validation_error(
                    reason, name or "Variable", "make it outside the control dependency"
                )
    else:
        start = constant_array(initial, dtype, name or "Variable")
    return declare(
        scope, scope.claim("Variable").removeprefix(scope.names.prefix), start, trainable, sharding
    )


def declare(
    scope: Scope,
    path: str,
    initial: Output | Array,
    trainable: bool,
    sharding: ShardingLike | None = None,
) -> Variable:
    """Adds a variable named `path`, which the caller knows to be unused."""
    scope = scope.with_control_dependencies([])
    if not isinstance(initial, Output):
        initial = scope.apply(*prepare(scope, Const(initial)), f"{path}/initial").outputs[0]
    return Variable(
        scope.apply(*prepare(scope, VariableOp(initial, trainable, sharding)), path).outputs[0]
    )


MASTER = "/master"


_COUNT = re.compile(r"([^/]+\.state(?:_[0-9]+)?)/.+/steps")


def stored_as(name: str, stored: Collection[str]) -> str:
    """A variable's name in a checkpoint. Version 1 may have one count of steps for an optimiser."""
    count = _COUNT.fullmatch(name)
    shared = f"{count[1]}/steps" if count else name
    return shared if name not in stored and shared in stored else name


def master_of(v: Variable) -> Variable:
    """The float32 copy of a 16-bit variable, which all of its optimisers share."""
    graph, name = v.op.env, v.op.name + MASTER
    assert isinstance(graph, Graph)
    with graph.lock:
        if name in graph:
            return Variable(graph.output(name))
        zeros = np.broadcast_to(np.float32(0), tuple(map(int, v.shape)))
        return declare(graph.scope, name, zeros, False, v.sharding)
