"""`gradients`: which ops lie between the tensors, and where the new ones go."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.casts import astype
from graphdsl.array.indexing import Rows
from graphdsl.array.sharding import shard, sharding_of
from graphdsl.autodiff import (
    control_flow,  # noqa: F401  (it adds its rules)
    reverse,
)
from graphdsl.autodiff.cotangents import Cotangents, filled, is_float, total, value_dtype
from graphdsl.errors import UnimplementedError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope, foreign, scope_for
from graphdsl.ir.traversal import needed, reachable
from graphdsl.passes.copies import Copier


def gradients(y: SupportsOutput, xs: Sequence[SupportsOutput]) -> list[Output]:
    """The gradient of the sum of `y` for each of `xs`, as new ops in the graph.

    That of a variable is summed over its reads. It is zeros for a tensor that `y` does not need.
    """
    found = differentiate(y, xs, keeps_rows=lambda parts: False, rounds=True)
    return [part for (part,) in found if isinstance(part, Output)]


def _inputs_of(operation: Operation) -> Sequence[Output]:
    """Inside a region that is being traced, a gradient goes on into the graph around it."""
    env = operation.env
    if isinstance(env, Region) and not operation.inputs:
        return [env.stands_for[x] for x in operation.outputs if x in env.stands_for]
    return () if operation.is_a(ImplicitInput) else operation.inputs


def ancestors(y: Output) -> list[Operation]:
    """The operations that `y` is computed from, in order."""
    found = reachable([y.op], lambda op: (x.op for x in _inputs_of(op)))
    return sorted(found, key=lambda op: (op.env.depth, op.position))


def float_tensor(x: Any, scope: Scope, role: str) -> Output:
    if not isinstance(x, Output | Op):
        raise misuse(f"{role} must be a tensor of the graph, not a {type(x).__name__}", "gradients")
    node = x.as_node() if isinstance(x, Output) else x.as_output()
    if isinstance(node.op.env, Eager):
        raise UnimplementedError(here("eager mode keeps no graph to differentiate", "gradients"))
    if node.op.env is not scope.env and not scope.env.sees(node.op.env):
        raise validation_error(f"the tensor {foreign(node.op)}", "gradients")
    if not is_float(node):
        raise validation_error(
            f"{role} must be a float, but {node.name} is {node.type}", "gradients"
        )
    return node


def differentiate(
    y: Any, xs: Any, keeps_rows: Callable[[Cotangents], bool], rounds: bool = False
) -> list[Cotangents]:
    """For each of `xs`: one tensor, or, where `keeps_rows` says so, the parts as they are.

    They have at least 32 bits, unless it `rounds` each tensor to the dtype of its `x`.
    """
    if not isinstance(xs, list | tuple):
        raise misuse("xs is a list of tensors or variables", "gradients", "for one, write [x]")
    outer = scope_for([y, *xs])
    end, sources = float_tensor(y, outer, "y"), [float_tensor(x, outer, "each of xs") for x in xs]
    operations = ancestors(end)
    if any(op.signature.fault for op in operations):
        raise ValidationError(validation.faults(operations))
    scope = outer.with_sub_scope("gradients")
    # A rule also makes gradients that nobody wants. So all is built aside, and the rest copied.
    draft = Region(scope.env, scope.names.prefix.removesuffix("/"), is_draft=True)
    active = reverse.downstream(operations, sources, _inputs_of)
    with draft.scope:
        found: dict[Output, Cotangents] = {end: [filled(end, 1)]}
        for operation in reversed(operations):
            if operation.inputs and not operation.is_a(ImplicitInput):
                reverse.step(operation, operation, operation, found, active)
            for x in () if operation.inputs else _inputs_of(operation):
                found.setdefault(x, []).extend(found.get(operation.outputs[0], ()))
        results = [found.setdefault(x, []) for x in sources]
        for parts, x in zip(results, sources, strict=True):
            if not keeps_rows(parts):
                gradient = total(parts, x)
                gradient = astype(gradient, value_dtype(x)) if rounds else gradient
                sharding = sharding_of(x)
                parts[:] = [gradient if sharding is None else shard(gradient, sharding)]
    return _adopted(draft, scope, results)


class _LiveCopier(Copier):
    def kept(self, region: Region) -> Sequence[Operation]:
        return region.live.operations


def _adopted(draft: Region, scope: Scope, results: Sequence[Cotangents]) -> list[Cotangents]:
    copier = _LiveCopier(scope)
    copier.values.update((inner, x) for x, inner in draft.captured.items())
    parts = [part for each in results for part in each]
    tensors = [x for p in parts for x in ([p.indices, p.values] if isinstance(p, Rows) else [p])]
    copier.copy_all(needed([x for x in tensors if x.op.env is draft], draft.captured.values()))

    def moved(part: Output | Rows) -> Output | Rows:
        if isinstance(part, Rows):
            indices, values = (copier.values.get(x, x) for x in (part.indices, part.values))
            return Rows(indices, values, part.mode)
        return copier.values.get(part, part)

    return [list(map(moved, each)) for each in results]
