"""Branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from graphdsl._util import trees
from graphdsl.control import tracing
from graphdsl.ir.check.refinement import is_size_of
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import SideInput, SideInputs, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.operands import lift
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types.dtypes import BOOL, NUMBER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import limits
from graphdsl.ir.types.sizes.dims import Size, from_poly, max_size, min_size, to_poly, unknown_size


def _disagreement(a: object, b: object, which: str = "") -> str:
    return f"the branches must agree: {which}if_true gives {a} and if_false gives {b}"


class Cond(RegionOp):
    """The results of the region `if_true` if `pred` is true, or else those of `if_false`.

    Only the chosen region runs.
    """

    pred: SideInput
    true_inputs: SideInputs
    false_inputs: SideInputs
    if_true: RegionAttr
    if_false: RegionAttr
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"if_true": self.true_inputs, "if_false": self.false_inputs}

    def check(self) -> None:
        super().check()
        if fault := tracing.predicate_fault(self.pred.type, "pred"):
            raise fault
        ours, theirs = self.if_true.results, self.if_false.results
        require(
            len(ours) == len(theirs),
            f"if_true gives {len(ours)} tensors, but if_false gives {len(theirs)}",
        )
        for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            which = f"for result {position}, " * (len(ours) > 1)
            reason = _disagreement(a.type, b.type, which)
            require(a.dtype is b.dtype, reason, hint="cast one with gd.astype")
            places = f"they are made at {a.op.location} and {b.op.location}"
            require(None in (a.rank, b.rank) or a.rank == b.rank, reason, hint=places)

    def infer(self) -> list[TensorType]:
        either = functools.cache(self._either)  # results that differ alike have one size
        types = [tracing.open_type(x, self.if_true) for x in self.if_true.results]
        for position, (a, b) in enumerate(
            zip(self.if_true.results, self.if_false.results, strict=False)
        ):
            if b.rank is None:
                types[position] = TensorType(a.dtype, None)
            elif b.rank and b.rank == a.rank:
                shared = (self._shared(a, b, axis) for axis in range(b.rank))
                pairs = zip(shared, a.shape, b.shape, strict=True)
                sizes = [either(*pair) if size is None else size for size, *pair in pairs]
                types[position] = TensorType(a.dtype, sizes)
        return types

    def _shared(self, a: Output, b: Output, axis: int) -> Size | None:
        """The size of an axis, if it is the same whichever branch runs."""
        for own, other in ((a, b), (b, a)):
            size = own.shape[axis]
            is_outer = not (self.if_true.decides(size) or self.if_false.decides(size))
            if is_outer and is_size_of(other, axis, size):
                return size
        return None

    def _either(self, a: Size, b: Size) -> Size:
        """A new size that is `a` or `b`."""
        lows, highs = zip(
            limits.ends_without(to_poly(a), self.if_true.decides_name),
            limits.ends_without(to_poly(b), self.if_false.decides_name),
            strict=True,
        )
        low = min_size(*(from_poly(end or limits.ZERO) for end in lows))
        tops = [from_poly(end) for end in highs if end]
        return unknown_size(low, max_size(*tops) if len(tops) == 2 else None)

    def reference(
        self,
        pred: Array,
        true_inputs: Sequence[Array],
        false_inputs: Sequence[Array],
        if_true: RegionCall,
        if_false: RegionCall,
    ) -> Sequence[Array]:
        return if_true(*true_inputs) if pred else if_false(*false_inputs)

    def total_flops(self, flops: Sequence[Size]) -> Size:
        return max_size(*flops)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER)
        a, b = (g.region([], lambda: [g.changed(x)]) for _ in range(2))
        return cls(g.tensor(BOOL, ()), list(a.captured), list(b.captured), a, b)


def cond(pred: Operand, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of `if_true()` if the bool scalar `pred` is true, or else that of `if_false()`.

    Both functions are traced once, and only the chosen branch runs. They may use outer tensors, and
    must return the same dtypes and ranks in the same lists, tuples and dicts, or ValidationError is
    raised. Where their sizes differ, the run decides the result's.

    >>> with gd.Graph() as graph:
    ...     n = gd.placeholder(gd.int32, ())
    ...     y = gd.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
    >>> gd.Session(graph, "numpy").run(y, {n: 5})
    array(16, dtype=int32)
    """
    tracing.check_call(if_true, "if_true", Cond.OP_NAME)
    tracing.check_call(if_false, "if_false", Cond.OP_NAME)
    scope = scope_for([pred])
    test = lift(scope, pred, None, Cond.OP_NAME)
    if isinstance(scope.env, Eager):
        with scope.unnamed:
            return tracing.lifted(scope, if_true() if tracing.truth(test, "pred") else if_false())
    op = tracing.Named(scope, Cond)
    a, b = op.trace("if_true"), op.trace("if_false")
    a.call(if_true)
    b.call(if_false)
    if (first := trees.outline(a.returned)) != (second := trees.outline(b.returned)):
        raise validation_error(_disagreement(first, second), op.name)
    # A plain number in one branch takes the dtype of the other's tensor.
    kinds = [
        next((leaf.dtype for leaf in pair if isinstance(leaf, Output)), None)
        for pair in zip(trees.leaves(a.returned), trees.leaves(b.returned), strict=True)
    ]
    results = [trace.tensors(trace.returned, kinds) for trace in (a, b)]
    return tracing.like(a.returned, finish(op, test, (a, b), results))


def finish(
    op: tracing.Named,
    pred: Output,
    traces: Sequence[tracing.Trace],
    results: Sequence[Sequence[Output]],
) -> tuple[Output, ...]:
    """Closes the two branches, and adds the op."""
    for trace, each in zip(traces, results, strict=True):
        tracing.hoist_reads(trace)
        trace.close(each)
    a, b = traces
    return op.add(Cond(pred, a.inputs(op.scope), b.inputs(op.scope), a.region, b.region))
