"""The validation pass: every independent fault, and none that only follows from another."""

from collections.abc import Iterable, Sequence

from graphdsl.errors import Diagnostic, UnimplementedError, ValidationError
from graphdsl.ir import diagnostics, dtypes, recovery
from graphdsl.ir.graph import Graph
from graphdsl.ir.inference import infer, named_results
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.rules import Requirement
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sites import here, misuse
from graphdsl.ir.sizes import solver
from graphdsl.ir.sizes.clashes import find_clashes

_Need = tuple[Operation, Requirement]


def validate(graph: Graph, mesh: None = None) -> None:
    """Raises one ValidationError that lists every independent fault in the graph."""
    if not isinstance(graph, Graph):
        raise misuse(f"validate() takes a Graph, not {graph!r}")
    refuse_mesh(mesh)
    check(graph.operations)


def refuse_mesh(mesh: object) -> None:
    if mesh is not None:
        raise UnimplementedError(here("meshes are not supported, so mesh must be None"))


def check(operations: Iterable[Operation]) -> None:
    found: dict[Operation, Diagnostic] = {}
    doubtful: dict[Output, TensorType] = {}  # all that is sure of values downstream of a fault
    needs: dict[solver.Clause, _Need] = {}
    for operation in operations:
        signature = operation.signature
        if doubtful and any(x in doubtful for x in operation.inputs):
            signature = infer(signature.spec, _sure_operands(operation, doubtful))
        if signature.fault:
            found[operation] = diagnostics.of_fault(operation, signature)
            signature = recovery.certain_results(signature)
        if signature is not operation.signature:
            results = named_results(signature, operation.name)
            for output, type_ in zip(operation.outputs, results, strict=False):
                if type_ is not output.type:
                    doubtful[output] = type_
        for need in signature.requirements:
            needs.setdefault(need.condition.clause, (operation, need))
    for clash in find_clashes(list(needs)):
        *earlier, last = (needs[clause] for clause in clash)
        found.setdefault(last[0], _of_clash(last, earlier))
    if found:
        raise ValidationError(found[op] for op in sorted(found, key=lambda op: op.position))


def _sure_operands(
    operation: Operation, doubtful: dict[Output, TensorType]
) -> tuple[TensorType, ...]:
    types = [doubtful.get(x, x.type) for x in operation.inputs]
    if all(type_.dtype is not dtypes.UNKNOWN for type_ in types):
        return tuple(types)
    # A literal beside such an operand took its dtype from a guess.
    literal = [not x.op.inputs and x.op.site is operation.site for x in operation.inputs]
    pairs = zip(types, literal, strict=True)
    return tuple(TensorType(dtypes.UNKNOWN, t.shape) if guessed else t for t, guessed in pairs)


def _of_clash(last: _Need, earlier: Sequence[_Need]) -> Diagnostic:
    operation, need = last
    others = " and ".join(f"{other.name} requires {theirs.condition}" for other, theirs in earlier)
    notes = [diagnostics.typed_call(operation, operation.signature, need.sizes)]
    notes += diagnostics.origins(operation, operation.signature, need.sizes)
    for other, theirs in earlier:
        call = diagnostics.typed_call(other, other.signature, theirs.sizes).removeprefix("op: ")
        notes.append(f"{other.name} is {call} at {other.site}")
    reason = f"it requires {need.condition}, but {others}, and no sizes satisfy them together"
    return operation.site.diagnostic(operation.name, reason, notes)
