"""Gradients through branches, loops and functions. Each runs the region again, then backwards."""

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
    """The results that have a gradient, and pass it on to a wanted input."""
    active = varying(region, wanted)
    return [y for y, parts in zip(region.results, given, strict=True) if parts and y in active]


def _through(
    region: Region,
    inputs: Sequence[Output | None],
    given: Sequence[Cotangents],
    wanted: Sequence[bool],
) -> list[Cotangents]:
    return Replay(region, inputs, outputs=_reached(region, given, wanted)).pull_back(given, wanted)


def _call(op: Call, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    inputs = [None if x.dtype.referent else x for x in op.inputs]
    return list(map(unpacked, backwards(op.body, inputs, list(map(packed, given)), tuple(wanted))))


@function
def backwards(
    region: Region, inputs: Sequence[Output | None], given: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """A function, so that the calls which share a region share its gradient too."""
    return list(map(packed, _through(region, inputs, list(map(unpacked, given)), wanted)))


def _cond(op: Cond, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    dense: list[Cotangents] = [
        [total(parts, y)] if parts else [] for parts, y in zip(given, op.results, strict=True)
    ]
    targets = dict.fromkeys(x for x, want in zip(op.op.inputs, wanted, strict=True) if want)

    def backwards_through(region: Region, inputs: Sequence[Output]) -> Callable[[], list[Output]]:
        def branch() -> list[Output]:
            found: dict[Output, Cotangents] = {x: [] for x in targets}
            pulled = _through(region, inputs, dense, [x in targets for x in inputs])
            for x, parts in zip(inputs, pulled, strict=True):
                found.get(x, []).extend(parts)
            return [total(parts, x) for x, parts in found.items()]

        return branch

    made = cond(
        op.pred,
        backwards_through(op.if_true, op.true_inputs),
        backwards_through(op.if_false, op.false_inputs),
    )
    unclaimed = dict(zip(targets, made, strict=True))  # both branches may list one tensor
    return [[fitted(unclaimed.pop(x), x)] if x in unclaimed else [] for x in op.op.inputs]


def _while(op: While, given: Sequence[Cotangents], wanted: Sequence[bool]) -> Sequence[Cotangents]:
    reason = "a while_loop has no gradient, since it does not keep the state of each turn"
    raise no_gradient(op.op, reason, "use gd.scan, whose number of steps is known")


REGION_RULES.update({Call: _call, Cond: _cond, While: _while, Scan: scans.pull_back})
