"""Rewriter, which applies rules to one block until none matches."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from graphdsl.array.sources import Identity
from graphdsl.errors import ValidationError
from graphdsl.ir.check.refinement import is_size_of
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope
from graphdsl.ir.traversal import reachable, size_sources
from graphdsl.ir.types.sizes.dims import UndecidedError, name_of
from graphdsl.passes import copies, obligations
from graphdsl.passes.edits import Edit
from graphdsl.passes.matching import Match, Matcher, Miss
from graphdsl.passes.patterns import Trace

if TYPE_CHECKING:
    from graphdsl.passes.rule import Rule

Index: TypeAlias = Mapping[type[Op], Sequence[tuple["Rule", Trace]]]

_MOST_REWRITES = 1000  # at one op's place, beside those that carry an op through the whole block


def by_root(rules: Iterable[Rule]) -> Index:
    """The rules' outlines, by the class of the op that gives each one's result."""
    index = defaultdict(list)
    for rule in rules:
        for outline in rule.traced.outlines:
            index[outline.result.op.op_class].append((rule, outline))
    return dict(index)


@attrs.frozen(eq=False)
class Candidate:
    """An exact match of a rule at `root`, with the arguments for the rule's functions."""

    rule: Rule
    root: Output
    tensors: Sequence[Output]
    values: Mapping[str, Any]
    operations: Mapping[Operation, None]


class Replacement(NamedTuple):
    found: Candidate
    result: Output
    made: list[Operation]


class _RefusedError(Exception):
    """Why ops that have a pattern's structure are not to be replaced."""


