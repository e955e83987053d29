"""StableHLO text for users and for other compilers."""

from collections.abc import Mapping, Sequence

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir import diagnostics
from graphdsl.ir.nodes import Output, SupportsOutput
from graphdsl.ir.resolve import distinct_inputs, graph_of, outputs_of
from graphdsl.ir.shapes import TensorType, read_sizes
from graphdsl.ir.specialise import Specialiser, prune
from graphdsl.lower.builder import Target
from graphdsl.lower.module import fits_device, lower, runs_on_device


def to_stablehlo(
    inputs: Sequence[SupportsOutput],
    outputs: Sequence[SupportsOutput],
    dims: Mapping[str, int] | None = None,
) -> str:
    """The text of a self-contained StableHLO module, whose `main` maps inputs to outputs.

    `dims` gives every size that is not static. The module cannot raise, so it clips an index that
    is out of range.
    """
    graph = graph_of(inputs, outputs)
    arguments, results = distinct_inputs(graph, inputs), outputs_of(graph, outputs)
    operations = prune(results, arguments)
    on_host = [op for op in operations if not runs_on_device(op)]
    on_host += [x.op for x in arguments if not fits_device(x)]
    if on_host:
        reason = "this op runs on the host, so it has no StableHLO"
        raise UnimplementedError(diagnostics.of_values(op, op.signature, reason) for op in on_host)
    sizes = read_sizes(dims or {})
    specialiser = Specialiser({x: _static_type(x, sizes) for x in arguments}, sizes)
    return lower(operations, specialiser, arguments, results, Target(standalone=True)).text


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
