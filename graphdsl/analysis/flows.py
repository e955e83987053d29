"""The edges that a picture shows, which lead into regions and out of them."""

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.regions import RegionOp


def flows(operation: Operation) -> list[tuple[Output, Operation]]:
    """An op's edges as (tensor, reader). Operands enter its regions, and their results return."""
    regions = operation.spec.regions
    if not regions:
        return [(x, operation) for x in (*operation.inputs, *operation.env.size_tensors(operation))]
    op = type(operation.signature.op).wrap(operation)
    assert isinstance(op, RegionOp)
    passed = [
        pair
        for region, xs in zip(regions, op.arguments().values(), strict=True)
        for pair in zip(xs, region.parameters, strict=False)
    ]
    entering = {x for x, _ in passed}
    own = [x for x in operation.inputs if x not in entering] + [
        x for r in regions for x in r.results
    ]
    return [*((x, inner.op) for x, inner in passed), *((x, operation) for x in own)]
