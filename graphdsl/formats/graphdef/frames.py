"""Gathers Switch, Merge, Enter and Exit nodes into Branches and While nodes that hold blocks.

Each tensor is alive in one context: some branches and loops, one inside the other. A Switch or an
Enter leads a step in, and a Merge or an Exit a step out.
"""

import posixpath
from collections.abc import Hashable, Iterable, Mapping, Sequence

import attrs

from graphdsl.formats.graphdef import schedule
from graphdsl.formats.importer.definitions import Block, Definition, MalformedError, Ref
from graphdsl.ir.regions import MOST_DEPTH

SWITCHES = ("Switch", "_SwitchN")
PLUMBING = {*SWITCHES, "Merge", "Enter", "Exit", "NextIteration", "LoopCond"}
_MOST_BRANCHES = 10_000
FORWARD = "Forward"
"""The op that gives its inputs, each under another name. No file has it."""
BRANCHES = "Branches"
"""The op that runs one of its blocks. Its inputs are the selector, under each name that it has."""


@attrs.define(eq=False)
class _Context:
    """A branch or a loop body in which tensors are alive, or the top level of a graph."""

    outer: "_Context | None" = None
    selector: Ref | bytes = b""
    """What chooses the branch, or the name of the loop's frame."""
    branch: int = 0
    depth: int = 0
    inner: dict[Ref | bytes, dict[int, "_Context"]] = attrs.field(factory=dict)

    def enter(self, selector: Ref | bytes, branch: int, node: Definition) -> "_Context":
        if self.depth == MOST_DEPTH:
            raise MalformedError(node.name, f"branches and loops nest at most {MOST_DEPTH} deep")
        new = _Context(self, selector, branch, self.depth + 1)
        return self.inner.setdefault(selector, {}).setdefault(branch, new)

    def is_within(self, other: "_Context") -> bool:
        return self is other or (self.outer is not None and self.outer.is_within(other))


@attrs.define(eq=False)
class _Group:
    """The Merge nodes that become one Branches or While node. A loop's Merges hold its state."""

    node: Definition
    context: _Context
    merges: list[Definition] = attrs.field(factory=list)
    places: dict[Ref, int] = attrs.field(factory=dict)
    """Which of the node's results stands for each output of a Merge."""
    test: Ref | None = None


def nested(
    nodes: Mapping[str, Definition],
    parameters: Sequence[str],
    results: Sequence[Ref],
    after: Sequence[str],
    sinks: Sequence[str] = (),
) -> Block:
    """The block of what `results` and `after` need, and those of `sinks` that are not inside."""
    ends = [*sinks, *(ref.node for ref in results), *after]
    order = schedule.needed(nodes, ends, set(parameters))
    if not any(each.op in PLUMBING for each in order):
        return Block(parameters, order, results, after)
    nesting = _Nesting(nodes, order, parameters, results)
    for name in ends[len(sinks) :]:
        if nesting.context_of(name) is not nesting.top:
            reason = "it is inside a branch or a loop, so it cannot be an output"
            raise MalformedError(name, reason, "choose the Merge or the Exit that follows it")
    outside = [name for name in sinks if nesting.context_of(name) is nesting.top]
    whole = nesting.block(nesting.top, parameters, results, [*outside, *after])
    return attrs.evolve(whole, after=after, prefix="")


