"""Converters for calls, branches and loops. They build regions, in which lists are tensors."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import attrs

from graphdsl.array.assertions import Assert
from graphdsl.array.builders import build
from graphdsl.array.creation import zeros
from graphdsl.array.sources import constant, identity
from graphdsl.control import cond, loop_state, tracing, while_loop
from graphdsl.formats.graphdef.frames import BRANCHES, FORWARD
from graphdsl.formats.graphdef.importer import GraphDefImporter
from graphdsl.formats.graphdef.lists import TensorList
from graphdsl.formats.importer.definitions import Block, Ref
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.formats.importer.translation import NodeError
from graphdsl.ir.known_values import is_plain, passed_on_from
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, equal

Value: TypeAlias = Output | TensorList
_Built: TypeAlias = tuple[list[Value], list[Operation]]
"""A block's results, and the checks that must run beside them."""
_Branch: TypeAlias = Callable[[], _Built]


@converter(FORWARD, "IdentityN", outputs=["output"])
def _forward(node: Node, *inputs: Value) -> Sequence[Value]:
    return inputs


def _block(node: Node, held: Block | str) -> Block:
    library = cast(GraphDefImporter, node._frame.importer).library
    if isinstance(held, str) and held not in library:
        node.refuse(f"it calls the function {held!r}, which is not in the file")
    return library[held] if isinstance(held, str) else held


def _in_region(node: Node, held: Block | str, inputs: Sequence[Value]) -> _Built:
    return cast(_Built, node._frame.call(_block(node, held), inputs, current_scope()))


@converter("PartitionedCall", "StatefulPartitionedCall", outputs=["output"])
def _call(node: Node, *inputs: Value) -> Sequence[Value]:
    """Inlines a function, so that what is known of its inputs is known inside it."""
    frame = node._frame
    prefix = current_scope().names.prefix.removeprefix(frame.scope.names.prefix)
    results, node._after = frame.call(_block(node, node.attr("f")), inputs, frame.scope, prefix)
    return cast(list[Value], results)


def _truth(x: Output) -> Output:
    """A condition as TensorFlow reads it: a scalar that is not zero, or a tensor with elements."""
    if x.rank:
        return constant(math.prod(x.shape)) > 0
    return x if x.dtype is dtypes.bool_ else x != 0


@converter("If", "StatelessIf", outputs=["output"])
def _if(node: Node, condition: Output, *inputs: Value) -> Sequence[Value]:
    return _one_of(
        node, _truth(condition), [node.attr("else_branch"), node.attr("then_branch")], inputs
    )


@converter("Case", "StatelessCase", outputs=["output"])
def _case(node: Node, index: Output, *inputs: Value) -> Sequence[Value]:
    return _one_of(node, index, node.attr("branches"), inputs)


@converter(BRANCHES)
def _branches(node: Node, *selectors: Output) -> Sequence[Value]:
    """Converts with the first selector. A tensor that only some selectors alias cannot be fed."""
    names = [set(_aliases(each)) for each in selectors]
    root = selectors[0].op.env.root
    apart = set.union(*names) - set.intersection(*names)
    root.built_in.update(x.op for x in apart if x.op.env is root)
    return _case(node, selectors[0])


def _aliases(x: Output | None) -> Iterator[Output]:
    while x is not None:
        yield x
        x = passed_on_from(x)