class Rewriter:
    """Fills in an edit. If `misses` is a list, it collects the places where matches broke down."""

    def __init__(self, edit: Edit, misses: list[Miss] | None = None) -> None:
        self._edit, self._matcher = edit, Matcher(edit.current, misses)
        self._ancestry = obligations.Ancestry(edit)
        self._dead: set[Operation] = set()
        self._applied: dict[Operation, list[str]] = defaultdict(list)
        """The names of the rules that have been applied at each op's place."""
        self._blocked: dict[Operation, dict[Operation, None]] = defaultdict(dict)
        """For an op with other readers, the roots of the matches that those prevented."""
        self._retried: dict[Operation, None] = {}
        self._traces: dict[Any, Trace | Exception] = {}
        self.refusal = ""
        """Why the latest match of a whole pattern was not replaced."""

    @functools.cached_property
    def _readers(self) -> dict[Operation, dict[Operation | None, None]]:
        """The ops that need each op. None stands for the block's own results."""
        edit = self._edit
        readers: dict[Operation, dict[Operation | None, None]] = defaultdict(dict)
        for operation in edit.operations:
            for each in edit.needs(operation):
                readers[each][operation] = None
        for end in edit.ends:
            readers[end if isinstance(end, Operation) else end.op][None] = None
        return readers

    @functools.cached_property
    def _writes_before(self) -> dict[Operation, int]:
        operations = self._edit.operations
        writes = itertools.accumulate((op.spec.effects == "writes" for op in operations), initial=0)
        return dict(zip(operations, writes, strict=False))

    def settle(self, index: Index) -> None:
        """Tries each op in order, and then again those for which something has changed since."""
        for operation in self._edit.operations:
            if operation.signature.spec.op_class in index:
                self._settle_at(index, operation)
        sizes = (len(outline.operations) for rules in index.values() for _, outline in rules)
        depth = max(sizes, default=0) if self._retried else 0
        while self._retried:
            for changed in self._settle_at(index, self._retried.popitem()[0]):
                near = {changed: None}
                for _ in range(depth):  # any match that takes it in ends among these
                    near = {op: None for each in near for op in self._readers[each] if op}
                    self._retried |= near

    def _settle_at(self, index: Index, first: Operation) -> list[Operation]:
        """Rewrites an op, and then what replaces it. Returns the ops that give the new results."""
        edit, pending, changed = self._edit, [first], []
        while pending:
            operation = pending.pop()
            rules = index.get(operation.signature.spec.op_class)
            if rules and operation not in self._dead and (applied := self.first(rules, operation)):
                self._commit(applied)
                pending += applied.made[::-1]
                changed.append(edit.current(applied.result).op)
                names = self._applied[anchor := edit.anchors.get(first, first)]
                names.append(applied.found.rule.name)
                if len(names) > _MOST_REWRITES + 2 * len(edit.operations):
                    raise _unsettled(anchor, len(names), names[-32:])
        return changed

    def first(
        self, rules: Sequence[tuple[Rule, Trace]], operation: Operation
    ) -> Replacement | None:
        """What the first rule that can replace the op would put in its place."""
        for rule, outline in rules:
            for root in operation.outputs[outline.result.index :][:1]:
                for rough in self._matcher.outlines(outline, root):
                    try:
                        if found := self._exact(rule, outline, root, rough):
                            self._check_isolated(found)
                            return self._built(found)
                    except _RefusedError as refusal:
                        self.refusal = str(refusal)
        return None

    def _exact(self, rule: Rule, outline: Trace, root: Output, rough: Match) -> Candidate | None:
        tensors = [rough.tensors[x] for x in outline.parameters]
        if vague := [x for x in (*tensors, root) if x.rank is None]:
            raise _RefusedError(f"the rank of {label(vague[0])!r} is unknown")
        values, matched = {}, dict(reversed(rough.pairs))
        for name, slot in outline.slots.items():
            try:
                values[name] = slot.read(matched[slot.operation])
            except LookupError:
                raise _RefusedError(
                    f"what stands in the place of {name!r} is not one value"
                ) from None
        types = [x.type for x in tensors]
        if (key := (rule, *types, repr(values), *map(type, values.values()))) not in self._traces:
            try:
                self._traces[key] = rule.traced.trace(types, values)
            except Exception as error:  # the function does not take such operands
                self._traces[key] = error
        if isinstance(trace := self._traces[key], Exception):
            raise _RefusedError(f"the pattern fails on {types} with {trace!r}")
        if not trace.operations:
            raise _RefusedError(f"the pattern builds no op on {types}")
        match = self._matcher.exact(trace, root, tensors, rule.approximate)
        return Candidate(rule, root, tensors, values, match.operations) if match else None

    def _check_isolated(self, found: Candidate) -> None:
        """Refuses a match if more than its result is read elsewhere, or it cannot move as one."""
        edit, root, matched = self._edit, found.root, found.operations
        for op in matched:
            if op is root.op or not op.inputs:  # a constant may be shared
                continue
            if op.device != root.op.device:
                raise _RefusedError(f"{op.name!r} is on another device")
            writes = {self._writes_before[edit.anchors.get(each, each)] for each in (op, root.op)}
            if len(writes) > 1 and obligations.has_check(op):
                raise _RefusedError(f"the check that {op.name!r} makes would come after a write")
            for reader in self._readers[op]:
                if reader not in matched:
                    self._blocked[op][root.op] = None
                    use = "is an output" if reader is None else f"is also needed by {reader.name!r}"
                    raise _RefusedError(f"{op.name!r} {use}")
        if len(root.op.outputs) > 1:
            read = [x for op in self._readers[root.op] if op for x in _all_read(op)]
            read += [x for x in edit.ends if isinstance(x, Output)]
            if any(x.op is root.op and x is not root for x in map(edit.current, read)):
                self._blocked[root.op][root.op] = None
                raise _RefusedError(f"{root.op.name!r} has other results that are needed")
            is_listed = any(x is root.op for x in edit.ends)
            if None in self._readers[root.op] and (root.index or is_listed):
                raise _RefusedError(f"{root.name!r} is an output, and would lose that name")

    def _built(self, found: Candidate) -> Replacement:
        rule, root, scratch = found.rule, found.root, self._edit.scratch
        scope, count = self._edit.scope_at(root.op), len(scratch)
        try:
            with scope:
                if not (doubt := _doubt(found)):
                    given = rule.replacement(*found.tensors, **found.values)
                    result = scope.own(lift(scope, given, root.dtype, rule.name), rule.name)
        except Exception as error:
            at = self._edit.at or root.op
            error.add_note(
                f"while the rule {rule.name} was tried on {at.name!r}, from {at.location}"
            )
            raise
        if doubt:
            raise _RefusedError(doubt)
        made = self._made(result, count)
        self._check(found, result, made)
        if dropped := obligations.dropped_check(self._edit, found.operations, made):
            raise _RefusedError(f"the replacement would drop the check that {dropped.name} makes")
        finished = self._with_obligations(found, scope, result, made)
        return Replacement(
            found, finished, made if finished is result else self._made(finished, count)
        )

    def _made(self, result: Output, count: int) -> list[Operation]:
        """The ops that `result` needs, among those of the scratch graph after the first `count`."""
        edit = self._edit
        new = edit.scratch.added_after(count)
        if len(new) > 1 or (new and new[0] is not result.op):
            fresh = set(new)
            used = reachable([result.op], lambda op: edit.needs(op) if op in fresh else ())
            return [op for op in new if op in used]
        return new

    def _check(self, found: Candidate, result: Output, made: Sequence[Operation]) -> None:
        root, reason = found.root, ""
        if acting := [op for op in made if op.spec.effects != "none" or copies.is_interface(op)]:
            reason = f"adds {acting[0].type}, but only gd.transform may add an input or an effect"
        elif not _has_type_of(result, root, found.operations):
            given = ", ".join(f"{label(x)}: {x.type}" for x in found.tensors)
            reason = f"replaces {root.type} by {result.type}, given {given}"
        if reason:
            at, notes = self._edit.at or root.op, ["hint: narrow the rule with `where`"]
            reason = f"the rule {found.rule.name} {reason}"
            raise ValidationError([at.location.diagnostic(at.name, reason, notes)])

    def _with_obligations(
        self, found: Candidate, scope: Scope, result: Output, made: Sequence[Operation]
    ) -> Output:
        """`result`, with the requirements and the control inputs that its ops do not yet keep."""
        edit, matched, root = self._edit, found.operations, found.root.op
        now = edit.current(result).op
        read = {now, *(each for op in made for each in edit.needs(op))}
        after = edit.current_operations(each for op in matched for each in op.control_inputs)
        after = [op for op in after if op not in matched and op not in read]
        after += self._ancestry.still_needed([x.op for x in found.tensors], read)
        kept = obligations.requirements_of(made)
        unmet = [
            clause
            for clause in obligations.requirements_of(matched)
            if clause not in kept and not now.facts.implies(clause)
        ]
        if not after and not unmet and root.device in (None, now.device):
            return result
        last = scope.with_control_dependencies(after)
        if now in made and (now.inputs or not unmet):  # so that the new op stays the one named
            inputs = [obligations.with_requirements(scope, x, unmet) for x in now.inputs[:1]]
            last = last.with_control_dependencies([*after, *now.control_inputs])
            last = last.with_metadata(**now.metadata).with_device(now.device)
            return last.apply(now.spec, (*inputs, *now.inputs[1:])).outputs[result.index]
        if len(matched) == 1 and root.op_class.IS_IDENTITY and not made:  # it would come back
            raise _RefusedError(f"{root.name!r} is there for its control inputs, device or sizes")
        if unmet:
            return obligations.with_requirements(last, result, unmet)
        return Identity.create(last, result).y

    def _commit(self, replacement: Replacement) -> None:
        """Puts the result in the root's place, and lets go of the ops that nothing needs now."""
        edit, readers, root = self._edit, self._readers, replacement.found.root
        _, result, made = replacement
        for new in made:
            for each in edit.needs(new):
                readers[each][new] = None
        edit.keep(made)
        edit.replace(root.op, [(root, result)], [result.op])
        readers[edit.current(result).op].update(readers.pop(root.op, ()))
        unneeded = [root.op]
        for operation in unneeded:
            self._dead.add(operation)
            for each in dict.fromkeys(edit.needs(operation)):
                readers[each].pop(operation, None)
                self._retried |= self._blocked.pop(each, {})
                if not readers[each] and not copies.is_interface(each):
                    unneeded.append(each)


