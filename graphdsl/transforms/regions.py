"""How `vmap` takes branches, loops and calls. The rules take those of `batcher.RegionRule`.

Where examples go different ways, a region runs on the whole batch. An example that should not run
it borrows the operands of one that should. So it meets no error, NaN or endless loop of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.creation import zeros
from graphdsl.array.indexing import take
from graphdsl.array.logic import where
from graphdsl.array.ranges import arange
from graphdsl.array.reductions import Max, any as any_of
from graphdsl.array.reshapes import moveaxis
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sources import stop_gradient
from graphdsl.autodiff.reverse import spread_by_loop
from graphdsl.control.checkpoint import Checkpoint, Recompute, call_as
from graphdsl.control.cond import Cond, cond
from graphdsl.control.custom_gradient import CustomGradient, with_gradient
from graphdsl.control.function import Call, Calling
from graphdsl.control.scan import Scan, scan
from graphdsl.control.while_loop import While, while_loop
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region, RegionOp
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types.sizes.dims import Size, substituted
from graphdsl.transforms.batcher import REGION_RULES, Batcher, refusal
from graphdsl.transforms.operands import Value, alike, chosen


def _mapped(region: Region, operands: Sequence[Value], carried: int = 0) -> set[Output]:
    """The region's tensors that may differ among the examples."""
    return spread_by_loop(region, [v.is_mapped for v in operands], carried, lambda y: True)


def _tensors(b: Batcher, values: Sequence[Value], flags: Sequence[bool]) -> list[Output]:
    return [b.stacked(v) if flag else v.tensor for v, flag in zip(values, flags, strict=True)]


def _values(tensors: Sequence[Output], flags: Sequence[bool]) -> list[Value]:
    return [Value(x, flag) for x, flag in zip(tensors, flags, strict=True)]


def _most(b: Batcher, op: Scan | While) -> Size | None:
    return None if op.max_size is None else substituted(op.max_size, b.sizes)


def _only_for(b: Batcher, runs: Output, region: Region, values: Sequence[Value]) -> list[Value]:
    """A region's results, which mean nothing for an example unless it `runs`. One of them must."""
    places = where(runs, arange(b.count), 0)
    lender = Max.create(current_scope(), places, allow_empty=True).y[None]

    def borrowed(x: Output) -> Output:
        return chosen(runs, x, stop_gradient(take(x, lender, axis=0, mode="clip")))

    given = [Value(borrowed(v.tensor), True) if v.is_mapped else v for v in values]
    return b.block(region.live, given, runs=runs)


def _check_sizes(b: Batcher, op: RegionOp) -> None:
    if op.op.signature.unnamed:
        reason = "the sizes of its results would differ from example to example"
        raise refusal(b.blamed or op.op, reason, "keep the sizes, with gd.ensure_shape")


def _call(b: Batcher, op: Call, operands: Sequence[Value]) -> Sequence[Value]:
    return b.block(op.body.live, operands)


def _checkpoint(b: Batcher, op: Calling, operands: Sequence[Value]) -> Sequence[Value]:
    results: list[Value] = []

    def body(_: Sequence[Output]) -> list[Output]:
        results.extend(b.block(op.body.live, operands))
        return [v.tensor for v in results]

    return alike(call_as(type(op), current_scope(), [], body), results)


def _custom(b: Batcher, op: CustomGradient, operands: Sequence[Value]) -> Sequence[Value]:
    count, ruled = len(op.results) - op.saved, operands[: len(op.xs)]
    flags: list[bool] = []
    saved: list[Output] = []

    def both(xs: Sequence[Output]) -> tuple[list[Output], Callable[..., Any]]:
        results = b.block(op.body.live, [*alike(xs, ruled), *operands[len(ruled) :]])
        flags.extend([True] * count + [v.is_mapped for v in results[count:]])
        made = _tensors(b, results, flags)
        saved.extend(made[count:])

        def grad(*dys: Output) -> list[Output | None]:
            given = _values([*dys, *made[count:]], flags)
            return b.gradients(b.block(op.backward.live, given), ruled)

        return made[:count], grad

    made = with_gradient(current_scope(), [v.tensor for v in ruled], both, saved=saved)
    return _values(made, flags)


