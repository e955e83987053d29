"""`scan`, the loop over the rows of some tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from graphdsl._util import trees
from graphdsl.array.creation import full
from graphdsl.array.joins import stack
from graphdsl.control import tracing
from graphdsl.control.while_loop import carried_key, check_state, kept, next_eager_state, next_state
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import ValueFault, require, same_size
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import NUMBER, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size


def _row(x: Output) -> TensorType:
    return TensorType(x.dtype, x.shape[1:]) if x.rank else x.type


class Scan(RegionOp):
    """A loop that calls `step` on `carry`, one row of each of `xs`, and `inputs`.

    `step` returns the next carry, then rows to stack. The results are the last carry, then the
    stacks. With `reverse` the loop starts from the last row, and the stacks keep the order of `xs`.
    """

    carry: SideInputs
    xs: SideInputs
    inputs: SideInputs
    step: RegionAttr
    reverse: bool = False
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"step": self.op.inputs}

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        return {
            "step": [
                *(x.type for x in self.carry),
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
        check_state(self.carry, self.step.results[: len(self.carry)])

    def infer(self) -> list[TensorType]:
        rows = (tracing.open_type(y, self.step) for y in self.step.results[len(self.carry) :])
        stacked = (
            TensorType(t.dtype, None if t.shape.rank is None else [self.length, *t.shape])
            for t in rows
        )
        return [*(x.type for x in self.carry), *stacked]

    def reference(
        self, carry: Sequence[Array], xs: Sequence[Array], inputs: Sequence[Array], step: RegionCall
    ) -> Sequence[Array]:
        order, rows = -1 if self.reverse else 1, []
        for position in range(len(xs[0]))[::order]:
            results = step(*carry, *(x[position, ...] for x in xs), *inputs)
            carry = kept(carry, results)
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
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each row `x` of `xs`, and returns `(carry, ys)`.

    `ys` stacks every `y` on a new first axis. `carry`, `xs` and `y` are each a tensor, None, or
    tensors in lists, tuples and dicts. The carry must keep its types. Without `xs`, `length` is the
    number of iterations. `reverse` starts from the last row, and `ys` keeps the order of `xs`.

    >>> with gd.Graph() as graph:
    ...     total, before = gd.scan(lambda total, x: (total + x, total), 0, gd.asarray([1, 2, 3]))
    >>> gd.Session(graph, "numpy").run([total, before])
    [array(6, dtype=int32), array([0, 1, 3], dtype=int32)]
    """
    tracing.check_call(step, "step", Scan.OP_NAME, "carry", "x")
    if not isinstance(length, int | np.integer | str | Dim | None):
        raise misuse(
            f"length is an integer or a size, not {length!r}",
            Scan.OP_NAME,
            "for a count that is a tensor, use while_loop",
        )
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
            return _eager_scan(scope, called, tracing.like(carry, start), scanned, reverse)
    op, count = tracing.Named(scope, Scan), len(start)
    trace = op.trace("step", [("carry", x.type) for x in start] + [("x", _row(x)) for x in scanned])
    new, y = trace.call(called, trace.parameters[:count], trace.parameters[count:])
    results, rows = next_state(trace, carry, new, start), trace.tensors(y)
    start += carried_key(op.scope, [trace], results)
    tracing.hoist_from_loop(trace)
    trace.close(results + rows, key_at=count)
    outputs = op.add(Scan(start, scanned, trace.captures(op.scope), trace.region, reverse))
    return tracing.like(carry, outputs), tracing.like(y, outputs[len(start) :])


def _eager_scan(
    scope: Scope, step: Callable[..., Any], carry: Any, xs: Sequence[Output], reverse: bool
) -> tuple[Any, Any]:
    if len({len(x) for x in xs}) > 1 or not len(xs[0]):
        raise validation_error(
            "in eager mode, the first axes of xs must be equal and not empty", Scan.OP_NAME
        )
    order, ys = -1 if reverse else 1, []
    for position in range(len(xs[0]))[::order]:
        new, y = step(trees.leaves(carry), [x[position] for x in xs])
        carry = next_eager_state(scope, carry, new, Scan.OP_NAME)
        ys.append(y)
    if len(outlines := set(map(trees.outline, ys))) > 1:
        reason = f"the steps give y in different structures: {' and '.join(sorted(outlines))}"
        raise validation_error(reason, Scan.OP_NAME)
    columns = zip(*map(trees.leaves, ys[::order]), strict=True)
    return carry, tracing.like(ys[0], [stack(column) for column in columns])
