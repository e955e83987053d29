"""A part of a graph as a module that needs no session."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.check.validation import prune
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetches_of, graph_of, refuse_assumed
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import Block, declared_symbols, nested, running
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL
from graphdsl.ir.types.shapes import TensorType, read_sizes
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import Dim, Size, within_limits
from graphdsl.lower.module import Module, lower
from graphdsl.lower.registry import USES_TOKEN, runs_on_device
from graphdsl.lower.symbolic.inputs import Inputs, axis_size
from graphdsl.lower.symbolic.module import lower_for_all_sizes
from graphdsl.lower.target import Target
from graphdsl.passes import copies
from graphdsl.passes.extraction import part_of

Weights: TypeAlias = Literal["inline", "arguments", "omitted"]

_ON_HOST = "runs on the host, so it has no StableHLO"
_DECIDED_BY_THE_RUN = (
    "gives a size that only the run decides, and a module's follow from its inputs'"
)


class Standalone:
    """A part of a graph that needs no session. Each op that does need one is refused by name."""

    def __init__(
        self,
        inputs: Sequence[SupportsOutput],
        outputs: Sequence[SupportsOutput | Operation],
        allows_feeds: bool,
        gives_status: bool = False,
        weights: Weights = "inline",
        is_for_jax: bool = False,
    ) -> None:
        if weights not in get_args(Weights):
            reason = f"weights is one of {list(get_args(Weights))}, not {weights!r}"
            raise InvalidArgumentError(here(reason))
        if not isinstance(gives_status, bool):
            raise InvalidArgumentError(here(f"status is a bool, not {gives_status!r}"))
        self._gives_status, self._weights_are, self._is_for_jax = gives_status, weights, is_for_jax
        self.graph = graph = graph_of(inputs, outputs)
        self.inputs, fetches = distinct_inputs(graph, inputs), fetches_of(graph, outputs)
        self.outputs = [x for x in fetches if isinstance(x, Output)]
        operations = prune(fetches, self.inputs)
        refuse_assumed(self.inputs, operations)
        self._fetches, self._allows_feeds = fetches, allows_feeds
        taken = dict.fromkeys(weights_of(operations) if weights == "arguments" else ())
        self.weights = list(taken)
        """The constants that the module takes after its inputs."""
        self._block = Body(
            [*self.inputs, *(op.outputs[0] for op in taken)],
            [op for op in operations if op not in taken],
            self.outputs,
        )
        self._feeds = [op for op in nested(operations) if op.op_class in USES_TOKEN]
        everything = list(running(operations))
        examples = {op.signature: op for op in everything}  # ops that are alike fare alike
        obstacles = {signature: obstacle(op) for signature, op in examples.items()}
        refused = {op: reason for op in everything if (reason := obstacles[op.signature])}
        refused |= {x.op: _ON_HOST for x in self.inputs if x.dtype not in NUMERIC_OR_BOOL}
        refused |= {op: "needs a session's queues" for op in self._feeds if not allows_feeds}
        undecided = [op for op in everything if op.spec.regions and op.signature.unnamed]
        if not refused and not undecided:
            refused = {
                op: _ON_HOST for op in operations if op.spec.regions and not runs_on_device(op)
            }
        if refused:
            raise _refusal(refused)
        self._undecided = undecided
        """The branches and loops whose sizes the run decides, unless the inputs' sizes do."""

    def lowered(self, dims: Mapping[str, int] | None, precision: str) -> Module:
        """The module for the sizes in `dims`, and for all values of the other names."""
        sizes = read_sizes(dims or {})
        for name, symbol in self.graph.size_names.declared.items():
            for fits, bound in within_limits(sizes[name], symbol) if name in sizes else ():
                if not fits:
                    reason = f"dims has {name} = {sizes[name]}, but its bounds say {bound}"
                    raise InvalidArgumentError(here(reason))
        types = types_at(self.inputs, sizes)
        return self.lowered_for(types, precision, sizes, asserts_sizes=not self._gives_status)

    def lowered_for(
        self,
        types: Mapping[Output, TensorType],
        precision: str,
        dims: Mapping[str, int] | None = None,
        asserts_sizes: bool = True,
    ) -> Module:
        """The module for arguments of `types`, in which a size is an integer or an `axis_size`."""
        if self._undecided:
            return self._at(types, dims or {}).lowered(None, precision)
        target = Target(
            True,
            precision,
            is_pure=not self._is_for_jax,
            has_token=bool(self._feeds),
            gives_status=self._gives_status,
            asserts_sizes=asserts_sizes,
            omits_constants=self._weights_are == "omitted",
            weight_names=[op.name for op in self.weights],
        )
        types = {**types, **{op.outputs[0]: op.outputs[0].type for op in self.weights}}
        return lowered_block(self._block, types, dims or {}, target)

    def _at(self, types: Mapping[Output, TensorType], dims: Mapping[str, int]) -> "Standalone":
        """A copy with static inputs, in which sizes that differed only by name turn out equal."""
        part = self
        if all(type_.is_static for type_ in types.values()):
            copier = copies.new_copier()
            copier.sizes.update(Specialiser(types, Bindings(dims)).sizes.values)
            retyped = {x: (type_.dtype, type_.shape) for x, type_ in types.items()}
            part_of(self.graph, retyped, self._fetches, copier)
            ends = [
                copier.values[x] if isinstance(x, Output) else copier.operations[x][0]
                for x in self._fetches
            ]
            inputs = [copier.values[x] for x in self.inputs]
            options = self._allows_feeds, self._gives_status, self._weights_are, self._is_for_jax
            part = Standalone(inputs, ends, *options)
        if part._undecided:
            raise _refusal(dict.fromkeys(part._undecided[:1], _DECIDED_BY_THE_RUN))
        return part


