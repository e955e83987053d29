"""`gradients`: finds the ops between `xs` and `y`, and adds their backward pass to the graph."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.casts import astype
from graphdsl.array.indexing import Rows
from graphdsl.array.sharding import shard, sharding_of
from graphdsl.array.sizes import EnsureShape
from graphdsl.array.sources import Identity
from graphdsl.autodiff import (
    control_flow,  # noqa: F401  (importing it registers the region rules)
    reverse,
)
from graphdsl.autodiff.cotangents import Cotangents, filled, is_differentiable, total, value_dtype
from graphdsl.dependencies import after, has_updates
from graphdsl.errors import UnimplementedError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope, foreign, scope_for
from graphdsl.ir.size_tensors import build_in
from graphdsl.ir.traversal import needed, reachable
from graphdsl.ir.types.dtypes import COMPLEX
from graphdsl.passes.copies import LiveCopier


def gradients(y: SupportsOutput, xs: Sequence[SupportsOutput]) -> list[Output]:
    """A list with the gradient of the sum of `y` for each of `xs`, as new tensors in the graph.

    `y` is a float tensor, and `xs` is a list of float or complex tensors or variables. Each
    gradient has the shape and dtype of its `x`, and can be differentiated again. For `x = a + ib`
    it is `dy/da + i dy/db`. It is zeros if `y` does not depend on that `x`, and a variable's
    gradient is summed over its reads. Eager mode, and an op on the way that has no gradient, such
    as `py_func`, raise UnimplementedError. If `y` is computed from a `BatchNormLayer` that trains,
    running a gradient moves its statistics.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n",))
    ...     (slope,) = gd.gradients(x**3, [x])
    >>> gd.Session(graph, "numpy").run(slope, {x: [1, 2]})
    array([ 3., 12.], dtype=float32)
    """
    found = differentiate(y, xs, keeps_rows=lambda terms: False, rounds=True)
    return [term for (term,) in found if isinstance(term, Output)]


def inputs_of(operation: Operation) -> Sequence[Output]:
    """The tensors to which `operation` passes its cotangents.

    While a region is being traced, its parameters pass them to the outer tensors they stand for.
    """
    env = operation.env
    if isinstance(env, Region) and not operation.inputs:
        return [env.stands_for[x] for x in operation.outputs if x in env.stands_for]
    return () if operation.is_a(ImplicitInput) else operation.inputs


def ancestors(*ys: Output) -> list[Operation]:
    """The operations that `ys` are computed from, each after those that it depends on."""
    found = reachable([y.op for y in ys], lambda op: (x.op for x in inputs_of(op)))
    return sorted(found, key=lambda op: (op.env.depth, op.position))


def float_tensor(x: Any, scope: Scope, role: str, name: str = "gradients") -> Output:
    """The graph node for `x`, which must be a float visible from `scope`. Errors call it `role`."""
    if not isinstance(x, Output | Op):
        raise misuse(f"{role} must be a tensor of the graph, not a {type(x).__name__}", name)
    node = x.as_node() if isinstance(x, Output) else x.as_output()
    if isinstance(node.op.env, Eager):
        raise UnimplementedError(here("eager mode keeps no graph to differentiate", name))
    if node.op.env is not scope.env and not scope.env.sees(node.op.env):
        raise validation_error(f"the tensor {foreign(node.op)}", name)
    if not is_differentiable(node):
        raise validation_error(
            f"{role} must be a float, but {node.name} is {node.type}", name, also=(TypeError,)
        )
    return node


def differentiate(
    y: Any, xs: Any, keeps_rows: Callable[[Cotangents], bool], rounds: bool = False
) -> list[Cotangents]:
    """Builds the backward pass from the sum of `y`, and returns the cotangent of each of `xs`.

    A cotangent is added up into one dense term, unless `keeps_rows` returns true for its terms.
    Terms have at least 32 bits, but `rounds` casts each dense sum to the dtype of its `x`.
    """
    if not isinstance(xs, list | tuple):
        raise misuse("xs is a list of tensors or variables", "gradients", "for one, write [x]")
    outer = scope_for([y, *xs])
    end, sources = float_tensor(y, outer, "y"), [float_tensor(x, outer, "each of xs") for x in xs]
    if value_dtype(end) in COMPLEX:
        reason = f"y must be real, but {end.name} is {end.type}"
        raise validation_error(reason, "gradients", "take gd.real, gd.imag or gd.abs of it")
    operations, scope = ancestors(end), outer.with_sub_scope("gradients")
    draft, active = begun(scope, operations, sources)
    with draft.scope:
        found: dict[Output, Cotangents] = {end: [filled(end, 1)]}
        for operation in reversed(operations):
            if operation.inputs and not operation.is_a(ImplicitInput):
                reverse.step(operation, operation, operation, found, active)
            for x in () if operation.inputs else inputs_of(operation):
                found.setdefault(x, []).extend(found.get(operation.outputs[0], ()))
        results = [found.setdefault(x, []) for x in sources]
        for terms, x in zip(results, sources, strict=True):
            if not keeps_rows(terms):
                gradient = total(terms, x)
                gradient = astype(gradient, value_dtype(x)) if rounds else gradient
                sharding = sharding_of(x)
                terms[:] = [gradient if sharding is None else shard(gradient, sharding)]
    # A layer's state moves in every step of training, whatever the gradient happens to need.
    earlier = [end] if has_updates(operations) else []
    return finished(draft, scope, operations, results, sources, earlier)


def begun(
    scope: Scope, operations: Sequence[Operation], sources: Sequence[Output]
) -> tuple[Region, set[Output]]:
    """A draft in which to differentiate some ops, and their tensors that depend on `sources`.

    A vjp also builds unwanted gradients, so only what is needed is copied out of the draft.
    """
    if any(op.signature.fault for op in operations):
        raise ValidationError(validation.faults(operations))
    active = reverse.downstream(operations, sources, inputs_of)
    for operation in (op for op in operations if not active.isdisjoint(op.inputs)):
        for x in operation.env.size_tensors(operation):  # a vjp copies the sizes that they gave
            build_in(x, operation.env.knowledge)
    return Region(scope.env, scope.names.prefix.removesuffix("/"), is_draft=True), active


def finished(
    draft: Region,
    scope: Scope,
    operations: Sequence[Operation],
    results: Sequence[Cotangents],
    likes: Sequence[Output],
    earlier: Sequence[Output] = (),
) -> list[Cotangents]:
    """The draft's `results` in `scope`, with the shapes of `likes`, computed after `earlier`."""
    copied = _copied_out(draft, scope, results)
    waiting = after(scope, earlier) if earlier else scope
    if checks := [EnsureShape.create(scope, x, x.shape).op for x in _shortened(operations)]:
        # The backward ops have these sizes in their attributes, and an edit may lift the
        # requirements that made them right.
        waiting = waiting.with_control_dependencies([*waiting.control_dependencies, *checks])
    if waiting is not scope:
        copied = [[_passed_through(waiting, term) for term in terms] for terms in copied]
    pairs = zip(copied, likes, strict=True)
    return [[_shaped_like(scope, term, x) for term in terms] for terms, x in pairs]


