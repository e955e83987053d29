"""Gradients through branches and calls, and the table of every region op's rule.

A region does not expose its intermediate values, so each rule runs the region again and then pulls
the cotangents back through that copy. The rules take the arguments of `reverse.RegionRule`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.casts import astype
from graphdsl.array.creation import zeros_like
from graphdsl.array.indexing import Rows
from graphdsl.autodiff import loops, scans
from graphdsl.autodiff.cotangents import (
    Cotangents,
    fitted,
    is_differentiable,
    packed,
    total,
    unpacked,
)
from graphdsl.autodiff.reverse import REGION_RULES, Replay, varying
from graphdsl.control.checkpoint import Checkpoint, Recompute, call_as
from graphdsl.control.cond import Cond, cond
from graphdsl.control.custom_gradient import CustomGradient
from graphdsl.control.function import Call, Calling, function
from graphdsl.control.scan import Scan
from graphdsl.control.while_loop import While
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import current_scope
from graphdsl.passes.copies import Copier


def _reached(region: Region, given: Sequence[Cotangents], wanted: Sequence[bool]) -> list[Output]:
    """The region's results that have a cotangent and depend on a wanted input."""
    active = varying(region, wanted)
    return [y for y, terms in zip(region.results, given, strict=True) if terms and y in active]


def _pull_back_region(
    region: Region,
    inputs: Sequence[Output | None],
    given: Sequence[Cotangents],
    wanted: Sequence[bool],
) -> list[Cotangents]:
    """Replays `region` on `inputs`, and returns the cotangents of its parameters."""
    return Replay(region, inputs, outputs=_reached(region, given, wanted)).pull_back(given, wanted)


def _call(op: Call, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    inputs = [None if x.dtype.referent else x for x in op.inputs]
    return list(map(unpacked, backwards(op.body, inputs, list(map(packed, given)), tuple(wanted))))


@function
def backwards(
    region: Region, inputs: Sequence[Output | None], given: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """The vjp of a function's body, with the cotangents packed.

    It is a graph function itself, so that calls which share a body share its gradient too.
    """
    return list(map(packed, _pull_back_region(region, inputs, list(map(unpacked, given)), wanted)))


def _cond(op: Cond, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    """The vjp of a `cond`: another `cond` on the same predicate, over the branches' vjps.

    Both branches must return the same types, so every cotangent is made dense.
    """
    dense: list[Cotangents] = [
        [total(terms, y)] if terms else [] for terms, y in zip(given, op.results, strict=True)
    ]
    targets = dict.fromkeys(x for x, want in zip(op.op.inputs, wanted, strict=True) if want)

    def backwards_through(region: Region, inputs: Sequence[Output]) -> Callable[[], list[Output]]:
        def branch() -> list[Output]:
            found: dict[Output, Cotangents] = {x: [] for x in targets}
            pulled = _pull_back_region(region, inputs, dense, [x in targets for x in inputs])
            for x, terms in zip(inputs, pulled, strict=True):
                found.get(x, []).extend(terms)
            return [total(terms, x) for x, terms in found.items()]

        return branch

    made = cond(
        op.pred,
        backwards_through(op.if_true, op.true_inputs),
        backwards_through(op.if_false, op.false_inputs),
    )
    unclaimed = dict(zip(targets, made, strict=True))  # both branches may list one tensor
    return [[fitted(unclaimed.pop(x), x)] if x in unclaimed else [] for x in op.op.inputs]


def _checkpoint(
    op: Calling, given: Sequence[Cotangents], wanted: Sequence[bool]
) -> Sequence[Cotangents]:
    """The body's replay and its vjp go in one Recompute, so none of it is done or kept early."""
    inputs = [None if x.dtype.referent else x for x in op.inputs]

    def body(_: Sequence[Output]) -> list[Any]:
        found = _pull_back_region(op.body, inputs, given, wanted)
        for terms, x in zip(found, op.inputs, strict=True):
            if dense := [term for term in terms if isinstance(term, Output)]:
                terms[:] = [total([*dense], x), *(term for term in terms if isinstance(term, Rows))]
        return list(map(packed, found))

    return list(map(unpacked, call_as(Recompute, current_scope(), [], body)))


def _custom(
    op: CustomGradient, given: Sequence[Cotangents], wanted: Sequence[bool]
) -> Sequence[Cotangents]:
    """The rule speaks for `xs` and the function's own results. The body's ops say all the rest."""
    count, ruled = len(op.results) - op.saved, len(op.xs)
    inputs = [None if x.dtype.referent else x for x in op.op.inputs]
    nothing: list[Cotangents] = [[] for _ in op.results]
    found = _pull_back_region(op.body, inputs, [*nothing[:count], *given[count:]], wanted)
    closed_over = [False] * ruled + list(wanted[ruled:])
    more = _pull_back_region(op.body, inputs, [*given[:count], *nothing[count:]], closed_over)
    if any(given[:count]) and any(wanted[:ruled]):
        dys = [
            astype(total(terms, y), y.dtype) if is_differentiable(y) else zeros_like(y)
            for terms, y in zip(given, op.results[:count], strict=False)
        ]
        # A rule may have effects, since this is its first run.
        copier = Copier(current_scope(), fresh_names=True)
        arguments = [*dys, *op.results[count:]]
        for parameter, x in zip(op.backward.parameters, arguments, strict=True):
            copier.bind(parameter, x)
            copier.operations[parameter.op] = ()
        copier.copy_all(op.backward.live.operations)
        for i, gradient in enumerate(op.backward.results):
            more[i] = [fitted(copier.value(gradient), op.xs[i])] if wanted[i] else []
    return [[*a, *b] for a, b in zip(found, more, strict=True)]


REGION_RULES.update(
    {
        Call: _call,
        Checkpoint: _checkpoint,
        Cond: _cond,
        CustomGradient: _custom,
        Recompute: _checkpoint,
        Scan: scans.pull_back,
        While: loops.pull_back,
    }
)