def lowered_block(
    block: Block, types: Mapping[Output, TensorType], dims: Mapping[str, int], target: Target
) -> Module:
    """The module for arguments of `types`, which is static if they are."""
    if all(type_.is_static for type_ in types.values()):
        return lower(block, Specialiser(types, Bindings(dims)), target)
    return lower_for_all_sizes(block, Inputs(types, dims), target)


def types_at(arguments: Sequence[Output], sizes: Mapping[str, int]) -> dict[Output, TensorType]:
    """The types of a module's arguments, with an `axis_size` wherever `sizes` leaves one open."""
    numbers = itertools.count()
    return {x: _type_at(x, sizes, lambda size: axis_size(next(numbers))) for x in arguments}


def weights_of(operations: Sequence[Operation]) -> list[Operation]:
    """The constants that are large enough to be worth an argument."""
    constants, most = (op for op in operations if op.is_a(Const)), Target().largest_inline
    return [op for op in constants if compact(op.attrs["value"]).nbytes > most]


def _refusal(reasons: Mapping[Operation, str]) -> UnimplementedError:
    return UnimplementedError(
        op.location.diagnostic(op.name, f"this op {reason}") for op, reason in reasons.items()
    )


def obstacle(operation: Operation) -> str:
    if fault := operation.signature.op.obstacle_to("export"):
        return fault.reason
    return "" if operation.spec.regions or runs_on_device(operation) else _ON_HOST


def at_sizes(
    arguments: Sequence[Output], dims: Mapping[str, int] | None, mesh: Mesh | None = None
) -> Specialiser:
    """A specialiser for the sizes in `dims`, which must make every argument static."""
    sizes = read_sizes(dims or {})

    def static_type(x: Output) -> TensorType:
        type_ = _type_at(x, sizes, lambda size: size)
        if type_.is_static:
            return type_
        open_sizes = ", ".join(str(size) for size in type_.shape if isinstance(size, Dim))
        reason = f"dims must give a value for {open_sizes} in {x.type}, and has {list(sizes)}"
        raise InvalidArgumentError([x.op.location.diagnostic(x.op.name, reason)])

    return Specialiser({x: static_type(x) for x in arguments}, Bindings(sizes), mesh)


def _type_at(x: Output, sizes: Mapping[str, int], unknown: Callable[[Size], Size]) -> TensorType:
    """The type of `x` at `sizes`. `unknown` replaces each size that they leave open."""
    own = {name: sizes[name] for name in sorted(declared_symbols([x])) if name in sizes}
    if x.rank is None:
        reason = "its rank is unknown, and StableHLO needs one"
    elif any(size < 0 for size in (x.shape.evaluate(own)) if size):
        reason = f"dims makes a size of {x.type} negative: {list(x.shape.evaluate(own))}"
    else:
        pairs = zip(x.shape, x.shape.evaluate(own), strict=True)
        return TensorType(x.dtype, [unknown(size) if n is None else n for size, n in pairs])
    raise InvalidArgumentError([x.op.location.diagnostic(x.op.name, reason)])