def _shortened(operations: Sequence[Operation]) -> list[Output]:
    """The results whose types count on the requirements of earlier ops."""
    plain = (op for op in operations if op.facts and not op.signature.unnamed)
    return [y for op in plain for y in op.outputs if y.type is not op.signature.results[y.index]]


def _shaped_like(scope: Scope, term: Output | Rows, x: Output) -> Output | Rows:
    """`term` with its sizes written as in `x`, where a requirement has put others for them."""
    if isinstance(term, Rows) or not x.rank or term.rank != x.rank or term.shape == x.shape:
        return term
    return EnsureShape.create(scope, term, x.shape).y


def _passed_through(scope: Scope, term: Output | Rows) -> Output | Rows:
    """`term`, made to wait for the control dependencies of `scope`."""
    if isinstance(term, Rows):
        return Rows(term.indices, Identity.create(scope, term.values).y, term.mode)
    return Identity.create(scope, term).y


def _copied_out(draft: Region, scope: Scope, results: Sequence[Cotangents]) -> list[Cotangents]:
    """Copies the ops that `results` need from `draft` to `scope`, and returns the copied terms."""
    copier = LiveCopier(scope)
    copier.values.update((inner, x) for x, inner in draft.captured.items())
    terms = [term for each in results for term in each]
    tensors = [x for p in terms for x in ([p.indices, p.values] if isinstance(p, Rows) else [p])]
    copier.copy_all(needed([x for x in tensors if x.op.env is draft], draft.captured.values()))

    def moved(term: Output | Rows) -> Output | Rows:
        if isinstance(term, Rows):
            indices, values = (copier.values.get(x, x) for x in (term.indices, term.values))
            return Rows(indices, values, term.mode)
        return copier.values.get(term, term)

    return [list(map(moved, each)) for each in results]
