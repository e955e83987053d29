"""The validation pass: every independent fault, and none that only follows from another."""

from collections.abc import Iterable, Sequence

from graphdsl.errors import Diagnostic, UnimplementedError
from graphdsl.ir import diagnostics, dtypes, recovery
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.recovery import Possible
from graphdsl.ir.rules import Requirement
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.signature import Signature
from graphdsl.ir.sites import here
from graphdsl.ir.sizes import solver
from graphdsl.ir.sizes.clashes import find_clashes

_Need = tuple[Operation, Requirement]


def refuse_mesh(mesh: object) -> None:
    if mesh is not None:
        raise UnimplementedError(here("meshes are not supported, so mesh must be None"))


def faults(operations: Iterable[Operation]) -> list[Diagnostic]:
    found: dict[Operation, Diagnostic] = {}
    doubtful: dict[Output, Possible] = {}  # the values downstream of a fault
    needs: dict[solver.Clause, _Need] = {}
    tracer = diagnostics.Tracer()
    for operation in operations:
        signature = operation.signature
        if doubtful and any(x in doubtful for x in operation.inputs):
            outcome = recovery.downstream(signature.spec, _possible_operands(operation, doubtful))
            if not isinstance(outcome, Signature):
                pairs = zip(operation.outputs, outcome, strict=False)
                doubtful.update((x, types) for x, types in pairs if types != (x.type,))
                continue
            signature = outcome
        if signature.fault:
            found[operation] = diagnostics.of_fault(operation, signature, tracer)
            possible = recovery.after_fault(signature, operation.outputs)
            doubtful.update(zip(operation.outputs, possible, strict=True))
        for need in signature.requirements:
            needs.setdefault(need.condition.clause, (operation, need))
    for clash in find_clashes(list(needs)):
        *earlier, last = (needs[clause] for clause in clash)
        found.setdefault(last[0], _of_clash(last, earlier, tracer))
    return [found[operation] for operation in sorted(found, key=lambda op: op.position)]


def _possible_operands(
    operation: Operation, doubtful: dict[Output, Possible]
) -> tuple[Possible, ...]:
    possible = [doubtful.get(x, (x.type,)) for x in operation.inputs]
    if any(types[0].dtype is dtypes.UNKNOWN for types in possible):
        for position, x in enumerate(operation.inputs):
            # A literal, which the same call made, took its dtype from a guess.
            if not x.op.inputs and x.op.site is operation.site:
                possible[position] = (TensorType(dtypes.UNKNOWN, x.shape),)
    return tuple(possible)


def _of_clash(last: _Need, earlier: Sequence[_Need], tracer: diagnostics.Tracer) -> Diagnostic:
    operation, need = last
    others = " and ".join(f"{other.name} requires {theirs.condition}" for other, theirs in earlier)
    notes = [diagnostics.typed_call(operation, operation.signature, need.sizes)]
    notes += tracer.notes(operation, operation.signature, need.sizes)
    for other, theirs in earlier:
        call = diagnostics.typed_call(other, other.signature, theirs.sizes).removeprefix("op: ")
        notes.append(f"{other.name} is {call} at {other.site}")
    reason = f"it requires {need.condition}, but {others}, and no sizes satisfy them together"
    return operation.site.diagnostic(operation.name, reason, notes)
