"""Editor, the copier that runs a pass on each block of a graph, and copies what it leaves."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.sources import Identity, IdentityN
from graphdsl.errors import ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import GivenLocation, Location
from graphdsl.ir.lookup import fetches_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ImplicitInput, Source
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import needed, reachable, size_sources
from graphdsl.passes import copies
from graphdsl.passes.edits import Edit, Scratch
from graphdsl.variables import NoOp


def edit_of(graph: Graph, outputs: Sequence[Any], function: str) -> Edit:
    """An empty edit of what the outputs, the placeholders and the effects need."""
    ends = fetches_of(as_graph(graph, function), outputs)
    roots = [*ends, *filter(copies.is_interface, graph.operations)]
    operations = needed(roots, (), size_tensors=True)
    if found := validation.faults(operations):
        raise ValidationError(found)
    return Edit(graph, operations, ends)


def edited(edit: Edit, change: Callable[[Edit], None], is_rewrite: bool) -> Graph:
    """Has `change` fill in the edit, and one for each region. Returns the graph that results.

    A rewrite keeps every type, and goes on into the regions that it makes.
    """
    editor = _Editor(edit.block, change, is_rewrite)
    change(edit)
    editor.copy_edited(edit, {x if isinstance(x, Operation) else x.op for x in edit.ends})
    return copies.finish(editor, edit.block)


class _Editor(copies.Copier):
    def __init__(self, root: Graph, change: Callable[[Edit], None], is_rewrite: bool) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._change, self._is_rewrite = change, is_rewrite
        self._root = root
        self._edit: Edit

    def value(self, old: Output) -> Output:
        return self.values[self._edit.current(old)]

    def location(self, old: Operation) -> Location:
        is_given = isinstance(old.location, GivenLocation)
        return (old if is_given else self._edit.anchors.get(old, old)).location

    def function_name(self, old: Region) -> str:
        if not isinstance(old.root, Scratch):
            return super().function_name(old)
        name = copy.deepcopy(self._root.region_names).claim(old.name.partition("/")[2])
        return self._outermost.scope.names.reserve(name)

    def copy_region(self, old: Region) -> None:
        edit = Edit(old, old.live.operations, old.results)
        if self._is_rewrite:
            self._change(edit)
        elif not isinstance(old.root, Scratch):
            changed = (x for x in old.parameters if self.values[x].type is not x.type)
            edit.retyped.update((x, self.values[x].type) for x in changed)
            self._change(edit)
        self.copy_edited(edit, set())

    def copy_edited(self, edit: Edit, listed: set[Operation]) -> None:
        """Copies the ops that are still needed. Those in `listed` must keep their names."""
        self._edit = edit
        if not edit.replaced and not edit.made:
            self.copy_all(edit.operations)
            return
        paths = _Paths(edit, listed)
        ends = [edit.current(x).op for x in edit.ends if isinstance(x, Output)]
        ends += edit.current_operations(x for x in edit.ends if isinstance(x, Operation))
        everything = (*edit.operations, *edit.anchors)
        ends += [op for op in everything if copies.is_interface(op) and op not in edit.replaced]
        live = reachable(
            [*ends, *(op for op, at in paths.heirs.items() if at in listed)], edit.needs
        )
        for old in edit.operations:
            if old in live:
                self._copy(old)
            for new in edit.made.get(old, ()):
                if new in live:
                    self._copy_new(new, paths)
        for x in edit.block.aliases.tensors.values():
            if edit.current(x) in self.values:
                self.pass_on_aliases(x, self.value(x))
        for old in edit.operations if edit.block.attrs_as_written else ():
            if old not in live:
                self.build_in(old)

    def _copy_new(self, first: Operation, paths: "_Paths") -> None:
        """Copies a new op after those that it needs, which later rewrites may have made."""
        edit, pending = self._edit, [first]
        while pending:
            if missing := [op for op in edit.needs(pending[-1]) if op not in self.operations]:
                pending += missing[::-1]
            elif (new := pending.pop()) not in self.operations:
                made = self._copy(new, paths.of(new))
                if paths.heirs.get(new) in edit.block.built_in:
                    made.env.built_in.add(made)

    def _copy(self, old: Operation, path: str | None = None) -> Operation:
        edit = self._edit
        for earlier in old.control_inputs:
            if earlier in edit.replaced:
                now = edit.current_operations([earlier])
                self.operations[earlier] = [new for op in now for new in self.operations[op]]
        for x in size_sources(old) if old.spec.symbols else ():
            self.bind(x, self.value(x))
        tensors = {x: self.value(x) for x in old.env.size_tensors(old)}
        return self.copy(old, None, path, tensors)


class _Paths:
    """Names the new ops. One that gives all the results of an old op is its heir, and has its name.

    Any other is in the old op's scope, and takes no name that the block had.
    """

    def __init__(self, edit: Edit, listed: set[Operation]) -> None:
        self._edit, self._counts = edit, Counter[str]()
        self._taken = {op.path for op in edit.block.operations}
        self.heirs: dict[Operation, Operation] = {}
        """The old op behind each heir."""
        for old in (op for op in edit.operations if op in edit.replaced):
            heir = self._heir(old)
            if heir is None and old in listed:
                heir = self._alias(old)
            if heir is not None:
                self.heirs[heir] = old

    def _heir(self, old: Operation) -> Operation | None:
        edit = self._edit
        if old.is_a(Source, ImplicitInput) and old in edit.own_copies:
            return edit.own_copies[old]  # since feeds and checkpoints go by its name
        results = self._results(old)
        found = [x.op for x in results[:1]] or edit.current_operations([old])
        if len(found) != 1 or edit.anchors.get(heir := found[0]) is not old:
            return None
        is_whole = list(map(id, heir.outputs)) == list(map(id, results))
        return heir if is_whole else None

    def _results(self, old: Operation) -> list[Output]:
        """What stands for the op's results. A rule may have replaced only the first."""
        now = map(self._edit.current, old.outputs)
        return list(itertools.takewhile(lambda x: x.op is not old, now))

    def _alias(self, old: Operation) -> Operation:
        edit, results = self._edit, self._results(old)
        read = {x.op for x in results}
        scope = edit.scope_at(old, (op for op in edit.current_operations([old]) if op not in read))
        if len(results) == 1:
            alias = Identity.create(scope, *results).op
        else:
            alias = (IdentityN.create(scope, results) if results else NoOp.create(scope)).op
        edit.keep([alias])
        return alias

    def of(self, new: Operation) -> str:
        if new in self.heirs:
            return self.heirs[new].path
        folder, slash, _ = self._edit.anchors[new].path.rpartition("/")
        path = wanted = f"{folder}{slash}{new.name.partition('/')[2]}"
        while path in self._taken:
            self._counts[wanted] += 1
            path = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(path)
        return path