class _Nesting:
    """Finds each node's context, and builds the nested blocks of branches and loops."""

    def __init__(
        self,
        nodes: Mapping[str, Definition],
        order: Sequence[Definition],
        parameters: Sequence[str],
        results: Sequence[Ref],
    ) -> None:
        self.top, self._given = _Context(), nodes
        self._nodes: dict[str, Definition] = {}
        """Each node as it is once the plumbing is gone."""
        self._contexts: dict[str, _Context] = {}
        self._roots: dict[Ref, Ref] = {}
        """The tensor that each only hands on."""
        self._selectors: dict[str, Ref] = {}
        """What chooses each side of a Switch."""
        self._enters: dict[_Context, list[str]] = {}
        self._read = {ref for node in order for ref in node.inputs} | set(results)
        self._groups: dict[Hashable, _Group] = {}
        self._unbuilt: dict[str, _Group] = {}
        self._in_blocks: set[str] = set()
        for node in order:
            self._place(node)
        self._join_branches(parameters)

    def context_of(self, name: str) -> _Context:
        return self._contexts.get(name, self.top)

    def _add(self, node: Definition, context: _Context) -> None:
        self._nodes[node.name], self._contexts[node.name] = node, context

    def _ref(self, ref: Ref) -> Ref:
        """Each side of a Switch has become a node, since each has a context of its own."""
        side = f"{ref.node}:{ref.output}"
        return Ref(side) if side in self._nodes else ref

    def _place(self, given: Definition) -> None:
        node = attrs.evolve(given, inputs=list(map(self._ref, given.inputs)))
        name, op = node.name, node.op
        if op in PLUMBING and len(node.inputs) < (2 if op in SWITCHES else 1):
            raise MalformedError(name, f"this {op} lacks an input")
        if op == "Merge":
            self._place_merge(node)
            return
        context = max(map(self.context_of, node.needs), key=lambda c: c.depth, default=self.top)
        if not all(context.is_within(self.context_of(each)) for each in node.needs):
            raise MalformedError(name, "its inputs come from branches or loops that never meet")
        if op in (*SWITCHES, "Identity", "Enter") and node.inputs:
            self._roots[Ref(name)] = self._roots.get(node.inputs[0], node.inputs[0])
        if op in SWITCHES:
            self._place_switch(node, context)
        elif op == "Enter":
            frame = node.attrs["frame_name"].s if "frame_name" in node.attrs else b""
            self._add(_forward(node, node.inputs), loop := context.enter(frame, 0, node))
            self._enters.setdefault(loop, []).append(name)
        elif op == "Exit":
            self._place_exit(node, context)
        elif op == "LoopCond":
            if (group := self._loop(context, node)).test is not None:
                raise MalformedError(name, f"its loop has the frame_name of {group.test.node}'s")
            group.test = Ref(name)
            self._add(_forward(node, node.inputs), context)
        else:
            self._add(_forward(node, node.inputs) if op == "NextIteration" else node, context)

    def _place_switch(self, node: Definition, context: _Context) -> None:
        data, selector = node.inputs[:2]
        in_loop = selector.node in self._given and self._given[selector.node].op == "LoopCond"
        count = node.attrs["num_outs"].i if "num_outs" in node.attrs else 2
        if count > _MOST_BRANCHES:
            raise MalformedError(node.name, f"a Switch has at most {_MOST_BRANCHES:,} branches")
        self._add(Definition(node.name, FORWARD, [data], node.after, is_made_up=True), context)
        root = self._roots.get(selector, selector)
        for branch in range(count):
            name = f"{node.name}:{branch}"
            side = Definition(name, FORWARD, [Ref(node.name)], is_made_up=True)
            self._add(side, context if in_loop else context.enter(root, branch, node))
            self._selectors[name] = selector
            if not (in_loop and branch):  # which is how an Exit finds its state
                self._roots[Ref(name)] = self._roots[Ref(node.name)]

    def _group(self, key: Hashable, op: str, context: _Context, node: Definition) -> _Group:
        if key not in self._groups:
            name = f"{posixpath.dirname(node.name) or node.name}:{op}{len(self._groups)}"
            made = Definition(name, op, is_made_up=True)
            self._groups[key] = self._unbuilt[name] = _Group(made, context)
            self._add(made, context.outer or self.top)
        return self._groups[key]

    def _loop(self, context: _Context, node: Definition) -> _Group:
        if context not in self._enters:
            raise MalformedError(node.name, f"this {node.op} belongs to no loop")
        group = self._group(context, "While", context, node)
        group.node.after = self._enters[context]  # until it is built
        return group

    def _place_merge(self, node: Definition) -> None:
        node.inputs = sorted(
            node.inputs, key=lambda ref: schedule.closes_loop(self._given.get(ref.node))
        )
        sides = [self.context_of(ref.node) for ref in node.inputs]
        first = sides[0]
        if schedule.closes_loop(self._given.get(node.inputs[-1].node)):
            start = self._given.get(node.inputs[0].node)
            if len(sides) != 2 or start is None or start.op != "Enter":
                raise MalformedError(node.name, "a loop's Merge takes an Enter and a NextIteration")
            group = self._loop(first, node)
            group.places[Ref(node.name)] = len(group.merges)
            group.merges.append(node)
        elif sides[1:]:
            every = first.outer.inner[first.selector] if first.outer else {}
            if len(sides) != len(every) or set(sides) != set(every.values()):
                raise MalformedError(node.name, "it does not join the branches of one condition")
            self._add(node, first.outer or self.top)  # for `_join_branches`
            return
        self._add(_forward(node, node.inputs[:1]), first)

    def _place_exit(self, node: Definition, context: _Context) -> None:
        group, state = self._loop(context, node), self._roots.get(node.inputs[0])
        if state not in group.places:
            raise MalformedError(node.name, "it does not take the state of its loop from a Switch")
        result = Ref(group.node.name, group.places[state])
        self._add(Definition(node.name, FORWARD, [result]), self.context_of(group.node.name))

    def _join_branches(self, parameters: Sequence[str]) -> None:
        """Groups the Merges of one condition into one node, if they cannot need one another.

        They cannot if they have the same level, which is the most Merges on a path to each.
        """
        nodes, levels = dict(self._nodes), dict.fromkeys(parameters, 0)
        for name, selector in self._selectors.items():
            nodes[name] = attrs.evolve(nodes[name], after=[selector.node])
        merges = [name for name, node in nodes.items() if node.op == "Merge"]
        for node in schedule.needed(nodes, merges, set(parameters)):
            levels[node.name] = max((levels[each] for each in node.needs), default=0)
            if node.op == "Merge":
                levels[node.name] += 1
                self._join(node, levels[node.name])

    def _join(self, merge: Definition, level: int) -> None:
        side = self.context_of(merge.inputs[0].node)
        group = self._group((side.outer, side.selector, level), BRANCHES, side, merge)
        group.merges.append(merge)
        given = [Ref(merge.name), Ref(merge.name, 1)][: 1 + (Ref(merge.name, 1) in self._read)]
        results = [
            Ref(group.node.name, group.places.setdefault(x, len(group.places))) for x in given
        ]
        sides = {self.context_of(ref.node) for ref in merge.inputs}
        after = [name for name in merge.after if self.context_of(name) not in sides]
        self._nodes[merge.name] = attrs.evolve(_forward(merge, results), after=after)

    def block(
        self,
        context: _Context,
        parameters: Sequence[str],
        results: Sequence[Ref],
        after: Sequence[str] = (),
    ) -> Block:
        """The nodes of one context that some results need."""
        own: dict[str, Definition] = {}
        outer: dict[str, None] = {}
        ends, given = [*(ref.node for ref in results), *after], set(parameters)
        pending = list(ends)
        while pending:
            if (name := pending.pop()) in own or name in given:
                continue
            if (home := self.context_of(name)) is context and name in self._nodes:
                if group := self._unbuilt.pop(name, None):
                    (self._build_loop if group.node.op == "While" else self._build_branches)(group)
                own[name] = self._nodes[name]
                own[name].is_repeated = name in self._in_blocks
                pending += own[name].needs
            elif context.is_within(home):
                outer[name] = None
            else:
                raise MalformedError(name, "it is used outside its branch or loop")
        self._in_blocks.update(own)
        order = schedule.needed(own, ends, given | outer.keys())
        return Block(parameters, order, results, after, _shared_scope(order), list(outer))

    def _build_loop(self, group: _Group) -> None:
        if group.test is None:
            raise MalformedError(group.merges[0].name, "its loop has no LoopCond")
        state = [merge.name for merge in group.merges]
        enters = [self._nodes[merge.inputs[0].node] for merge in group.merges]
        test = self.block(group.context, state, [group.test])
        body = self.block(group.context, state, [merge.inputs[1] for merge in group.merges])
        group.node.inputs = [enter.inputs[0] for enter in enters]
        group.node.after = [*test.outer, *body.outer, *(n for each in enters for n in each.after)]
        group.node.attrs = {"cond": test, "body": body}

    def _build_branches(self, group: _Group) -> None:
        """Builds the branches, which give each Merge its value and, if read, its value index."""
        results: dict[_Context, list[Ref]] = {}
        after: dict[_Context, list[str]] = {}
        for merge in group.merges:
            for name in merge.after:
                after.setdefault(self.context_of(name), []).append(name)
            for position, ref in enumerate(merge.inputs):
                results.setdefault(side := self.context_of(ref.node), []).append(ref)
                if Ref(merge.name, 1) in group.places:
                    name, attrs = f"{merge.name}:position{position}", {"value": position}
                    self._add(Definition(name, "Const", attrs=attrs, is_made_up=True), side)
                    results[side].append(Ref(name))
        sides = sorted(results, key=lambda side: side.branch)
        blocks = [self.block(side, [], results[side], after.get(side, ())) for side in sides]
        names = (node.name for block in blocks for node in block.nodes)
        selectors = (self._selectors[name] for name in names if name in self._selectors)
        group.node.inputs = list(dict.fromkeys(selectors))
        group.node.after = list(dict.fromkeys(name for block in blocks for name in block.outer))
        group.node.attrs = {"branches": blocks}


def _forward(node: Definition, inputs: Sequence[Ref]) -> Definition:
    return Definition(node.name, FORWARD, inputs, node.after, is_made_up=node.is_made_up)


def _shared_scope(nodes: Iterable[Definition]) -> str:
    names = [each.name for each in nodes if each.op not in (FORWARD, "Identity", "NoOp")]
    shared = posixpath.commonprefix(names)
    return shared[: shared.rfind("/") + 1]
