"""What a rewrite must keep beside the values: requirements, checks and effects."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from weakref import WeakKeyDictionary

from graphdsl.array.sizes import Require
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.signature import Body, Signature
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.sizes.dims import from_poly
from graphdsl.ir.types.sizes.solver import Clause
from graphdsl.passes.edits import Edit
from graphdsl.passes.expansion import body_of
from graphdsl.variables import ReadVariable

_MOST_SKIPPED = 64  # ops, between a tensor that is dropped and those behind it that must stay

_inner_checks: WeakKeyDictionary[Signature, Counter[str]] = WeakKeyDictionary()


def checks_of(operations: Iterable[Operation]) -> Counter[str]:
    """How many checks on values the ops make, by the type of the primitive that makes each."""
    found: Counter[str] = Counter()
    for op in operations:
        op_class = op.op_class
        if op_class.defines("checks_values") and op_class.wrap(op).checks_values():
            found[op.type] += 1
        elif op_class.defines("expand") or op.spec.regions:
            found.update(_checks_inside(op.signature))
    return found


def _checks_inside(signature: Signature) -> Counter[str]:
    if signature not in _inner_checks:
        bodies: list[Body | None] = [region.live for region in signature.spec.regions]
        bodies = bodies or [body_of(signature)]
        found = checks_of(op for body in bodies if body for op in body.operations)
        if not all(bodies) and any(map(is_incomplete, signature.operands)):
            found[signature.spec.op_class.OP_NAME] += 1  # nothing shows that it has none
        _inner_checks[signature] = found
    return _inner_checks[signature]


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
        self._matters: dict[Operation, bool] = {}

    def still_needed(
        self, dropped: Sequence[Operation], read: Collection[Operation]
    ) -> list[Operation]:
        """Some ops whose running keeps every obligation behind `dropped`, given that `read` run."""
        found, pending, seen = [], list(dropped), set(read)
        for operation in pending:
            if operation in seen or not self._has_any_behind(operation):
                continue
            seen.add(operation)
            if _has_own(operation) or len(pending) > _MOST_SKIPPED:
                found.append(operation)
            else:
                pending += self._edit.needs(operation)
        return found

    def _has_any_behind(self, last: Operation) -> bool:
        known, pending = self._matters, [last]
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
    acts = operation.spec.effects != "none" and not operation.is_a(ImplicitInput, ReadVariable)
    return acts or bool(requirements_of([operation]) or checks_of([operation]))
