"""`scan`, the loop over the rows of some tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from graphdsl._util import trees
from graphdsl.array.creation import full
from graphdsl.array.joins import stack
from graphdsl.control import loop_state, tracing
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import ValueFault, require, same_size
from graphdsl.ir.opdef.fields import OptionalSizeAttr, SideInputs, default, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import NUMBER, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Size


def _row(x: Output) -> TensorType:
    return TensorType(x.dtype, x.shape[1:]) if x.rank else x.type


class Scan(RegionOp):
    """A loop that calls `step` on `carry`, one row of each of `xs`, and `inputs`.

    `step` returns the next carry, then rows to stack. The results are the last carry, then the
    stacks. With `reverse` the loop starts from the last row, and the stacks keep the order of `xs`.
    A size of the carry may change as in `While`.
    """

    carry: SideInputs
    xs: SideInputs
    inputs: SideInputs
    step: RegionAttr
    reverse: bool = False
    max_size: OptionalSizeAttr = default(None)
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"step": self.op.inputs}

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        return {
            "step": [
                *loop_state.parameter_types(self.carry, self.step),
                *map(_row, self.xs),
                *(x.type for x in self.inputs),
            ]
        }

    def carried(self) -> Sequence[Output]:
        return self.carry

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
        results = self.step.results[: len(self.carry)]
        loop_state.check_state(self.carry, self.step, results, self.max_size)

    def infer(self) -> list[TensorType]:
        rows = (tracing.open_type(y, self.step) for y in self.step.results[len(self.carry) :])
        stacked = (
            TensorType(t.dtype, None if t.shape.rank is None else [self.length, *t.shape])
            for t in rows
        )
        return [*loop_state.final_types(self.carry, self.step, self.max_size), *stacked]

    def checks_values(self) -> bool:
        return self.max_size is not None

    def reference(
        self, carry: Sequence[Array], xs: Sequence[Array], inputs: Sequence[Array], step: RegionCall
    ) -> Sequence[Array]:
        order, rows = -1 if self.reverse else 1, []
        for position in range(len(xs[0]))[::order]:
            results = step(*carry, *(x[position, ...] for x in xs), *inputs)
            carry = loop_state.kept(carry, results, self.step, self.max_size)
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


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: SizeLike | None = None,
    reverse: bool = False,
    max_size: SizeLike | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each row `x` of `xs`, and returns `(carry, ys)`.

    `ys` stacks every `y` on a new first axis. `carry`, `xs` and `y` are each a tensor, None, or
    tensors in lists, tuples and dicts. Without `xs`, `length` is the number of iterations.
    `reverse` starts from the last row, and `ys` keeps the order of `xs`. The carry keeps its dtypes
    and ranks. Its sizes may change as in `while_loop`, which explains `max_size`.

    >>> with gd.Graph() as graph:
    ...     total, before = gd.scan(lambda total, x: (total + x, total), 0, gd.asarray([1, 2, 3]))
    >>> gd.Session(graph, "numpy").run([total, before])
    [array(6, dtype=int32), array([0, 1, 3], dtype=int32)]
    """
    tracing.check_call(step, "step", Scan.OP_NAME, "carry", "x")
    scope = scope_for(trees.leaves([carry, xs]))
    start, scanned = (tracing.tensors(scope, nest, Scan.OP_NAME) for nest in (carry, xs))
    if length is not None:
        with scope.unnamed:
            scanned.append(full([length], False))
    if not scanned or any(x.rank == 0 for x in scanned):
        raise validation_error(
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
            return _eager_scan(
                scope, called, tracing.like(carry, start), scanned, reverse, max_size
            )
    op, count = tracing.Named(scope, Scan), len(start)

    def traced(types: Sequence[TensorType]) -> tuple[list[Output], Any]:
        named = [("carry", type_) for type_ in types] + [("x", _row(x)) for x in scanned]
        trace = op.trace("step", named)
        new, y = trace.call(called, trace.parameters[:count], trace.parameters[count:])
        return loop_state.next_state(trace, carry, new, start), y

    results, y = loop_state.settled(op, start, traced, max_size is not None)
    (trace,) = op.traces
    rows = trace.tensors(y)
    start += loop_state.carried_key(op.scope, [trace], results)
    tracing.hoist_from_loop(trace)
    trace.close(results + rows, key_at=count)
    shared = trace.captures(op.scope)
    outputs = op.add(Scan(start, scanned, shared, trace.region, reverse, max_size))
    return tracing.like(carry, outputs), tracing.like(y, outputs[len(start) :])


def _eager_scan(
    scope: Scope,
    step: Callable[..., Any],
    carry: Any,
    xs: Sequence[Output],
    reverse: bool,
    most: Any,
) -> tuple[Any, Any]:
    if len({len(x) for x in xs}) > 1 or not len(xs[0]):
        raise validation_error(
            "in eager mode, the first axes of xs must be equal and not empty", Scan.OP_NAME
        )
    order, ys = -1 if reverse else 1, []
    for position in range(len(xs[0]))[::order]:
        new, y = step(trees.leaves(carry), [x[position] for x in xs])
        carry = loop_state.next_eager_state(scope, carry, new, Scan.OP_NAME, most)
        ys.append(y)
    if len(outlines := set(map(trees.outline, ys))) > 1:
        reason = f"the steps give y in different structures: {' and '.join(sorted(outlines))}"
        raise validation_error(reason, Scan.OP_NAME)
    columns = zip(*map(trees.leaves, ys[::order]), strict=True)
    return carry, tracing.like(ys[0], [stack(column) for column in columns])
