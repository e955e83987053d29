"""The forward pass of `jvp`: pushes tangents from each op's inputs to its outputs.

No op has a rule for it. A vjp is linear in its cotangent, so differentiating the vjp by that
cotangent gives its transpose, which is the jvp. A tangent is None where it is zero, and has at
least 32 bits. `blamed` is as in `reverse.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from graphdsl._util import trees
from graphdsl.array.sources import Identity, IdentityN, StopGradient
from graphdsl.autodiff import reverse
from graphdsl.autodiff.cotangents import Cotangents, filled, is_differentiable, total
from graphdsl.ir.locations import attributed_to
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.traversal import Block, reachable
from graphdsl.variables import ReadVariable

Tangent: TypeAlias = Output | None
RegionRule: TypeAlias = Callable[[Any, Sequence[Tangent], Sequence[bool]], Sequence[Tangent]]
"""The jvp of a control-flow op: `(op, tangents, wanted)` gives the tangents of its outputs."""

REGION_RULES: dict[type[Op], RegionRule] = {}


def upstream(
    results: Iterable[Output],
    inputs_of: Callable[[Operation], Sequence[Output]] = lambda op: op.inputs,
) -> set[Output]:
    """The tensors whose tangents can reach `results`."""

    def behind(y: Output) -> Iterable[Output]:
        return () if y.op.is_a(StopGradient) else filter(is_differentiable, inputs_of(y.op))

    return reachable(filter(is_differentiable, results), behind)


def step(
    old: Operation,
    copy: Operation,
    blamed: Operation,
    found: dict[Output, Output],
    useful: set[Output],
) -> None:
    """Adds the tangents of the outputs of `old` to `found`. The values come from its `copy`."""
    tangents, wanted = [found.get(x) for x in old.inputs], [y in useful for y in old.outputs]
    if any(wanted) and any(t is not None for t in tangents) and not old.is_a(StopGradient):
        with attributed_to(blamed.location), reverse.scope_named_after(old):
            for y, t in zip(old.outputs, _push(copy, tangents, wanted, blamed), strict=True):
                if t is not None:
                    found[y] = found[y] + t if y in found else t


def _push(
    operation: Operation, tangents: Sequence[Tangent], wanted: Sequence[bool], blamed: Operation
) -> Sequence[Tangent]:
    if operation.is_a(Identity, IdentityN, ReadVariable):
        return tangents
    if rule := REGION_RULES.get(operation.op_class):
        return rule(operation.op_class.wrap(operation), tangents, wanted)
    return _transposed(operation, tangents, wanted, blamed)


def _transposed(
    operation: Operation, tangents: Sequence[Tangent], wanted: Sequence[bool], blamed: Operation
) -> Sequence[Tangent]:
    stand_ins = {y: filled(y, 1) for y, want in zip(operation.outputs, wanted, strict=True) if want}
    given: list[Cotangents] = [[stand_ins[y]] if y in stand_ins else [] for y in operation.outputs]
    pulled = reverse.pull_back(operation, given, [t is not None for t in tangents], blamed)
    found: dict[Output, Cotangents] = {}
    for terms, x, tangent in zip(pulled, operation.inputs, tangents, strict=True):
        if terms and tangent is not None:
            found.setdefault(total(terms, x), []).append(tangent)
    first = min((u.op for u in stand_ins.values()), key=lambda op: op.position)
    rule = _since(first, found, lambda op: op.inputs)
    active = reverse.downstream(rule, stand_ins.values())
    ends, passed = list(found), dict[Operation, set[Output]]()
    for each in reversed(rule):
        before = {x: len(found.get(x, ())) for x in each.inputs}
        reverse.step(each, each, blamed, found, active)
        passed[each] = {x for x, count in before.items() if len(found.get(x, ())) > count}
    made = {y: total(found[u], y) for y, u in stand_ins.items() if found.get(u)}
    is_users = operation.spec.regions or not operation.op_class.is_builtin()
    if is_users and not _is_linear(first, list(stand_ins.values()), ends, made.values(), passed):
        reason = "it has no jvp, since its gradient rule is not linear, or has a branch or a loop"
        raise reverse.no_gradient(blamed, reason, "use gd.gradients")
    return [made.get(y) for y in operation.outputs]


def _since(
    first: Operation, ends: Iterable[Output], inputs_of: Callable[[Operation], Iterable[Output]]
) -> list[Operation]:
    """The ops from `first` on that lead to `ends`, in order."""

    def new(tensors: Iterable[Output]) -> list[Operation]:
        return [x.op for x in tensors if x.op.env is first.env and x.op.position >= first.position]

    return sorted(reachable(new(ends), lambda op: new(inputs_of(op))), key=lambda op: op.position)


def _values_read(operation: Operation) -> list[Output]:
    given = operation.named_inputs.items()
    return trees.leaves([x for name, x in given if name not in operation.op_class.SHAPE_INPUTS])


def _is_linear(
    first: Operation,
    stand_ins: Sequence[Output],
    ends: Iterable[Output],
    tangents: Iterable[Output],
    passed: Mapping[Operation, set[Output]],
) -> bool:
    """Whether a rule from `stand_ins` to `ends` is linear, from how it was differentiated.

    A curved rule leaves their values in the `tangents`. One with steps, as from `round`, has an
    op on the way that `passed` no cotangent to an input.
    """
    reached = set(stand_ins)
    for operation in _since(first, ends, _values_read):
        if read := reached.intersection(_values_read(operation)):
            if not read <= passed[operation]:
                return False
            reached.update(operation.outputs)
    return {u.op for u in stand_ins}.isdisjoint(_since(first, tangents, _values_read))


def through(
    body: Block,
    inputs: Sequence[Output | None],
    tangents: Sequence[Tangent],
    results: Sequence[Output],
    pushed: Sequence[Output],
) -> tuple[list[Output], list[Output]]:
    """Runs a region again. Returns its `results`, and the tangents of `pushed`, zeros included."""
    replay = reverse.Replay(body, inputs, outputs=[*results, *pushed])
    found = {x: t for x, t in zip(body.parameters, tangents, strict=True) if t is not None}
    useful = upstream(pushed)
    for old, copy in replay.copies:
        step(old, copy, old, found, useful)
    made = [found[y] if y in found else filled(replay[y], 0) for y in pushed]
    return [replay[y] for y in results], made
