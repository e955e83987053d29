"""The backward pass: pulls cotangents back through each op, by its `vjp` or through its body.

Throughout, `given` has the cotangent of each output, `wanted` says which inputs need a cotangent,
and `blamed` is the user's op that errors and source locations refer to.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from graphdsl.array.casts import astype
from graphdsl.array.indexing import Rows
from graphdsl.array.promotion import widened
from graphdsl.array.sources import Identity, IdentityN
from graphdsl.autodiff.cotangents import Cotangents, fitted, gradient_type, is_differentiable, total
from graphdsl.errors import GraphError, InternalError, MisuseError, UnimplementedError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.locations import attributed_to
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope, current_scope
from graphdsl.ir.traversal import Block, reachable, size_sources
from graphdsl.ir.types.dtypes import HALF, float16, float32
from graphdsl.ir.types.shapes import TensorType
from graphdsl.passes.copies import Copier
from graphdsl.passes.expansion import body_of
from graphdsl.variables import ReadVariable

RegionRule: TypeAlias = Callable[[Any, Sequence[Cotangents], Sequence[bool]], Sequence[Cotangents]]
"""The vjp of a control-flow op: `(op, given, wanted)` gives the cotangents of its inputs."""

REGION_RULES: dict[type[Op], RegionRule] = {}


def downstream(
    operations: Iterable[Operation],
    sources: Iterable[Output],
    inputs_of: Callable[[Operation], Sequence[Output]] = lambda op: op.inputs,
) -> set[Output]:
    """The `sources`, and the float tensors that depend on them. `operations` must be in order."""
    found = set(sources)
    for operation in operations:
        if any(x in found for x in inputs_of(operation)):
            found.update(filter(is_differentiable, operation.outputs))
    return found


def varying(body: Block, wanted: Sequence[bool]) -> set[Output]:
    """The tensors in a region or an expansion that depend on its wanted parameters."""
    return downstream(body.operations, itertools.compress(body.parameters, wanted))


def spread_by_loop(
    body: Block, marked: Sequence[bool], carried: int, passes: Callable[[Output], bool]
) -> set[Output]:
    """The tensors of a loop's body that depend on its marked parameters, after any number of turns.

    The first `carried` results become the next turn's parameters. Only what `passes` counts.
    """
    onward: dict[object, list[object]] = defaultdict(list)
    for operation in body.operations:
        onward[operation] += [y for y in operation.outputs if passes(y)]
        for x in operation.inputs:
            onward[x].append(operation)
    for y, x in zip(body.results[:carried], body.parameters, strict=False):
        onward[y].append(x)
    found: set[object] = reachable(itertools.compress(body.parameters, marked), onward.__getitem__)
    return {x for x in found if isinstance(x, Output)}


def makers_of(
    results: Iterable[Output], parameters: Sequence[Output], carried: Sequence[Output] = ()
) -> set[Operation]:
    """The ops that `results` depend on, for their values or only for their sizes.

    In a loop, `carried[i]` becomes `parameters[i]` of the next iteration, so the search goes on
    from that parameter to that result.
    """
    given = {x.op: carried[i : i + 1] for i, x in enumerate(parameters)}

    def behind(op: Operation) -> Iterable[Operation]:
        return (x.op for x in (given[op] if op in given else (*op.inputs, *size_sources(op))))

    return reachable((y.op for y in results), behind)


def no_gradient(operation: Operation, reason: str, hint: str = "") -> UnimplementedError:
    notes = [
        diagnostics.typed_call(operation, operation.signature),
        *([f"hint: {hint}"] if hint else []),
    ]
    return UnimplementedError([operation.location.diagnostic(operation.name, reason, notes)])


def pull_back(
    operation: Operation, given: Sequence[Cotangents], wanted: Sequence[bool], blamed: Operation
) -> Sequence[Cotangents]:
    """The cotangents of the inputs of `operation`, from those of its outputs.

    A control-flow op uses its region rule. Any other op uses its `vjp`, or failing that is
    differentiated through its expansion.
    """
    op_class = operation.op_class
    if operation.is_a(Identity, IdentityN, ReadVariable):
        return list(map(list, given))  # not summed, so that sparse terms stay sparse
    if op_class in REGION_RULES:
        return REGION_RULES[op_class](op_class.wrap(operation), given, wanted)
    made = NotImplemented
    if op_class.defines("vjp"):
        made = call_vjp(op_class.wrap(in_32_bits(operation)), given, blamed)
    if made is not NotImplemented:
        return [
            [] if g is None or not want else [_as_term(g, x)]
            for g, x, want in zip(made, operation.inputs, wanted, strict=True)
        ]
    if body := body_of(operation.signature):
        return Replay(body, operation.inputs, blamed).pull_back(given, wanted)
    if op_class.defines("expand") and any(map(is_incomplete, operation.signature.operands)):
        raise _needs_rank(blamed)
    if op_class.defines("expand"):
        raise no_gradient(
            blamed, f"{operation.type} has no vjp, and cannot be expanded at these sizes"
        )
    raise no_gradient(
        blamed,
        f"{operation.type} has no gradient",
        "to treat its result as a constant, use gd.stop_gradient",
    )


def in_32_bits(operation: Operation) -> Operation:
    """A float32 copy of a 16-bit `operation` to take the vjp of, or else `operation` itself.

    A user's op is not copied, so that its `vjp` gets the dtypes that it was written for. Nor is an
    op whose output size depends on data, since the copy's size would have another name.
    """
    spec = operation.spec
    narrow = HALF.members if spec.op_class.HAS_WIDE_VJP else (float16,)
    is_narrow = any(x.dtype in narrow for x in operation.inputs + operation.outputs)
    if not (is_narrow and spec.op_class.is_builtin()) or operation.signature.unnamed:
        return operation
    if spec.attrs.get("dtype") in HALF.members:
        spec = spec_of(spec.op_class, {**spec.attrs, "dtype": float32}, spec.arity)
    return current_scope().apply(spec, tuple(map(widened, operation.inputs)))


def _as_term(gradient: Output | Rows, x: Output) -> Output | Rows:
    """What a `vjp` returned for `x` as a cotangent term: unbroadcast, and at least 32 bits."""
    if isinstance(gradient, Rows):
        return Rows(gradient.indices, widened(gradient.values), gradient.mode)
    return fitted(gradient, x)


def _needs_rank(operation: Operation) -> UnimplementedError:
    return no_gradient(
        operation, "its gradient needs the ranks of its inputs", "give them with gd.ensure_shape"
    )


def call_vjp(op: Op, given: Sequence[Cotangents], blamed: Operation) -> Any:
    """Calls `op.vjp`, and returns a gradient or None for each input tensor, or NotImplemented.

    A `vjp` takes and returns one item for each field, so lists of tensors are grouped and flattened
    here.
    """
    operation, schema = op.op, op.schema
    flat = [
        astype(total(terms, y), y.dtype) if is_differentiable(y) else None
        for terms, y in zip(given, operation.outputs, strict=True)
    ]
    gradients = [
        flat[i] if f.annotation is Output else tuple(flat[i:]) for i, f in enumerate(schema.outputs)
    ]
    try:
        made = op.vjp(current_scope(), *gradients)
        if made is NotImplemented:
            return made
        made = made if isinstance(made, list | tuple) else [made]
        groups = schema.grouped(operation.inputs, operation.spec.arity)
        if len(made) != len(groups):
            raise TypeError(
                f"it must give {len(groups)} gradients, one for each input, not {len(made)}"
            )
        found: list[Any] = []
        for group, gradient in zip(groups, made, strict=True):
            if isinstance(group, tuple):
                found += [None] * len(group) if gradient is None else gradient
            elif group is not None:
                found.append(gradient)
        for gradient, x in zip(found, operation.inputs, strict=True):
            if (
                not isinstance(gradient, Rows | None)
                and is_differentiable(x)
                and gradient.dtype not in (x.dtype, gradient_type(x).dtype)
            ):
                raise TypeError(f"it gives {gradient.type} for {x.type}")
        return [g.as_output() if isinstance(g, Op | Output) else g for g in found]
    except Exception as error:
        if isinstance(error, MisuseError) and any(
            x.rank is None for x in operation.inputs + operation.outputs
        ):
            raise _needs_rank(blamed) from None
        if isinstance(error, UnimplementedError):
            raise
        cause = (
            error.diagnostics[0].headline
            if isinstance(error, GraphError) and error.diagnostics
            else repr(error)
        )
        reason = f"the vjp of {operation.type} failed: {cause}"
        raise InternalError([blamed.location.diagnostic(blamed.name, reason)]) from error


class _ReplayCopier(Copier):
    """Copies only the ops that some results need, and refuses any of them that has an effect."""

    def __init__(self, blamed: Operation | None) -> None:
        super().__init__(current_scope(), fresh_names=True)
        self._blamed = blamed

    def kept(self, region: Block, results: Iterable[Output] | None = None) -> list[Operation]:
        makers = makers_of(region.results if results is None else results, region.parameters)
        makers -= {x.op for x in region.parameters}
        self.operations.update(dict.fromkeys(region.operations, ()))  # no control inputs
        return [op for op in region.operations if op in makers]

    def copy_region(self, old: Region) -> None:
        self.copy_all(self.kept(old))

    def visit(self, old: Operation) -> None:
        if old.op_class.effects_of(self.spec(old).attrs) != "none":
            reason = "a gradient has to run this op again, which its effect forbids"
            hint = "keep it, and any write to its variable, out of the branch, loop or function"
            raise no_gradient(self._blamed or old, reason, hint)
        self.copy(old)

    def spec(self, old: Operation) -> Spec:
        spec = super().spec(old)
        replayed = spec.op_class.attrs_for_replay(spec.attrs)
        return spec if replayed is spec.attrs else spec_of(spec.op_class, replayed, spec.arity)

    def can_share(self, region: Region, types: Sequence[TensorType | None]) -> bool:
        same_types = [x.type for x in region.parameters] == list(types)
        return (
            same_types
            and region.effects == "none"
            and not any(name in self.sizes for name in region.symbols)
        )


class Replay:
    """A copy of a region or an expansion in the current scope, whose inner values a vjp can use.

    `outputs` limits the copy to what those results need. `replay[x]` is the copy of the body's
    tensor `x`. XLA can merge the copy's work with that of the forward pass.
    """

    def __init__(
        self,
        body: Block,
        inputs: Sequence[Output | None],
        blamed: Operation | None = None,
        outputs: Iterable[Output] | None = None,
    ) -> None:
        self._body, self._blamed, self._copier = body, blamed, _ReplayCopier(blamed)
        given = zip(body.parameters, inputs, strict=True)
        self._copier.values.update((x, y) for x, y in given if y is not None)
        self._operations = self._copier.kept(body, outputs)
        self._copier.copy_all(self._operations)

    def __getitem__(self, x: Output) -> Output:
        return self._copier.values[x]

    @property
    def copies(self) -> list[tuple[Operation, Operation]]:
        """Each op of the body that was copied, with its copy."""
        return [(old, self._copier.operations[old][0]) for old in self._operations]

    def pull_back(self, given: Sequence[Cotangents], wanted: Sequence[bool]) -> list[Cotangents]:
        """The cotangents of the body's parameters, from those of its results."""
        body, found = self._body, dict[Output, Cotangents]()
        active = varying(body, wanted)
        for y, terms in zip(body.results, given, strict=True):
            if y in active and terms:
                found.setdefault(y, []).extend(
                    p if isinstance(p, Rows) else fitted(p, self[y]) for p in terms
                )
        for old, copy in reversed(self.copies):
            step(old, copy, self._blamed or old, found, active)
        return [
            found.get(x, []) if want else []
            for x, want in zip(body.parameters, wanted, strict=True)
        ]


def step(
    old: Operation,
    copy: Operation,
    blamed: Operation,
    found: dict[Output, Cotangents],
    active: set[Output],
) -> None:
    """Pulls the cotangents of the outputs of `old` back to its inputs, and adds them to `found`.

    `found` and `active`, the tensors that need a cotangent, refer to the tensors of `old`. The vjp
    reads its forward values from `copy`, which is the replay of `old`, or `old` itself.
    """
    given = [found.get(y, []) for y in old.outputs]
    wanted = [x in active for x in old.inputs]
    if any(given) and any(wanted):
        with attributed_to(blamed.location), scope_named_after(old):
            for x, terms in zip(old.inputs, pull_back(copy, given, wanted, blamed), strict=True):
                found.setdefault(x, []).extend(terms)


def scope_named_after(operation: Operation) -> Scope:
    name = operation.path.replace("/", ".").lstrip("_-")
    scope = current_scope().with_sub_scope(name or "op")
    return scope if operation.device is None else scope.with_device(operation.device)
