"""Gradients through `cond`, `scan` and function calls.

A region does not expose its intermediate values, so each rule runs the region again and then pulls
the cotangents back through that copy. The rules take the arguments of `reverse.RegionRule`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.autodiff import scans
from graphdsl.autodiff.cotangents import Cotangents, fitted, packed, total, unpacked
from graphdsl.autodiff.reverse import REGION_RULES, Replay, no_gradient, varying
from graphdsl.control.cond import Cond, cond
from graphdsl.control.function import Call, function
from graphdsl.control.scan import Scan
from graphdsl.control.while_loop import While
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region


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


def _while(op: While, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    reason = "a while_loop has no gradient, since it does not keep the state of each iteration"
    raise no_gradient(op.op, reason, "use gd.scan, whose number of steps is known")


REGION_RULES.update({Call: _call, Cond: _cond, While: _while, Scan: scans.pull_back})
