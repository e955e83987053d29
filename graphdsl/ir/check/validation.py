"""The validation pass, which reports every independent fault and none that follows from another."""

from collections.abc import Collection, Iterable, Sequence

from graphdsl.errors import Diagnostic, InvalidArgumentError, ValidationError
from graphdsl.ir.check import diagnostics, error_recovery
from graphdsl.ir.check.error_recovery import Possible
from graphdsl.ir.check.inference import on_mesh
from graphdsl.ir.locations import run_location
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.opdef.constraints import Requirement
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.clashes import find_clashes

_Need = tuple[Operation, Requirement]
_ANYTHING = (TensorType(dtypes.UNKNOWN, None),)


def faults(
    operations: Iterable[Operation], mesh: Mesh | None = None, inside: set[object] | None = None
) -> list[Diagnostic]:
    """Returns a diagnostic for each independent fault in `operations`, in the order of the graph.

    After a faulty op the types are uncertain, so a later op is reported only if it fails on every
    type that its operands might have. Requirements on sizes that cannot hold together are faults
    too, as are ops that do not fit `mesh`.

    `inside` is given when the operations are those of a region, and holds the regions already
    reported. A region might not run, so its requirements are not checked for clashes.
    """
    regions_seen = set() if inside is None else inside
    found: dict[Operation, list[Diagnostic]] = {}
    uncertain: dict[Output, Possible] = {}  # the values downstream of a fault
    needs: dict[solver.Clause, _Need] = {}
    tracer = diagnostics.Tracer()
    for operation in operations:
        signature = operation.signature
        is_uncertain = bool(uncertain) and any(x in uncertain for x in operation.inputs)
        if signature.spec.regions and (is_uncertain or signature.fault):
            uncertain.update(dict.fromkeys(operation.outputs, _ANYTHING))
            if not is_uncertain:
                found[operation] = _of_regions(operation, mesh, regions_seen)
            continue
        if is_uncertain:
            outcome = error_recovery.downstream(
                signature.spec, _possible_operands(operation, uncertain)
            )
            if not isinstance(outcome, Signature):
                pairs = zip(operation.outputs, outcome, strict=False)
                uncertain.update((x, types) for x, types in pairs if types != (x.type,))
                continue
            signature = outcome
        if mesh and not signature.fault:
            signature = on_mesh(signature, mesh)
            if misfits := _of_placing(operation, signature, mesh, regions_seen):
                found[operation] = misfits
                continue  # its types stand, so later ops are not uncertain
        if signature.fault:
            found[operation] = [diagnostics.of_fault(operation, signature, tracer)]
            possible = error_recovery.after_fault(signature, operation.outputs)
            uncertain.update(zip(operation.outputs, possible, strict=True))
        for need in signature.requirements:
            needs.setdefault(need.condition.clause, (operation, need))
    for clash in find_clashes(list(needs)) if inside is None else ():
        *earlier, last = (needs[clause] for clause in clash)
        found.setdefault(last[0], [_of_clash(last, earlier, tracer)])
    return [each for op in sorted(found, key=lambda op: op.position) for each in found[op]]


def _of_placing(
    operation: Operation, signature: Signature, mesh: Mesh, seen: set[object]
) -> list[Diagnostic]:
    """The ways in which an op, or an op in its regions, does not fit the mesh."""
    if signature.fault:
        return [diagnostics.of_fault(operation, signature)]
    if operation.device is not None:
        reason = f"it asks for device {operation.device}, but with a mesh every op is on all of it"
        return [operation.location.diagnostic(operation.name, reason)]
    fresh = [region for region in dict.fromkeys(signature.spec.regions) if region not in seen]
    seen.update(fresh)
    return [each for region in fresh for each in faults(region.operations, mesh, seen)]


def _of_regions(operation: Operation, mesh: Mesh | None, seen: set[object]) -> list[Diagnostic]:
    """The faults inside a faulty op's regions, or the op's own fault if they have none."""
    faulty = [region for region in operation.spec.regions if region.is_faulty]
    fresh = [region for region in dict.fromkeys(faulty) if region not in seen]
    seen.update(fresh)
    inner = [each for region in fresh for each in faults(region.operations, mesh, seen)]
    return inner if faulty else [diagnostics.of_fault(operation, operation.signature)]


def _possible_operands(
    operation: Operation, uncertain: dict[Output, Possible]
) -> tuple[Possible, ...]:
    """The types that each operand of an op after a fault might have."""
    possible = [uncertain.get(x, (x.type,)) for x in operation.inputs]
    if any(types[0].dtype is dtypes.UNKNOWN for types in possible):
        for position, x in enumerate(operation.inputs):
            # A literal, which the same call made, took its dtype from a guess.
            if not x.op.inputs and x.op.location is operation.location:
                possible[position] = (TensorType(dtypes.UNKNOWN, x.shape),)
    return tuple(possible)


def _of_clash(last: _Need, earlier: Sequence[_Need], tracer: diagnostics.Tracer) -> Diagnostic:
    """The diagnostic for a requirement that contradicts the requirements of earlier ops."""
    operation, need = last
    others = " and ".join(f"{other.name} requires {theirs.condition}" for other, theirs in earlier)
    notes = [diagnostics.typed_call(operation, operation.signature, need.sizes)]
    notes += tracer.notes(operation, operation.signature, need.sizes)
    for other, theirs in earlier:
        call = diagnostics.typed_call(other, other.signature, theirs.sizes).removeprefix("op: ")
        notes.append(f"{other.name} is {call} at {other.location}")
    reason = f"it requires {need.condition}, but {others}, and no sizes satisfy them together"
    return operation.location.diagnostic(operation.name, reason, notes)


def prune(
    fetches: Iterable[Output | Operation], feeds: Collection[Output], mesh: Mesh | None = None
) -> list[Operation]:
    """Returns the operations that a run executes, in order.

    A fault among them is a ValidationError, and an unfed placeholder an InvalidArgumentError.
    """
    operations = needed(fetches, feeds, initial_values=False)
    if found := faults(operations, mesh):
        raise ValidationError(found)
    missing = [op for op in operations if op.is_a(Placeholder)]
    if missing:
        raise InvalidArgumentError(
            op.location.diagnostic(
                op.name, f"this placeholder, {op.outputs[0].type}, must be fed", run_location()
            )
            for op in missing
        )
    return operations