def _doubt(found: Candidate) -> str:
    """Why the rule's condition does not hold of a match, or "" if it does."""
    where = found.rule.where
    try:
        holds = where is None or bool(where(*found.tensors, **found.values))
    except UndecidedError as error:
        return f"`where` is not proved: {error.diagnostics[0].headline}"
    return "" if holds else "`where` gives False"


def _all_read(operation: Operation) -> list[Output]:
    return [*operation.inputs, *operation.env.size_tensors(operation), *size_sources(operation)]


def _has_type_of(new: Output, old: Output, matched: Mapping[Operation, None]) -> bool:
    """Whether the types are proved equal. A size that the matched ops decided may become any."""
    if new.type is old.type:
        return True
    if (new.dtype, new.rank) != (old.dtype, old.rank):
        return False
    sources = (old.op.env.source_of(name) if (name := name_of(n)) else None for n in old.shape)
    return all(
        is_size_of(old, axis, size) or (source is not None and source.op in matched)
        for axis, (size, source) in enumerate(zip(new.shape, sources, strict=True))
    )


def _unsettled(at: Operation, count: int, names: Iterable[str]) -> ValidationError:
    rules = ", ".join(dict.fromkeys(names))
    reason = f"the rules never settle: they have replaced it {count:,} times, lately by {rules}"
    notes = ["hint: a replacement matches a pattern again; narrow one of them with `where`"]
    return ValidationError([at.location.diagnostic(at.name, reason, notes)])
