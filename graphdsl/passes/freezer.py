"""Turns variables, and the other state that ops read from a session, into constants."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from graphdsl.array.sharding import Shard
from graphdsl.array.sources import Identity, IdentityN, constant
from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import attributed_to
from graphdsl.ir.names import legalised
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.operands import prepare
from graphdsl.ir.scope import Environment, Scope
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes import copies
from graphdsl.passes.extraction import part_of, size_givers
from graphdsl.passes.freezable import Freezable, Freezing
from graphdsl.variables import ReadVariable, VariableOp


def _const(value: Array) -> Spec:
    return spec_of(Const, {"value": ArrayAttr.convert(value)})


class _Freezer(copies.Copier):
    """A copier that replaces each variable by a constant, and each read of it by an Identity.

    A region that was given a variable's handle is given that constant, since a copied region's
    parameters take the types of its new inputs. A Freezable op builds its own replacement.
    """

    def __init__(
        self, held: Mapping[Operation, Array], used: Collection[Output], run: RunContext
    ) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._held, self._used, self._run = held, used, run
        self._state: dict[str, Spec] = {}
        self._constants: dict[tuple[Environment, str], Output] = {}

    def spec(self, old: Operation) -> Spec:
        return spec_of(Identity, {}) if old.is_a(ReadVariable) else super().spec(old)

    def visit(self, old: Operation) -> None:
        if old in self._held:
            self._replace_variable(old)
        elif isinstance(op := old.signature.op, Freezable):
            with attributed_to(old.location):
                self._replace_by_hook(old, op)
        else:
            self.copy(old)

    def _replace_variable(self, old: Operation) -> None:
        spec = _const(self._held[old])
        if (sharding := old.attrs["sharding"]) is None:
            self.merge(old, self.add(old, spec, ()))
        else:
            whole = self.add(old, spec, (), f"{old.path}/frozen")
            self.merge(old, self.add(old, spec_of(Shard, {"sharding": sharding}), whole.outputs))

    def _replace_by_hook(self, old: Operation, op: Freezable) -> None:
        """Builds the op's replacement under its name, and gives each output the name it had."""
        plain = self.scope.under(
            self.scope.env.names_under(f"{self.scope.names.reserve(old.path)}/")
        )
        earlier = [new for each in old.control_inputs for new in self.operations[each]]
        inputs = op.schema.grouped([self.value(x) for x in old.inputs], old.spec.arity)
        freezing = Freezing(self._run, functools.partial(self._constant, plain))
        with plain.with_control_dependencies(earlier).with_device(old.device):
            try:
                made = op.frozen(freezing, *inputs)
            except ValueFault as fault:
                raise fault.kind([old.location.diagnostic(old.name, str(fault))]) from None
            for x, y in zip(old.outputs, made, strict=True):
                if y is None and x in self._used:
                    reason = f"its output {x.name!r} is for training, so a frozen graph has none"
                    raise InvalidArgumentError([old.location.diagnostic(old.name, reason)])
            # An empty tensor keeps the place of each missing output, and so the others' names.
            outputs = [constant(np.empty(0, np.float32)) if y is None else y for y in made]
        if outputs:
            self.merge(old, self.add(old, *prepare(self.scope, IdentityN(outputs))))
        else:
            self.operations[old] = earlier

    def _constant(self, scope: Scope, key: str, read: Callable[[], Array]) -> Output:
        """A region is closed, so each has a Const op of its own. They all share one array."""
        if key not in self._state:
            self._state[key] = _const(read())
        if (scope.env, key) not in self._constants:
            made = scope.with_name(legalised(key)).apply(self._state[key], ())
            self._constants[scope.env, key] = made.outputs[0]
        return self._constants[scope.env, key]


def _check(operations: Sequence[Operation]) -> None:
    """Raises unless all the operations, among which are those of their regions, can be frozen."""
    if writes := [op for op in operations if op.writes_variable and not op.spec.regions]:
        reason = "it writes a variable, which a frozen graph cannot do"
        notes = ["hint: freeze outputs that only evaluate, such as a layer's with training=False"]
        raise InvalidArgumentError(op.location.diagnostic(op.name, reason, notes) for op in writes)
    for op in operations:
        if fault := op.signature.op.obstacle_to("freeze"):
            notes = [f"hint: {fault.hint}"]
            raise InvalidArgumentError([op.location.diagnostic(op.name, fault.reason, notes)])


def frozen(
    graph: Graph,
    outputs: Sequence[Output],
    values_of: Callable[[Sequence[Operation]], Mapping[Operation, Array]],
    run: RunContext,
) -> Graph:
    """A new graph of what `outputs` need, with each variable as the constant from `values_of`.

    A Freezable op reads its state through `run`.
    """
    operations = needed(outputs, (), initial_values=False)
    operations = needed(
        [*outputs, *size_givers(graph, set(operations), [])], (), initial_values=False
    )
    everything = list(nested(operations))
    _check(everything)
    used = {*outputs, *(x for op in everything for x in op.inputs)}
    used.update(x for op in everything for region in op.spec.regions for x in region.results)
    copier = _Freezer(values_of([op for op in operations if op.is_a(VariableOp)]), used, run)
    copier.copy_all(operations)
    new = copies.finish(copier, graph)
    if any(op.is_a(Freezable) for op in operations):
        # An input that a replacement has no use for would pass for one of the graph's results.
        return part_of(new, [], [copier.value(x) for x in outputs])
    return new