def _cond(b: Batcher, op: Cond, operands: Sequence[Value]) -> Sequence[Value]:
    pred, end = operands[0], 1 + len(op.true_inputs)
    branches = (op.if_true, operands[1:end]), (op.if_false, operands[end:])
    if pred.is_mapped:
        _check_sizes(b, op)
        ours, theirs = (
            _for_some(b, runs, op, *branch)
            for runs, branch in zip((pred.tensor, ~pred.tensor), branches, strict=True)
        )
        return [Value(chosen(pred.tensor, *pair), True) for pair in zip(ours, theirs, strict=True)]
    mapped = _mapped(*branches[0]) | _mapped(*branches[1])
    pairs = zip(op.if_true.results, op.if_false.results, strict=True)
    flags = [not mapped.isdisjoint(pair) for pair in pairs]
    if_true, if_false = (
        lambda region=region, given=given: _tensors(b, b.block(region.live, given), flags)
        for region, given in branches
    )
    return _values(cond(pred.tensor, if_true, if_false), flags)


def _for_some(
    b: Batcher, runs: Output, op: Cond, region: Region, given: Sequence[Value]
) -> Sequence[Output]:
    """A branch's results, which mean nothing for the examples that do not take it."""
    shapes = [[b.count, *(substituted(size, b.sizes) for size in y.shape)] for y in op.results]

    def taken() -> list[Output]:
        found = map(b.stacked, _only_for(b, runs, region, given))
        return [
            y if list(y.shape) == shape else ensure_shape(y, shape)
            for y, shape in zip(found, shapes, strict=True)
        ]

    def skipped() -> list[Output]:
        return [zeros(shape, dtype=y.dtype) for y, shape in zip(op.results, shapes, strict=True)]

    return list(cond(any_of(runs), taken, skipped))


def _scan(b: Batcher, op: Scan, operands: Sequence[Value]) -> Sequence[Value]:
    step, count, end = op.step, len(op.carry), len(op.carry) + len(op.xs)
    mapped, rows = _mapped(step, operands, count), operands[count:end]
    flags = [x in mapped for x in (*step.parameters[:count], *step.results[count:])]

    def turn(carry: Sequence[Output], xs: Sequence[Output]) -> Any:
        given = [*_values(carry, flags[:count]), *alike(xs, rows), *operands[end:]]
        made = _tensors(b, b.block(step.live, given), flags)
        return made[:count], made[count:]

    xs = [moveaxis(v.tensor, 0, 1) if v.is_mapped else v.tensor for v in rows]
    start = _tensors(b, operands[:count], flags[:count])
    last, stacks = scan(turn, start, xs, reverse=op.reverse, max_size=_most(b, op))
    moved = (moveaxis(y, 1, 0) if f else y for y, f in zip(stacks, flags[count:], strict=True))
    return _values([*last, *moved], flags)


def _while(b: Batcher, op: While, operands: Sequence[Value]) -> Sequence[Value]:
    count, end = len(op.state), len(op.state) + len(op.keep_going_inputs)
    start, tested, used = operands[:count], operands[count:end], operands[end:]
    mapped = _mapped(op.body, [*start, *used], count)
    flags = [x in mapped for x in op.body.parameters[:count]]
    states = _values([v.tensor for v in start], flags)
    ends_apart = op.keep_going.results[0] in _mapped(op.keep_going, [*states, *tested])
    flags = [flag or ends_apart for flag in flags]

    def test(*state: Output) -> Value:
        return b.block(op.keep_going.live, [*_values(state, flags), *tested])[0]

    def together(*state: Output) -> list[Output]:
        return _tensors(b, b.block(op.body.live, [*_values(state, flags), *used]), flags)

    def apart(runs: Output, *state: Output) -> list[Output]:
        made = _only_for(b, runs, op.body, [*_values(state, flags), *used])
        new = [chosen(runs, b.stacked(y), x) for y, x in zip(made, state, strict=True)]
        return [runs & b.stacked(test(*new)), *new]

    first = _tensors(b, start, flags)
    if not ends_apart:
        last = while_loop(lambda *xs: test(*xs).tensor, together, first, max_size=_most(b, op))
        return _values(last, flags)
    _check_sizes(b, op)
    last = while_loop(lambda runs, *_: any_of(runs), apart, [b.stacked(test(*first)), *first])
    return _values(last[1:], flags)


REGION_RULES.update(
    {
        Call: _call,
        Checkpoint: _checkpoint,
        Cond: _cond,
        CustomGradient: _custom,
        Recompute: _checkpoint,
        Scan: _scan,
        While: _while,
    }
)
