"""Rules for branches, loops, functions and variables."""

from collections.abc import Sequence

from graphdsl.control.checkpoint import Checkpoint, Recompute
from graphdsl.control.cond import Cond
from graphdsl.control.custom_gradient import CustomGradient
from graphdsl.control.function import Call
from graphdsl.control.loop_state import changing_axes
from graphdsl.control.scan import Scan
from graphdsl.control.while_loop import While
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import max_size
from graphdsl.lower.effects import BOOL, Effects
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import RULES, lowers
from graphdsl.lower.rules.indexing import position_dtype, scatter
from graphdsl.lower.values import Value
from graphdsl.variables import (
    Assign,
    AssignAdd,
    AssignRows,
    AssignScatter,
    AssignScatterAdd,
    NoOp,
    ReadVariable,
    RowWrite,
)

RULES[NoOp] = lambda b, op, out: []
RULES[ReadVariable] = lambda b, op, out, variable: b.state[variable]


def _types(op: Op) -> list[TensorType]:
    return [x.type for x in op.op.outputs]


@lowers(Cond, even_if_empty=True)
def _cond(
    b: Lowering,
    op: Cond,
    out: TensorType,
    pred: Value,
    true_inputs: Sequence[Value],
    false_inputs: Sequence[Value],
) -> Sequence[Value]:
    def if_true() -> list[Value]:
        return b.region(op.if_true, true_inputs, _types(op))

    def if_false() -> list[Value]:
        return b.region(op.if_false, false_inputs, _types(op))

    if pred.literal is not None:
        return if_true() if pred.literal else if_false()
    way = b.passage(_types(op))
    return way.unpacked(
        b.branch(pred, lambda: way.packed(if_true()), lambda: way.packed(if_false()))
    )


@lowers(While, even_if_empty=True)
def _while(
    b: Lowering,
    op: While,
    out: TensorType,
    state: Sequence[Value],
    test_inputs: Sequence[Value],
    body_inputs: Sequence[Value],
) -> Sequence[Value]:
    way = b.passage(_types(op), op.max_size)

    def test(values: Sequence[Value]) -> Value:
        return b.region(op.keep_going, [*way.unpacked(values), *test_inputs], [BOOL])[0]

    def iteration(values: Sequence[Value]) -> list[Value]:
        return way.packed(b.region(op.body, [*way.unpacked(values), *body_inputs], _types(op)))

    def tested(values: Sequence[Value]) -> list[Value]:
        return [test(values), *values]

    state, inputs = way.packed(state), [*test_inputs, *body_inputs]
    if b.target.standalone and op.keep_going.effects == "none" and not b.can_fail(test, state):
        return way.unpacked(b.loop(state, iteration, inputs, test=test))  # as compilers expect
    # StableHLO's condition can have no effects, so the body ends with the test and carries it.
    can_be_left, b.has_waiting_loop = b.has_waiting_loop, False  # the test may have a loop too
    start, b.has_waiting_loop = tested(state), can_be_left
    return way.unpacked(b.loop(start, lambda values: tested(iteration(values[1:])), inputs)[1:])


