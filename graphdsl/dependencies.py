"""Ops that are there for their control inputs: running one of them runs others."""

from collections.abc import Iterable
from typing import Any

from graphdsl._util import trees
from graphdsl.array.sources import Identity
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.scope import Scope, foreign, scope_for
from graphdsl.ir.traversal import nested
from graphdsl.variables import NoOp


class AfterUpdates(Identity):
    """Returns `x` unchanged. Its control inputs update a layer's state, such as running statistics.

    A gradient of anything that is computed from it runs them too, even if it has no use for `x`.
    """

    def expand(self, scope: Scope) -> Output:
        return self.x


def has_updates(operations: Iterable[Operation]) -> bool:
    """Whether any of the operations, or any in their regions, updates a layer's state."""
    return any(op.is_a(AfterUpdates) for op in nested(operations))


def after(scope: Scope, earlier: Iterable[Operation | Output]) -> Scope:
    """`scope` with more control dependencies."""
    return scope.with_control_dependencies([*scope.control_dependencies, *earlier])


def group(*fetches: Any, name: str | None = None) -> Operation:
    """One operation that runs all of `fetches`, and the scope's control dependencies.

    Each is a tensor, an operation or a variable, or lists, tuples and dicts of them. They run once
    each, in the order in which they were made. Fetching the group gives None, so no value is copied
    from the device.

    >>> with gd.Graph() as graph:
    ...     count, total = gd.variable(0), gd.variable(0.0)
    ...     record = gd.group(count.assign_add(1), total.assign_add(2.5))
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(record)
    >>> session.run([count, total])
    [array(1, dtype=int32), array(2.5, dtype=float32)]
    """
    operations = []
    for each in trees.flatten(fetches):
        operation = each.op if isinstance(each, Output | Op) else each
        if not isinstance(operation, Operation):
            raise misuse(f"it takes tensors, operations and variables, not {each!r:.60}", "group")
        operations.append(operation)
    scope = scope_for((), name, operations[0].env if operations else None)
    for operation in operations:
        if operation.env is not scope.env and not scope.env.sees(operation.env):
            raise validation_error(foreign(operation), "group")
    return NoOp.create(after(scope, operations)).op
