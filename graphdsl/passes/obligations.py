"""What a rewrite must keep beside the values: requirements, checks and effects."""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from weakref import WeakKeyDictionary

from graphdsl._util import trees
from graphdsl.array.sizes import Require
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.signature import Body, Signature
from graphdsl.ir.scope import Scope
from graphdsl.ir.traversal import running
from graphdsl.ir.types.sizes.dims import from_poly
from graphdsl.ir.types.sizes.solver import Clause
from graphdsl.passes.edits import Edit
from graphdsl.passes.expansion import body_of
from graphdsl.variables import ReadVariable

_MOST_SKIPPED = 64  # ops, between a tensor that is dropped and those behind it that must stay

_has_inner_check: WeakKeyDictionary[Signature, bool] = WeakKeyDictionary()


def has_check(operation: Operation) -> bool:
    """Whether the values of its operands may fail a run."""
    op_class, signature = operation.op_class, operation.signature
    if op_class.defines("checks_values") and op_class.wrap(operation).checks_values():
        return True
    if not (op_class.defines("expand") or signature.spec.regions):
        return False
    if signature not in _has_inner_check:
        bodies: list[Body | None] = [region.live for region in signature.spec.regions]
        inner = (op for body in bodies or [body_of(signature)] if body for op in body.operations)
        _has_inner_check[signature] = any(map(has_check, inner))
    return _has_inner_check[signature]


def dropped_check(
    edit: Edit, old: Collection[Operation], new: Collection[Operation]
) -> Operation | None:
    """An old op with a check, which no new op of its kind makes on the same values."""
    if not (checking := [op for op in old if has_check(op)]):
        return None
    numbers: dict[Hashable, int] = {}

    @functools.cache
    def value_of(x: Output) -> Hashable:
        """The same for two tensors that these ops compute alike."""
        now = edit.current(x)
        if now.op not in old and now.op not in new:
            return id(now)
        recipe = now.op.spec, now.index, *map(value_of, now.op.inputs)
        return (numbers.setdefault(recipe, len(numbers)),)

    def check_of(op: Operation) -> Hashable:
        # Of an op that takes indices, only those are checked, against the other operands' shapes.
        schema, groups = op.op_class.schema, op.named_inputs
        indices = [f.name for f in schema.inputs if not f.annotation.SHARES_DTYPE]
        checked = indices if indices and op.op_class.is_builtin() else list(groups)
        values = (value_of(x) for name in checked for x in trees.leaves(groups[name]))
        return op.spec, *values, *(x.shape for x in op.inputs)

    kept = [check_of(op) for op in new if has_check(op)]
    return next((op for op in checking if check_of(op) not in kept), None)


def requirements_of(operations: Iterable[Operation]) -> dict[Clause, None]:
    needs = (
        n for op in operations for n in (*op.signature.requirements, *borrowed_requirements(op))
    )
    return dict.fromkeys(need.condition.clause for need in needs)


def with_requirements(scope: Scope, x: Output, clauses: Iterable[Clause]) -> Output:
    """`x`, by way of an op for each clause that requires it."""
    for clause in clauses:
        sizes, relations = zip(*((from_poly(poly), sign) for poly, sign in clause), strict=True)
        x = Require.create(scope, x, sizes, relations).y
    return x


class Ancestry:
    """Finds the ops that must still run when a replacement does not read all that its match did."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._has_any: dict[Operation, bool] = {}
        """Whether an op, or any behind it, has an obligation."""

    def still_needed(
        self, dropped: Sequence[Operation], read: Collection[Operation]
    ) -> list[Operation]:
        """Some ops whose running keeps every obligation behind `dropped`, given that `read` run."""
        found, pending, seen = [], list(dropped), set(read)
        for operation in pending:
            if operation in seen or not self._has_any_behind(operation):
                continue
            seen.add(operation)
            before = self._edit.needs(operation)
            if _has_own(operation) or len(pending) + len(before) > _MOST_SKIPPED:
                found.append(operation)
            else:
                pending += before
        return found

    def _has_any_behind(self, last: Operation) -> bool:
        known, pending = self._has_any, [last]
        while pending:
            if (operation := pending[-1]) not in known:
                before = self._edit.needs(operation)
                if missing := [each for each in before if each not in known]:
                    pending += missing
                    continue
                known[operation] = any(map(known.get, before)) or _has_own(operation)
            pending.pop()
        return known[last]


def _has_own(operation: Operation) -> bool:
    """Whether it may do more than give values. An unknown rank hides what an op requires."""
    if operation.spec.effects != "none" and not operation.is_a(ImplicitInput, ReadVariable):
        return True
    inside = list(running([operation]))
    is_vague = any(is_incomplete(x.type) for op in inside for x in op.inputs)
    return is_vague or bool(requirements_of(inside)) or has_check(operation)
