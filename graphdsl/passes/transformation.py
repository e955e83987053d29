"""`transform`, the pass that asks a function what to put in the place of each op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphdsl.array.sources import identity
from graphdsl.ir.check.inference import infer, named_results
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope
from graphdsl.passes.editor import edit_of, edited
from graphdsl.passes.edits import Edit

Visit: TypeAlias = Callable[[Operation, list[Output]], Any]


def transform(graph: Graph, visit: Visit, outputs: Sequence[Any]) -> Graph:
    """Returns a new graph in which `visit(op, inputs)` has decided the fate of each op.

    `visit` is called in order for each op that the outputs, the placeholders and the effects need,
    regions included. `inputs` has the tensors that now stand for the op's inputs. It returns None
    to keep the op. Or it builds in the current scope, and returns a tensor for each of the op's
    results, or an Operation such as `op.copy` gives. It may use any earlier tensor of the op's
    graph or region, and the op's own results.

    The new result takes the op's name, scope, source line and control inputs. Types may change, and
    are inferred again. Ops that nothing needs any more are dropped, and `graph` is left unchanged.

    >>> with gd.Graph() as graph:
    ...     y = gd.nn.relu(gd.placeholder(gd.float32, ["n"], name="x"))
    >>> def smooth(op, inputs):
    ...     return gd.nn.gelu(*inputs) if op.is_a(gd.ops.Relu) else None
    >>> gd.transform(graph, smooth, [y]).output(y.name)
    <Gelu 'Relu:0' float32[n]>
    """
    if not callable(visit):
        raise misuse(f"transform() takes a function visit(op, inputs), not {visit!r:.60}")
    change = functools.partial(_visit_all, visit)
    return edited(edit_of(graph, outputs, "transform"), change, is_rewrite=False)


def _visit_all(visit: Visit, edit: Edit) -> None:
    scratch = edit.scratch
    for operation in edit.operations:
        scope, count = edit.scope_at(operation, operation.control_inputs), len(scratch)
        inputs = list(map(edit.current, operation.inputs))
        if edit.retyped:
            inputs = [scope.own(x, "") if x in edit.retyped else x for x in inputs]
        try:
            with scope:
                given = visit(operation, inputs)
                given = edit.own_copies.get(operation) if given is None else given
                if given is not None:
                    _replace(edit, operation, _results(scope, operation, given), scope, count)
        except Exception as error:
            error.add_note(f"while {operation.name!r}, from {operation.location}, was visited")
            raise
        if len(scratch) > count:
            edit.keep(scratch.added_after(count))
        if operation not in edit.replaced and (edit.retyped or edit.replaced):
            _retype(edit, operation)


def _results(scope: Scope, old: Operation, given: Any) -> list[Output]:
    """What `visit` returned, as one tensor of the scratch graph for each result."""
    if isinstance(given, Operation | Op):
        given = (given if isinstance(given, Operation) else given.op).outputs
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) != len(old.outputs):
        reason = f"it has {len(old.outputs)} results, but visit() gave {len(items)}"
        raise misuse(reason, old.name, "return one tensor for each, or None to keep the op")
    tensors = (
        x.as_node()
        if was.dtype.referent and isinstance(x, Output)
        else lift(scope, x, was.dtype, old.name)
        for x, was in zip(items, old.outputs, strict=True)
    )
    return [scope.own(x, old.name) for x in tensors]


def _replace(edit: Edit, old: Operation, results: list[Output], scope: Scope, count: int) -> None:
    """Has `results` stand for those of `old`. `count` is the size of the scratch graph before."""
    made = set(edit.scratch.added_after(count))
    for index, x in enumerate(results):
        now = edit.current(x).op
        if now not in made and not x.dtype.referent and not _is_placed_like(edit, now, scope):
            results[index] = identity(x)
    acts = (op for op in made if op.spec.effects == "writes" or not op.outputs)
    awaited = [*(x.op for x in results), *sorted(acts, key=lambda op: op.position)]
    pairs = zip(old.outputs, results, strict=True)
    edit.replace(old, pairs, awaited or scope.control_dependencies)


def _is_placed_like(edit: Edit, operation: Operation, scope: Scope) -> bool:
    """Whether an op is on the scope's device, and waits for its control inputs."""
    if scope.device not in (None, operation.device):
        return False
    awaited = scope.control_dependencies and edit.current_operations(operation.control_inputs)
    return set(scope.control_dependencies) <= {operation, *awaited}


def _retype(edit: Edit, operation: Operation) -> None:
    """Works out the types that later visits see. The copy infers them again, and reports faults."""
    types = tuple(edit.type_of(edit.current(x)) for x in operation.inputs)
    if types != operation.signature.operands and not operation.spec.regions:
        signature = infer(operation.spec, types)
        pairs = zip(operation.outputs, named_results(signature, operation.name), strict=False)
        edit.retyped.update((x, type_) for x, type_ in pairs if type_ is not x.type)