@lowers(Scan, even_if_empty=True)
def _scan(
    b: Lowering,
    op: Scan,
    out: TensorType,
    carry: Sequence[Value],
    xs: Sequence[Value],
    inputs: Sequence[Value],
) -> Sequence[Value]:
    length, count = xs[0].shape[0], len(carry)
    stacked = _types(op)[count:]
    if length == 0:
        return [*carry, *map(b.zeros, stacked)]
    # The body takes a row of each tensor, so there must be one even if the loop never runs.
    rows = max_size(length, 1)
    xs = [b.resize(b.conform(x, (length, *x.shape[1:])), (rows, *x.shape[1:])) for x in xs]
    stacks = [b.zeros(TensorType(y.dtype, (rows, *y.shape[1:]))) for y in stacked]
    way = b.passage(_types(op)[:count], op.max_size)
    packed = way.packed(carry)
    each = zip(carry, op.step.parameters, _types(op), strict=False)
    carried = [final if changing_axes(given) else x.type for x, given, final in each]

    def starts(x: Value, position: Value) -> list[Value]:
        return [position, *[b.like(0, position)] * (len(x.shape) - 1)]

    def row_of(x: Value, position: Value) -> Value:
        return b.reshape(b.dynamic_slice(x, starts(x, position), [1, *x.shape[1:]]), x.shape[1:])

    def step(values: list[Value]) -> list[Value]:
        done, *rest = values
        old, filled = way.unpacked(rest[: len(packed)]), rest[len(packed) :]
        position = b.map("subtract", b.like(length - 1, done), done) if op.reverse else done
        types = [*carried, *(TensorType(y.dtype, y.shape[1:]) for y in filled)]
        results = b.region(op.step, [*old, *(row_of(x, position) for x in xs), *inputs], types)
        updated = (
            b.dynamic_update_slice(y, b.reshape(row, [1, *row.shape]), starts(y, position))
            for y, row in zip(filled, results[count:], strict=True)
        )
        return [b.map("add", done, 1), *way.packed(results[:count]), *updated]

    start = [b.scalar(0, position_dtype(length)), *packed, *stacks]
    _, *results = b.loop(start, step, inputs, length)
    last, stacks = way.unpacked(results[: len(packed)]), results[len(packed) :]
    return [*last, *(b.resize(y, (length, *y.shape[1:])) for y in stacks)]


@lowers(Call, even_if_empty=True)
def _call(b: Lowering, op: Call, out: TensorType, inputs: Sequence[Value]) -> Sequence[Value]:
    return b.call_region(op.body, inputs, _types(op))


@lowers(Checkpoint, CustomGradient, even_if_empty=True)
def _inline(
    b: Lowering, op: Checkpoint | CustomGradient, out: TensorType, *groups: Sequence[Value]
) -> Sequence[Value]:
    return b.region(op.body, [x for group in groups for x in group], _types(op))


@lowers(Recompute, even_if_empty=True)
def _recompute(b: Lowering, op: Recompute, out: TensorType, inputs: Sequence[Value]) -> list[Value]:
    """A branch that is always taken, which XLA cannot know.

    XLA merges equal work only within one computation, and starts a branch only once it has all
    that the branch uses. Barriers would not do: on a CPU it drops them, and then merges the work.
    """
    way, types = b.passage(_types(op)), _types(op)
    true = b.scalar(True, dtypes.bool_)
    hidden = b.emit(f"optimization_barrier {true.name} : tensor<i1>", BOOL)
    return way.unpacked(
        b.branch(
            hidden,
            lambda: way.packed(b.region(op.body, inputs, types)),
            lambda: way.packed(list(map(b.zeros, types))),
        )
    )


def _write(b: Effects, variable: Value, new: Value) -> Value:
    """Stores a variable's new value, unless an earlier check has failed."""
    kept = b.select(b.all_is_well(), new, b.state[variable]) if b.may_have_failed else new
    return _store(b, variable, kept)


def _store(b: Effects, variable: Value, new: Value) -> Value:
    b.state[variable] = b.split(new, b.shardings.get(variable))
    return b.state[variable]


@lowers(Assign)
def _assign(b: Effects, op: Op, out: TensorType, variable: Value, update: Value) -> Value:
    return _write(b, variable, update)


@lowers(AssignAdd)
def _assign_add(b: Effects, op: Op, out: TensorType, variable: Value, update: Value) -> Value:
    return _write(b, variable, b.map("add", b.state[variable], b.broadcast(update, out.shape)))


@lowers(AssignScatter, AssignScatterAdd, even_if_empty=True)
def _assign_scatter(
    b: Effects,
    op: RowWrite,
    out: TensorType,
    variable: Value,
    indices: Value,
    updates: Value,
) -> Value:
    adds = isinstance(op, AssignScatterAdd)
    new = scatter(b, b.state[variable], indices, updates, op.mode, adds, guarded=True)
    return _store(b, variable, new)


@lowers(AssignRows)
def _assign_rows(
    b: Effects, op: Op, out: TensorType, variable: Value, indices: Value, rows: Value
) -> Value:
    return _store(b, variable, b.scatter(b.state[variable], indices, rows))
