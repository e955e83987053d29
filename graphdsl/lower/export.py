"""StableHLO text for users and for other compilers."""

from collections.abc import Mapping, Sequence

from graphdsl.control.keys import RandomKey
from graphdsl.control.variables import VariableOp
from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.dtypes import NUMBER_OR_BOOL
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.regions import nested
from graphdsl.ir.resolve import distinct_inputs, fetches_of, graph_of
from graphdsl.ir.shapes import TensorType, read_sizes
from graphdsl.ir.sizes.bindings import Bindings
from graphdsl.ir.specialise import Specialiser, prune
from graphdsl.lower.builder import Target
from graphdsl.lower.feeds import FEED_OPS
from graphdsl.lower.module import lower
from graphdsl.lower.placing import runs_on_device
from graphdsl.taps.probes import DebugOp
from graphdsl.taps.tapping import running

_ON_HOST = "runs on the host, so it has no StableHLO"


def to_stablehlo(
    inputs: Sequence[SupportsOutput],
    outputs: Sequence[SupportsOutput | Operation],
    dims: Mapping[str, int] | None = None,
) -> str:
    """The text of a self-contained StableHLO module, whose `main` maps inputs to outputs.

    `dims` gives every size that is not static. The module cannot raise, so it clips an index that
    is out of range. An operation among the outputs, such as an outfeed, runs but gives no result.
    """
    graph = graph_of(inputs, outputs)
    arguments, fetches = distinct_inputs(graph, inputs), fetches_of(graph, outputs)
    operations, results = prune(fetches, arguments), [x for x in fetches if isinstance(x, Output)]
    refused = {op: reason for op in running(operations) if (reason := _obstacle(op))}
    refused |= {x.op: _ON_HOST for x in arguments if x.dtype not in NUMBER_OR_BOOL}
    if not refused:
        refused = {op: _ON_HOST for op in operations if not runs_on_device(op)}
    if refused:
        raise UnimplementedError(
            op.site.diagnostic(op.name, f"this op {reason}") for op, reason in refused.items()
        )
    specialiser = at_sizes(arguments, dims)
    has_feeds = any(op.signature.spec.op_class in FEED_OPS for op in nested(operations))
    target = Target(standalone=True, has_feeds=has_feeds)
    return lower(operations, specialiser, arguments, results, target).text


def _obstacle(operation: Operation) -> str:
    spec = operation.signature.spec
    if spec.op_class is VariableOp:
        return "is a variable, which a module cannot keep: use Session.freeze first"
    if spec.op_class is RandomKey:
        return "is the random key, and a module has no seed: list it among the inputs"
    if spec.effects == "writes" and issubclass(spec.op_class, DebugOp):
        return "publishes to a debug URL, which a module cannot do"
    return "" if spec.regions or runs_on_device(operation) else _ON_HOST


def at_sizes(
    arguments: Sequence[Output], dims: Mapping[str, int] | None, mesh: Mesh | None = None
) -> Specialiser:
    sizes = read_sizes(dims or {})
    return Specialiser({x: _static_type(x, sizes) for x in arguments}, Bindings(sizes), mesh)


def _static_type(x: Output, sizes: Mapping[str, int]) -> TensorType:
    if x.rank is None:
        reason = "its rank is unknown, and StableHLO needs a static shape"
    elif None in (shape := x.shape.evaluate(sizes)):
        open_sizes = ", ".join(
            str(size) for size, n in zip(x.shape, shape, strict=True) if n is None
        )
        reason = f"dims must give a value for {open_sizes} in {x.type}, and has {list(sizes)}"
    elif any(size < 0 for size in shape if size):
        reason = f"dims makes a size of {x.type} negative: {list(shape)}"
    else:
        return TensorType(x.dtype, shape)
    raise InvalidArgumentError([x.op.site.diagnostic(x.op.name, reason)])
