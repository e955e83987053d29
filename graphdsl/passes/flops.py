"""Counts the arithmetic in an op, through its expansion or its regions."""

from collections.abc import Iterable

from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.regions import Region, RegionOp
from graphdsl.ir.types.sizes.dims import Size, is_unnamed, total
from graphdsl.passes.expansion import body_of

Counted = dict[Signature | Region, Size | None]


def flops_of(subject: Signature | Region, known: Counted) -> Size | None:
    """The FLOPs in an op or in one call of a region, or None if its types do not determine them.

    `known` is a memo, which callers may share between calls.
    """
    if subject not in known:
        parts = list(_parts(subject, known))
        counted = [part for part in parts if part is not None and not is_unnamed(part)]
        known[subject] = total(counted) if len(counted) == len(parts) else None
    return known[subject]


def _parts(subject: Signature | Region, known: Counted) -> Iterable[Size | None]:
    if isinstance(subject, Region):
        return (flops_of(op.signature, known) for op in subject.live.operations)
    if isinstance(subject.op, RegionOp):
        each = [flops_of(region, known) for region in subject.spec.regions]
        counted = [count for count in each if count is not None]
        return [subject.op.total_flops(counted) if counted == each else None]
    if any(map(is_incomplete, subject.operands)):
        return [None]
    if not subject.op.defines("flops") and (body := body_of(subject)):
        return (flops_of(op.signature, known) for op in body.operations)
    return [subject.op.flops()]
