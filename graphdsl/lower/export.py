"""A part of a graph as a module that needs no session."""

from collections.abc import Mapping, Sequence

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.check.validation import prune
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetches_of, graph_of
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import declared_symbols, nested, running
from graphdsl.ir.types.dtypes import NUMBER_OR_BOOL
from graphdsl.ir.types.shapes import TensorType, read_sizes
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.lower.module import Module, lower
from graphdsl.lower.registry import USES_TOKEN, runs_on_device
from graphdsl.lower.target import Target

_ON_HOST = "runs on the host, so it has no StableHLO"


class Standalone:
    """A part of a graph that needs no session. Each op that does need one is refused by name."""

    def __init__(
        self,
        inputs: Sequence[SupportsOutput],
        outputs: Sequence[SupportsOutput | Operation],
        allows_feeds: bool,
        gives_status: bool = False,
    ) -> None:
        if not isinstance(gives_status, bool):
            raise InvalidArgumentError(here(f"status is a bool, not {gives_status!r}"))
        self._gives_status = gives_status
        self.graph = graph = graph_of(inputs, outputs)
        self.inputs, fetches = distinct_inputs(graph, inputs), fetches_of(graph, outputs)
        self.outputs = [x for x in fetches if isinstance(x, Output)]
        operations = prune(fetches, self.inputs)
        self._block = Body(self.inputs, operations, self.outputs)
        self._feeds = [op for op in nested(operations) if op.op_class in USES_TOKEN]
        everything = list(running(operations))
        examples = {op.signature: op for op in everything}  # ops that are alike fare alike
        obstacles = {signature: _obstacle(op) for signature, op in examples.items()}
        refused = {op: reason for op in everything if (reason := obstacles[op.signature])}
        refused |= {x.op: _ON_HOST for x in self.inputs if x.dtype not in NUMBER_OR_BOOL}
        refused |= {op: "needs a session's queues" for op in self._feeds if not allows_feeds}
        if not refused:
            refused = {
                op: _ON_HOST for op in operations if op.spec.regions and not runs_on_device(op)
            }
        if refused:
            raise UnimplementedError(
                op.location.diagnostic(op.name, f"this op {reason}")
                for op, reason in refused.items()
            )

    def lowered(self, specialiser: Specialiser, precision: str) -> Module:
        target = Target(
            True, precision, has_token=bool(self._feeds), gives_status=self._gives_status
        )
        return lower(self._block, specialiser, target)


def _obstacle(operation: Operation) -> str:
    if fault := operation.signature.op.obstacle_to("export"):
        return fault.reason
    return "" if operation.spec.regions or runs_on_device(operation) else _ON_HOST


def at_sizes(
    arguments: Sequence[Output], dims: Mapping[str, int] | None, mesh: Mesh | None = None
) -> Specialiser:
    """A specialiser for the sizes in `dims`, which must make every argument static."""
    sizes = read_sizes(dims or {})
    return Specialiser({x: _static_type(x, sizes) for x in arguments}, Bindings(sizes), mesh)


def _static_type(x: Output, sizes: Mapping[str, int]) -> TensorType:
    own = {name: sizes[name] for name in sorted(declared_symbols([x])) if name in sizes}
    if x.rank is None:
        reason = "its rank is unknown, and StableHLO needs a static shape"
    elif None in (shape := x.shape.evaluate(own)):
        open_sizes = ", ".join(
            str(size) for size, n in zip(x.shape, shape, strict=True) if n is None
        )
        reason = f"dims must give a value for {open_sizes} in {x.type}, and has {list(sizes)}"
    elif any(size < 0 for size in shape if size):
        reason = f"dims makes a size of {x.type} negative: {list(shape)}"
    else:
        return TensorType(x.dtype, shape)
    raise InvalidArgumentError([x.op.location.diagnostic(x.op.name, reason)])
