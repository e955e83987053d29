"""Variables: tensors that a session keeps from run to run."""

from __future__ import annotations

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
from graphdsl.ir.types.dtypes import NUMBER, NUMBER_OR_BOOL, Array, DTypeLike, Family
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Size, product


class Cell:
    """What a variable's handle is in a run. A write replaces `value`, and never changes it."""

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
        type_ = expect(self.initial, NUMBER_OR_BOOL)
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
    HOLDS_VARIABLES = True
    EFFECTS: ClassVar[Effects] = "writes"
    ACCEPTS: ClassVar[Family] = NUMBER_OR_BOOL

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

    ACCEPTS = NUMBER

    update: Input

    def check_update(self, held: TensorType) -> None:
        if self.update.dtype is not held.dtype:
            raise Fault(f"{self.update.type} cannot be added to a variable of {held}")
        broadcasts_to(self.update, held.shape, like=self.variable)

    def reference(self, variable: Cell, update: Array) -> Array:
        variable.value = wide_call(np.add, np.asarray(variable.value), update)
        return np.asarray(variable.value)


class RowWrite(_Access, family=True):
    ACCEPTS = NUMBER

    indices: SideInput
    updates: Input
    mode: Mode = "raise"

    def check_update(self, held: TensorType) -> None:
        if self.updates.dtype is not held.dtype:
            raise Fault(f"{self.updates.type} cannot update a variable of {held}")
        check_rows(self.variable, self.indices, self.updates)

    def flops(self) -> Size:
        return product(*self.indices.shape, *self.variable.shape[1:])


class AssignScatterAdd(RowWrite):
    """Adds `updates` to the rows `indices` of a variable, in place, and gives its new value."""

    def reference(self, variable: Cell, indices: Array, updates: Array) -> Array:
        variable.value = added_to_rows(np.asarray(variable.value), indices, updates, self.mode)
        return np.asarray(variable.value)


class AssignScatter(RowWrite):
    """Replaces the rows `indices` of a variable, in place. Where one repeats, the last wins."""

    def reference(self, variable: Cell, indices: Array, updates: Array) -> Array:
        variable.value = with_rows(np.asarray(variable.value), indices, updates, self.mode)
        return np.asarray(variable.value)


class AssignRows(_Access, family=True):  # a family stays out of the registry, and so out of files
    """For graphdsl's own graphs. It skips an index past the end, and needs the others distinct."""

    indices: SideInput
    rows: Input

    def reference(self, variable: Cell, indices: Array, rows: Array) -> Array:
        new = np.array(variable.value)
        new[indices[indices < len(new)]] = rows[indices < len(new)]
        variable.value = new
        return new


class NoOp(Op):
    """Does nothing, but for having its control inputs run."""

    def infer(self) -> list[TensorType]:
        return []

    def reference(self) -> list[Array]:
        return []


class Variable(Output):
    """An operand that is read wherever it is used. `gd.variable` makes one.

    `Variable(graph.output(name))` gives the one that a loaded graph has under that name.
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
        return bool(self.op.attrs["trainable"])

    @property
    def sharding(self) -> Sharding | None:
        return sharding_of(self.handle)

    def read(self) -> Output:
        """The value at this point in the graph, which later writes do not change."""
        return ReadVariable.create(scope_for([self]), self.handle).value

    def assign(self, value: Operand) -> Output:
        scope = scope_for([self])
        return Assign.create(scope, self.handle, lift(scope, value, self.dtype, "Assign")).value

    def assign_add(self, value: Operand) -> Output:
        scope = scope_for([self])
        update = lift(scope, value, self.dtype, "AssignAdd")
        return AssignAdd.create(scope, self.handle, update).value

    def scatter_add(self, indices: Operand, updates: Operand, *, mode: Mode = "raise") -> Output:
        scope = scope_for([self])
        rows = lift(scope, updates, self.dtype, "AssignScatterAdd")
        return AssignScatterAdd.create(scope, self.handle, indices, rows, mode).value

    def __iadd__(self, other: Operand) -> NoReturn:
        hint = "to change it, run v.assign_add(x); to compute with it, write y = v + x"
        raise misuse("+= and -= would only rebind the Python name", self.op.name, hint)

    __isub__ = __iadd__

    def as_output(self, scope: Scope | None = None) -> Output:
        return ReadVariable.create((scope or scope_for([self])).unnamed, self.handle).value

    def as_node(self) -> Output:
        return self.handle


def variable(
    initial: Operand,
    name: str | None = None,
    trainable: bool = True,
    sharding: ShardingLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Variable:
    """A variable that starts as `initial`: a value, or a tensor that needs no feed.

    On a mesh it is split as `sharding` says, which is read as in `shard`.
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
    """A variable under a name that is known to be free."""
    scope = scope.with_control_dependencies([])
    if not isinstance(initial, Output):
        initial = scope.apply(*prepare(scope, Const(initial)), f"{path}/initial").outputs[0]
    return Variable(
        scope.apply(*prepare(scope, VariableOp(initial, trainable, sharding)), path).outputs[0]
    )


MASTER = "/master"


def master_of(v: Variable) -> Variable:
    """The float32 copy of a 16-bit variable, which all of its optimisers share."""
    graph, name = v.op.env, v.op.name + MASTER
    assert isinstance(graph, Graph)
    with graph.lock:
        if name in graph:
            return Variable(graph.output(name))
        zeros = np.broadcast_to(np.float32(0), tuple(map(int, v.shape)))
        return declare(graph.scope, name, zeros, False, v.sharding)
