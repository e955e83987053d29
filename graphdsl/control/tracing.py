"""Turns a Python function into a region, by calling it once on parameters."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from graphdsl._util import trees
from graphdsl.array.sources import Identity
from graphdsl.host.op import role_of
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.operands import lift, prepare
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope
from graphdsl.ir.traversal import nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.random import keys
from graphdsl.variables import ReadVariable


@attrs.define(eq=False)
class Trace:
    """A region that is traced from a Python function, and the inputs that its op must pass in."""

    region: Region
    scope: Scope
    parameters: list[Output]
    returned: Any = None

    @staticmethod
    def start(outer: Scope, name: str, types: Sequence[tuple[str, TensorType]]) -> "Trace":
        region = Region(outer.env, name)
        parameters = [region.parameter(type_, called) for called, type_ in types]
        inherited = {name: getattr(outer, name) for name in ("device", "location", "metadata")}
        return Trace(region, attrs.evolve(region.scope, **inherited), parameters)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.scope:
            self.returned = function(*arguments)
        return self.returned

    def tensors(self, nest: Any, beside: Sequence[DType | None] = ()) -> list[Output]:
        """The leaves of what a function returned, as tensors of the region."""
        found = tensors(self.scope, nest, self.region.name, beside)
        return [self.scope.own(x, self.region.name) for x in found]

    def whole_call(self, function: Callable[[Sequence[Output]], Any]) -> None:
        """Traces and finishes a region that an op calls once."""
        results = self.tensors(self.call(function, self.parameters))
        hoist_reads(self)
        self.close(results)

    def close(self, results: Sequence[Output], key_at: int | None = None) -> None:
        """Finishes the region, whose parameters are the explicit ones and then the captures.

        A random key, if the region needs one, goes at `key_at`, or else between the two groups.
        """
        own, key = list(self.parameters), self.region.random_key
        if key is not None:
            own.insert(len(own) if key_at is None else key_at, key)
        self.region.close(results, [*own, *self.region.captured.values()])

    def discard(self) -> None:
        """Gives up the region, and frees its name and those of the regions inside it."""
        inner = (each for op in nested(self.region.operations) for each in op.spec.regions)
        for region in (self.region, *inner):
            if f"{region.name}/".startswith(f"{self.region.name}/"):
                self.region.root.region_names.release(region.name, region.name)
        self.region.is_open = False

    def captures(self, scope: Scope) -> list[Output]:
        """The inputs for the captured parameters. A variable that is only read is read here."""
        return [
            ReadVariable.create(scope.unnamed, x).value if x.dtype is not inner.dtype else x
            for x, inner in self.region.captured.items()
        ]

    def inputs(self, scope: Scope) -> list[Output]:
        """The inputs after the explicit ones, for a region that is called once."""
        key = [] if self.region.random_key is None else [keys.split(scope)]
        return key + self.captures(scope)


def tensors(
    scope: Scope, nest: Any, op_name: str, beside: Sequence[DType | None] = ()
) -> list[Output]:
    leaves = trees.leaves(nest)
    kinds = beside if len(beside) == len(leaves) else [None] * len(leaves)
    return [lift(scope, leaf, kind, op_name) for leaf, kind in zip(leaves, kinds, strict=True)]


def check_function(function: Any, role: str, op_name: str) -> None:
    if not callable(function):
        raise misuse(f"{role} must be a function, such as a lambda, not {function!r}", op_name)


def check_call(function: Any, role: str, op_name: str, *parameters: str) -> None:
    """Raises MisuseError unless `function` can be called with one argument for each parameter."""
    check_function(function, role, op_name)
    try:
        inspect.signature(function).bind(*parameters)
    except ValueError:  # some built-in functions have no signature
        pass
    except TypeError as error:
        raise misuse(f"it calls {role}({', '.join(parameters)}): {error}", op_name) from None


def hoist_reads(*traces: Trace) -> None:
    """Passes in the value of each variable that none of an op's regions writes.

    That leaves most regions free of state, so that a gradient can run them again.
    """
    readers: dict[Output, list[Operation]] = {}
    for operation in (op for trace in traces for op in trace.region.operations):
        for x in operation.inputs:
            if x.dtype.referent:
                readers.setdefault(x, []).append(operation)
    captures = [
        (trace.region, x, inner)
        for trace in traces
        for x, inner in trace.region.captured.items()
        if inner in readers
    ]
    written = {
        x for _, x, inner in captures if not all(op.is_a(ReadVariable) for op in readers[inner])
    }
    for region, x, inner in captures:
        if x not in written:
            region.pass_by_value(inner, readers[inner], spec_of(Identity, {}))


def hoist_from_loop(*traces: Trace) -> None:
    """The same, but for a loop that takes items: other runs may write between its turns."""
    inside = nested(op for trace in traces for op in trace.region.operations)
    if not any(role_of(op) == "takes" for op in inside):
        hoist_reads(*traces)


class Named:
    """Reserves an op's name before its regions are traced, since their names start with it."""

    def __init__(self, scope: Scope, op_class: type[Op]) -> None:
        self.scope = scope.unnamed
        self.name = scope.claim(op_class.OP_NAME)
        self.traces: list[Trace] = []

    def trace(self, part: str, types: Sequence[tuple[str, TensorType]] = ()) -> Trace:
        self.traces.append(Trace.start(self.scope, f"{self.name}/{part}", types))
        return self.traces[-1]

    def add(self, op: Op) -> tuple[Output, ...]:
        spec, inputs = prepare(self.scope, op)
        scope = self.scope
        if after := [each for region in spec.regions for each in region.after]:
            scope = scope.with_control_dependencies([*scope.control_dependencies, *after])
        return scope.apply(spec, inputs, self.name.removeprefix(scope.names.prefix)).outputs


def like(nest: Any, outputs: Sequence[Any]) -> Any:
    """`outputs`, arranged in the lists, tuples and dicts of `nest`."""
    return trees.refilled(nest, iter(outputs))


def lifted(scope: Scope, nest: Any) -> Any:
    """`nest` with each leaf converted to a tensor."""
    return like(nest, tensors(scope, nest, ""))


def predicate_fault(type_: TensorType, what: str) -> Fault | None:
    if type_.dtype is dtypes.bool_ and not type_.shape.rank:
        return None
    hint = "reduce it with gd.any or gd.all" if type_.shape.rank else "compare it, as in x != 0"
    return Fault(f"{what} must be a bool scalar, not {type_}", hint=hint)


def truth(x: Any, what: str) -> bool:
    """The value of an eager predicate."""
    if not isinstance(x, Output):
        raise validation_error(f"{what} must be a bool scalar, not {x!r}")
    if fault := predicate_fault(x.type, what):
        raise validation_error(fault.reason, hint=fault.hint)
    return bool(x.as_tensor())


def open_type(x: Output, region: Region) -> TensorType:
    """The type of a result, with None for each size that the region decides."""
    return (
        TensorType(x.dtype, [None if region.decides(n) else n for n in x.shape])
        if x.rank
        else x.type
    )


def used_size_names(scope: Scope) -> set[str]:
    """The graph's own set of the names that its ops need values for."""
    return scope.env.size_names.used if isinstance(scope.env, Graph) else set()