def _one_of(
    node: Node, index: Output, blocks: Sequence[Block | str], inputs: Sequence[Value]
) -> Sequence[Value]:
    """Builds the block that `index` chooses. An index that is out of range chooses the last."""

    def among(some: Sequence[Block | str], first: int) -> _Built:
        if not (half := len(some) // 2):
            return _in_region(node, some[0], inputs)
        lower = functools.partial(among, some[:half], first)
        upper = functools.partial(among, some[half:], first + half)
        if index.dtype is dtypes.bool_:
            return _either(node, index, upper, lower)
        return _either(node, (index >= 0) & (index < first + half), lower, upper)

    results, node._after = among(blocks, 0)
    return results


def _either(node: Node, pred: Output, if_true: _Branch, if_false: _Branch) -> _Built:
    op = tracing.Named(current_scope(), cond.Cond)
    traces = [op.trace("if_true"), op.trace("if_false")]
    built: list[_Built | None] = []
    for is_taken, trace, branch in zip((True, False), traces, (if_true, if_false), strict=True):
        try:
            built.append(trace.call(branch))
            if any(each.signature.fault for each in trace.region.operations):
                built[-1] = None if _is_never(node, pred, is_taken) else built[-1]
        except NodeError:
            if not _is_never(node, pred, is_taken):
                raise
            built.append(None)
    if None in built:  # what constants rule out need not be convertible
        position = built.index(None)
        traces[position] = op.trace("never")
        built[position] = traces[position].call(_failing, built[1 - position], traces[1 - position])
    (ours, our_checks), (theirs, their_checks) = (each for each in built if each)
    if len(ours) != len(theirs):
        node.refuse(f"one branch gives {len(ours)} results, and the other {len(theirs)}")
    pairs = [_joined(node, traces, *pair) for pair in zip(ours, theirs, strict=True)]
    results = [
        _after(trace, [pair[side] for pair in pairs if pair], checks)
        for side, (trace, checks) in enumerate(zip(traces, (our_checks, their_checks), strict=True))
    ]
    outputs = cond.finish(op, pred, traces, results)
    each = iter(outputs)
    values = [_like(x, next(each)) if pair else x for x, pair in zip(ours, pairs, strict=True)]
    return values, [] if any(pairs) else [outputs[0].op]


def _is_never(node: Node, pred: Output, value: bool) -> bool:
    known = node._frame.importer.knowledge.of(pred)
    return is_plain(pred, known) and bool(known) is not value


def _failing(other: _Built, trace: tracing.Trace) -> _Built:
    """A branch that has the other's types. Only a feed for its condition could make it run."""

    def blank(x: Output) -> Output:
        sizes = [0 if trace.region.decides(size) else size for size in x.shape] if x.rank else []
        return zeros(sizes, dtype=x.dtype)

    values = [
        blank(x) if isinstance(x, Output) else x if x.rows is None else x.holding(blank(x.rows))
        for x in other[0]
    ]
    reason = "this branch could not be converted, and its condition was constant in the file"
    return values, [build(Assert, False, reason).op]


def _joined(node: Node, traces: Sequence[tracing.Trace], a: Value, b: Value) -> list[Output]:
    """A tensor from each branch, of types that agree. A list that neither changes needs none."""
    if isinstance(a, TensorList) and isinstance(b, TensorList):
        if a is b:
            return []
        rows = a.rows if b.rows is None else b.rows
        if rows is None:
            node.refuse("it chooses between lists that hold nothing")
        pair = [
            trace.call(x.rows_for, rows.shape[1:]) for trace, x in zip(traces, (a, b), strict=True)
        ]
        return _joined(node, traces, *pair)
    if isinstance(a, TensorList) or isinstance(b, TensorList):
        node.refuse("one branch gives a list where the other gives a tensor")
    if None not in (a.rank, b.rank) and a.rank != b.rank:
        node.refuse(f"its branches give {a.type} and {b.type}, whose ranks differ")
    return [a, b]


def _like(value: Value, tensor: Output) -> Value:
    return tensor if isinstance(value, Output) else value.holding(tensor)


def _after(trace: tracing.Trace, results: list[Output], checks: list[Operation]) -> list[Output]:
    """The results as the region's own. There is at least one, which waits for the checks."""
    with trace.scope.with_control_dependencies(checks):
        first = [identity(x) if checks else x for x in results[:1]] or [constant(False)]
    return trace.tensors([*first, *results[1:]])


def _unchanged(body: Block) -> list[bool]:
    """For each item of a loop's state, whether the body only hands it on."""
    sources = {Ref(name): name for name in body.parameters}
    for node in body.nodes:
        if node.op in (FORWARD, "Identity", "IdentityN"):
            pairs = enumerate(node.inputs)
            sources.update((Ref(node.name, i), sources[ref]) for i, ref in pairs if ref in sources)
    pairs_out = zip(body.results, body.parameters, strict=True)
    return [sources.get(result) == name for result, name in pairs_out]


def _parameter(trace: tracing.Trace, x: Value | TensorType) -> Value:
    def of_type(type_: TensorType) -> Output:
        return trace.region.parameter(type_, "state")

    if not isinstance(x, TensorList):
        return of_type(x if isinstance(x, TensorType) else x.type)
    if x.rows is not None:
        return attrs.evolve(x, rows=of_type(x.rows.type))

    def later(item: Sequence[Size]) -> Output:
        return of_type(TensorType(x.dtype, [x.length, *item]))

    return attrs.evolve(x, make_rows=later)


@converter("While", "StatelessWhile", outputs=["output"])
def _while(node: Node, *start: Value) -> Sequence[Value]:
    body = _block(node, node.attr("body"))
    changing = [i for i, stays in enumerate(_unchanged(body)) if not stays]
    op = tracing.Named(current_scope(), while_loop.While)
    places = [i for i in changing if isinstance(start[i], Output)]

    def traced(types: Sequence[TensorType]) -> tuple[list[Any], Any]:
        test, turn = op.trace("keep_going"), op.trace("body")
        tested, given, known = list(start), list(start), dict(zip(places, types, strict=True))
        for i in changing:
            tested[i], given[i] = (_parameter(t, known.get(i, start[i])) for t in (test, turn))
        verdict = test.call(_in_region, node, node.attr("cond"), tested)
        results, checks = turn.call(_in_region, node, body, given)
        if any(not isinstance(results[i], Output) for i in places):
            node.refuse("an item of its state is both a list and a tensor")
        turn.parameters = [cast(Output, given[i]) for i in places]
        return [results[i] for i in places], (tested, given, verdict, results, checks)

    tensors = [x for i in places if isinstance(x := start[i], Output)]
    _, built = loop_state.settled(op, tensors, traced)
    test, turn = op.traces
    tested, given, ((verdict,), test_checks), results, checks = built
    carried = {
        i: stages
        for i in changing
        if (stages := _carried(node, test, turn, start[i], tested[i], given[i], results[i]))
    }
    if not carried:
        node.refuse("nothing changes from one turn of the loop to the next")
    first, test.parameters, turn.parameters, last = map(list, zip(*carried.values(), strict=True))
    verdicts = _after(test, [test.call(_truth, verdict)], test_checks)
    outputs = while_loop.finish(op, first, test, verdicts, turn, _after(turn, last, checks))
    if any(old.type != new.type for old, new in zip(first, last, strict=True)):
        node._after.append(outputs[0].op)  # only its run can tell that it keeps its shapes
    final = dict(zip(carried, outputs, strict=False))
    return [_like(x, final[i]) if i in final else x for i, x in enumerate(start)]


def _carried(node: Node, test: tracing.Trace, turn: tracing.Trace, *items: Value) -> list[Output]:
    """An item of the state as tensors: at the start, in the test, and before and after a turn."""
    lists = [x for x in items if isinstance(x, TensorList)]
    tensors = [x for x in items if isinstance(x, Output)]
    if lists and tensors:
        node.refuse("an item of its state is both a list and a tensor")
    if lists:
        rows = next((x.rows for x in lists if x.rows is not None), None)
        if rows is None:
            if lists[3].length != lists[0].length:
                node.refuse("a list in its state changes its length")
            return []
        if any(map(turn.region.decides, rows.shape)):
            node.refuse("the size of the items that it collects is decided in each turn")
        tensors = [x.rows_for(rows.shape[1:]) for x in lists[:3]]
        tensors.append(turn.call(lists[3].rows_for, rows.shape[1:]))
        if lists[0].length == 0 and lists[3].length != 0:
            node.refuse("a list grows in it", "make the list with the size that it will have")
    old, new = tensors[0], tensors[-1]
    if None not in (old.rank, new.rank) and not (
        _may_stay(old, new) if lists else old.rank == new.rank
    ):
        node.refuse(f"its state changes shape, from {old.type} to {new.type}")
    return tensors


def _may_stay(old: Output, new: Output) -> bool:
    pairs = zip(old.shape, new.shape, strict=False)
    return old.rank == new.rank and all(equal(a, b) is not False for a, b in pairs)
