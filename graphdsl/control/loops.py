"""Loops. Their state keeps its types."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.creation import full
from graphdsl.array.joining import stack
from graphdsl.control import keys, tracing
from graphdsl.ir import dtypes, nesting
from graphdsl.ir.dtypes import NUMBER, Array
from graphdsl.ir.eager import Eager
from graphdsl.ir.fields import SideInputs, result
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import RegionAttr, RegionOp, same_type
from graphdsl.ir.rules import ValueFault, require, same_size
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.shapes import SizeLike, TensorType
from graphdsl.ir.sites import misuse, refusal
from graphdsl.ir.sizes.dims import Dim, Size

_KEEP = "to collect values, use scan, or write into a buffer with gd.dynamic_update_slice"


def _changes(position: int, before: object, after: object) -> str:
    return (
        f"a loop's state keeps its type, but item {position} starts as {before} and becomes {after}"
    )


def _check_state(state: Sequence[Output], results: Sequence[Output]) -> None:
    require(
        len(state) == len(results),
        f"the state has {len(state)} tensors, but becomes {len(results)}",
    )
    for position, (old, new) in enumerate(zip(state, results, strict=True)):
        same_type(
            old.type, new.type, f"{_changes(position, old.type, new.type)} at {new.op.site}", _KEEP
        )


def _kept(state: Sequence[Array], results: Sequence[Array]) -> Sequence[Array]:
    for position, (old, new) in enumerate(zip(state, results, strict=False)):
        if old.shape != new.shape:
            raise ValueFault(_changes(position, list(old.shape), list(new.shape)))
    return results[: len(state)]


class While(RegionOp):
    """Replaces `state` by what `body` makes of it, for as long as `keep_going` gives true."""

    state: SideInputs
    keep_going_inputs: SideInputs
    body_inputs: SideInputs
    keep_going: RegionAttr
    body: RegionAttr
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {
            "keep_going": self.state + self.keep_going_inputs,
            "body": self.state + self.body_inputs,
        }

    def check(self) -> None:
        super().check()
        require(len(self.keep_going.results) == 1, "keep_going must give one bool scalar")
        if fault := tracing.predicate_fault(
            self.keep_going.results[0].type, "what keep_going gives"
        ):
            raise fault
        _check_state(self.state, self.body.results)

    def infer(self) -> list[TensorType]:
        return [x.type for x in self.state]

    def reference(
        self,
        state: Sequence[Array],
        keep_going_inputs: Sequence[Array],
        body_inputs: Sequence[Array],
    ) -> Sequence[Array]:
        while True:
            (go,) = self.call(self.keep_going, *state, *keep_going_inputs)
            if go.ndim:
                raise ValueFault(f"keep_going must give a scalar, not shape {list(go.shape)}")
            if not go:
                return state
            state = _kept(state, self.call(self.body, *state, *body_inputs))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        state = [g.tensor(dtypes.int32, (), within=(0, 3)), g.tensor(NUMBER)]
        types = [x.type for x in state]
        test = g.region(types, lambda left, x: [left > 0])
        body = g.region(types, lambda left, x: [left - 1, g.changed(x)])
        return cls(state, [], list(body.captured), test, body)


def _row(x: Output) -> TensorType:
    return TensorType(x.dtype, x.shape[1:]) if x.rank else x.type


class Scan(RegionOp):
    """Calls `step` on `carry` and each row of `xs`. It gives the next carry, then rows to stack.

    With `reverse` it starts from the last row. Each result's rows stay in the order of `xs`.
    """

    carry: SideInputs
    xs: SideInputs
    inputs: SideInputs
    step: RegionAttr
    reverse: bool = False
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"step": self.op.inputs}

    def parameter_types(self) -> dict[str, Sequence[TensorType]]:
        return {
            "step": [
                *(x.type for x in self.carry),
                *map(_row, self.xs),
                *(x.type for x in self.inputs),
            ]
        }

    @property
    def length(self) -> Size | None:
        return next((x.shape[0] for x in self.xs if x.rank), None)

    def check(self) -> None:
        require(bool(self.xs), "it needs a tensor to scan over")
        ranked = [x for x in self.xs if x.rank is not None]
        for x in ranked:
            require(bool(x.rank), f"{x.op.name} must have at least 1 axis, but it is {x.type}")
            same_size((ranked[0], 0), (x, 0), "the first axes of xs")
        super().check()
        _check_state(self.carry, self.step.results[: len(self.carry)])

    def infer(self) -> list[TensorType]:
        rows = (tracing.open_type(y, self.step) for y in self.step.results[len(self.carry) :])
        stacked = (
            TensorType(t.dtype, None if t.shape.rank is None else [self.length, *t.shape])
            for t in rows
        )
        return [*(x.type for x in self.carry), *stacked]

    def reference(
        self, carry: Sequence[Array], xs: Sequence[Array], inputs: Sequence[Array]
    ) -> Sequence[Array]:
        order, rows = -1 if self.reverse else 1, []
        for position in range(len(xs[0]))[::order]:
            results = self.call(self.step, *carry, *(x[position, ...] for x in xs), *inputs)
            carry = _kept(carry, results)
            rows.append(results[len(carry) :])
        if not rows:
            return [*carry, *map(_no_rows, self.results[len(carry) :])]
        columns = list(zip(*rows[::order], strict=True))
        if any(len({row.shape for row in column}) > 1 for column in columns):
            raise ValueFault("the steps give results of different shapes, which cannot be stacked")
        return [*carry, *map(np.stack, columns)]

    def total_flops(self, flops: Sequence[Size]) -> Size | None:
        return None if self.length is None else self.length * flops[0]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        carry = g.tensor(NUMBER, max_rank=2)
        xs = g.tensor(carry.dtype, [g.size(1), *carry.shape])

        def step(old: Output, x: Output) -> list[Output]:
            return [g.changed(old, x), g.changed(x, old)]

        region = g.region([carry.type, _row(xs)], step)
        return cls([carry], [xs], list(region.captured), region, g.flag())


def _no_rows(y: Output) -> Array:
    sizes = (size if isinstance(size, int) else 0 for size in (y.shape[1:] if y.rank else ()))
    return np.zeros((0, *sizes), y.dtype.dtype)


def _next_state(
    trace: tracing.Trace, state: Any, returned: Any, start: Sequence[Output]
) -> list[Output]:
    if (old := nesting.outline(state)) != (new := nesting.outline(returned)):
        raise refusal(
            f"a loop's state keeps its structure, but {old} becomes {new}", trace.region.name
        )
    return trace.tensors(returned, [x.dtype for x in start])


def _carried_key(
    scope: Scope, traces: Sequence[tracing.Trace], results: list[Output]
) -> list[Output]:
    """If the loop draws, its key is more state, which the last of the regions moves on."""
    if all(trace.region.random_key is None for trace in traces):
        return []
    for trace in traces:
        keys.key_of(trace.scope)
    results.append(keys.split(traces[-1].scope))
    return [keys.split(scope)]


def while_loop(
    keep_going: Callable[..., Any], body: Callable[..., Any], state: Sequence[Any]
) -> tuple[Any, ...]:
    """Sets `state = body(*state)` for as long as `keep_going(*state)`, and gives the last state."""
    if not isinstance(state, list | tuple):
        raise misuse(
            f"the state is a tuple, not {state!r}", While.OP_NAME, "for one tensor, write (x,)"
        )
    state = tuple(state)
    for role, function in (("keep_going", keep_going), ("body", body)):
        tracing.check_call(
            function, role, While.OP_NAME, *(f"state[{i}]" for i in range(len(state)))
        )
    scope = scope_for(nesting.leaves(state))

    def step(*old: Any) -> tuple[Any, ...]:
        new = body(*old)
        return tuple(new) if isinstance(new, list | tuple) else () if new is None else (new,)

    start = tracing.tensors(scope, state, While.OP_NAME)
    if isinstance(scope.env, Eager):
        with scope.unnamed:
            state = tracing.like(state, start)
            while tracing.truth(tracing.lifted(scope, keep_going(*state)), "what keep_going gives"):
                state = tracing.lifted(scope, step(*state), [x.dtype for x in start])
        return tuple(state)
    op, types = tracing.Named(scope, While), [("state", x.type) for x in start]
    test, turn = op.trace("keep_going", types), op.trace("body", types)
    verdict = test.tensors(test.call(keep_going, *tracing.like(state, test.parameters)))
    returned = turn.call(step, *tracing.like(state, turn.parameters))
    results = _next_state(turn, state, returned, start)
    start += _carried_key(op.scope, [test, turn], results)
    tracing.hoist_reads(test, turn)
    test.close(verdict)
    turn.close(results)
    made = While(start, test.captures(op.scope), turn.captures(op.scope), test.region, turn.region)
    return tuple(tracing.like(state, op.add(made)))


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: SizeLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Sets `carry, y = step(carry, x)` for each row `x` of `xs`. It gives the carry and every `y`.

    Each is a tensor, None, or tensors in lists, tuples and dicts. Without `xs`, give a `length`.
    """
    tracing.check_call(step, "step", Scan.OP_NAME, "carry", "x")
    if not isinstance(length, int | np.integer | str | Dim | None):
        raise misuse(
            f"length is an integer or a size, not {length!r}",
            Scan.OP_NAME,
            "for a count that is a tensor, use while_loop",
        )
    scope = scope_for(nesting.leaves([carry, xs]))
    start, scanned = (tracing.tensors(scope, nest, Scan.OP_NAME) for nest in (carry, xs))
    if length is not None:
        with scope.unnamed:
            scanned.append(full([length], False))
    if not scanned or any(x.rank == 0 for x in scanned):
        raise refusal(
            "xs must hold tensors with a first axis, unless a length is given",
            Scan.OP_NAME,
            "a list counts as several tensors; for one, use gd.asarray",
        )

    def called(old: Sequence[Output], rows: Sequence[Output]) -> Any:
        pair: object = step(tracing.like(carry, old), tracing.like(xs, rows))
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise misuse("step must return a pair, (carry, y)", Scan.OP_NAME, "y may be None")
        return pair

    if isinstance(scope.env, Eager):
        with scope.unnamed:
            return _eager_scan(scope, called, tracing.like(carry, start), scanned, reverse)
    op, count = tracing.Named(scope, Scan), len(start)
    trace = op.trace("step", [("carry", x.type) for x in start] + [("x", _row(x)) for x in scanned])
    new, y = trace.call(called, trace.parameters[:count], trace.parameters[count:])
    results, rows = _next_state(trace, carry, new, start), trace.tensors(y)
    start += _carried_key(op.scope, [trace], results)
    tracing.hoist_reads(trace)
    trace.close(results + rows, key_at=count)
    outputs = op.add(Scan(start, scanned, trace.captures(op.scope), trace.region, reverse))
    return tracing.like(carry, outputs), tracing.like(y, outputs[len(start) :])


def _eager_scan(
    scope: Scope, step: Callable[..., Any], carry: Any, xs: Sequence[Output], reverse: bool
) -> tuple[Any, Any]:
    if len({len(x) for x in xs}) > 1 or not len(xs[0]):
        raise refusal(
            "in eager mode, the first axes of xs must be equal and not empty", Scan.OP_NAME
        )
    order, ys = -1 if reverse else 1, []
    kinds = [x.dtype for x in nesting.leaves(carry)]
    for position in range(len(xs[0]))[::order]:
        carry, y = step(nesting.leaves(carry), [x[position] for x in xs])
        carry = tracing.lifted(scope, carry, kinds)
        ys.append(y)
    columns = zip(*map(nesting.leaves, ys[::order]), strict=True)
    return carry, tracing.like(ys[0], [stack(column) for column in columns])
