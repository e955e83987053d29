"""If, Loop and Scan."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from graphdsl import _namespace as gd
from graphdsl.control import tracing
from graphdsl.formats.importer import common
from graphdsl.formats.importer.definitions import Block
from graphdsl.formats.importer.node import Node, Refusal
from graphdsl.formats.importer.translation import Value
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of, scalar
from graphdsl.formats.onnx.importer import OnnxImporter
from graphdsl.ir.known_values import passed_on_from
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size

_LONGEST_SCAN = 2**31 - 2  # exporters write the largest int64 for a loop with no count
_UNHEEDED = "its body may stop it, and runtimes disagree on that in a loop with no condition"


def _built(
    node: Node, block: Block, inputs: Sequence[Value], scope: Scope, prefix: str = ""
) -> tuple[list[Value], list[Operation]]:
    """A loop builds its body several times, so nested loops need a limit on the total."""
    cast(OnnxImporter, node._frame.importer).count_written_out(node, len(block.nodes) + 1)
    return node._frame.call(block, inputs, scope, prefix)


def _call(node: Node, block: Block, inputs: Sequence[Output]) -> list[Output]:
    """Builds a block in the current region. Its first result waits for its checks."""
    scope = gd.current_scope()
    results, checks = _built(node, block, inputs, scope)
    if not all(isinstance(x, Output) for x in results):
        node.refuse("only tensors can leave a branch or a loop")
    first, *rest = cast(list[Output], results)
    with scope.with_control_dependencies(checks):
        return [gd.identity(first) if checks else first, *rest]


def _in_line(node: Node, block: Block, inputs: Sequence[Value], folder: str = "") -> list[Value]:
    """Builds a block in the node's own place, with no region around it."""
    scope = node._frame.scope
    prefix = gd.current_scope().names.prefix.removeprefix(scope.names.prefix)
    results, checks = _built(node, block, inputs, scope, prefix + folder)
    node._after += checks
    return results


@converter("If")
def if_(node: Node, condition: Output) -> Sequence[Value]:
    branches = node.attr("then_branch"), node.attr("else_branch")
    if node.is_constant(condition):  # the other branch may have another rank, or not be valid
        return _in_line(node, branches[not node.constant(condition).item()], [])
    earlier: list[Output] = []

    def branch(block: Block) -> list[Output]:
        results = _call(node, block, [])
        if difference := _rank_difference(earlier, results):
            _constant_because(node, condition, f"its branches give {difference}")
        earlier[:] = results
        return results

    if_true, if_false = (functools.partial(branch, block) for block in branches)
    return cast(list[Output], gd.cond(scalar(condition), if_true, if_false))


def _rank_difference(some: Sequence[Output], others: Sequence[Output]) -> str:
    for x, y in zip(some, others, strict=False):
        if None not in (x.rank, y.rank) and x.rank != y.rank:
            return f"{x.type} and {y.type}, whose ranks differ"
    return ""


def _constant_because(node: Node, x: Output, cause: str) -> Array:
    """The value of `x`, or a refusal that says why it is needed."""
    try:
        return node.constant(x)
    except Refusal as refusal:
        node.refuse(f"{cause}, so {refusal.reason}", refusal.hint)


class _Probe(NamedTuple):
    """What one trial of a loop's body shows."""

    never_stops: bool
    """Whether it leaves a true condition true."""
    rows: list[tuple[DType, list[Size | None]]]
    """The rows that it collects, with None for a size that is decided in each turn."""


@converter("Loop")
def loop(
    node: Node, count: Output | None = None, condition: Output | None = None, *first: Value
) -> Sequence[Value]:
    if count is None and condition is None:
        node.refuse("it has neither a count nor a condition, so it never ends")
    body, state = node.attr("body"), [x for x in first if isinstance(x, Output)]
    if len(state) < len(first):
        return _unrolled(node, body, count, condition, first)
    probe = _probed(node, body, state)
    if condition is None and not probe.never_stops:
        node.refuse(_UNHEEDED)
    goes_on = probe.never_stops and (condition is None or _is_true(node, condition))
    if (
        goes_on
        and count is not None
        and (not node.is_constant(count) or node.constant(count).item() <= _LONGEST_SCAN)
        and not any(None in shape for _, shape in probe.rows)
    ):
        return _counted(node, body, count, state)
    return _open_ended(node, body, count, condition, state, probe)


def _is_true(node: Node, x: Output) -> bool:
    return node.is_constant(x) and bool(node.constant(x).item())


def _probed(node: Node, body: Block, state: Sequence[Output]) -> _Probe:
    scope, types = gd.current_scope(), [TensorType(gd.int64, ()), TensorType(gd.bool, ())]
    types += [x.type for x in state]
    trace = tracing.Trace.start(scope, scope.claim("probe"), [("state", each) for each in types])
    verdict, *results = trace.call(_call, node, body, trace.parameters)
    source = verdict
    while source.op.env is trace.region and (before := passed_on_from(source)) is not None:
        source = before
    is_true = source is trace.parameters[1] or _is_true(node, verdict)
    trace.discard()
    if difference := _rank_difference(state, results):
        node.refuse(f"before and after a turn, its state has {difference}")
    for row in results[len(state) :]:
        rank_of(node, row)
    rows = [
        (row.dtype, [None if trace.region.decides(n) else n for n in row.shape])
        for row in results[len(state) :]
    ]
    return _Probe(is_true and not _stops_by_state(body), rows)


def _stops_by_state(body: Block) -> bool:
    """Such a verdict may be true for the sizes of the trial, and false once the state has grown."""
    sources = {body.results[0].node}
    for each in reversed(body.nodes):
        if each.name in sources:
            sources.update(each.needs)
    return not sources.isdisjoint(body.parameters[2:])


def _counted(node: Node, body: Block, count: Output, state: Sequence[Output]) -> list[Output]:
    """A scan, which has a gradient and gives stacks of an exact length."""

    def step(old: Sequence[Output], turn: Output) -> tuple[list[Output], list[Output]]:
        _, *results = _call(node, body, [turn, gd.constant(True), *old])
        return results[: len(state)], results[len(state) :]

    turns = gd.arange(common.size(node, gd.maximum(scalar(count), 0)), dtype=gd.int64)
    last, stacks = gd.scan(step, list(state), turns)
    return [*last, *stacks]


def _open_ended(
    node: Node,
    body: Block,
    count: Output | None,
    condition: Output | None,
    state: Sequence[Output],
    probe: _Probe,
) -> list[Output]:
    """A while loop, in whose state each stack of rows grows."""

    def keep_going(turn: Output, goes_on: Output, *_: object) -> Output:
        return goes_on if count is None else goes_on & (turn < scalar(count))

    def advance(turn: Output, goes_on: Output, old: list[Output], stacks: list[Output]) -> Any:
        verdict, *results = _call(node, body, [turn, goes_on, *old])
        rows = zip(stacks, results[len(old) :], probe.rows, strict=True)
        stacks = [_appended(stack, row, shape) for stack, row, (_, shape) in rows]
        return turn + 1, scalar(verdict), results[: len(old)], stacks

    empty = [
        common.blanks([0, *(0 if n is None else n for n in shape)], dtype)
        for dtype, shape in probe.rows
    ]
    first = gd.constant(True) if condition is None else scalar(condition)
    start = gd.constant(0, gd.int64), first, list(state), empty
    *_, last, stacks = gd.while_loop(keep_going, advance, start)
    return [*last, *stacks]


def _appended(stack: Output, row: Output, shape: Sequence[Size | None]) -> Output:
    if None in shape:  # the first row decides those sizes, and the others must agree with it
        fits = gd.all(gd.shape(stack)[1:] == gd.shape(row)) | (stack.shape[0] < 1)
        stack = common.checked(stack, fits, "the rows that a loop collects differ in shape")
        stack = gd.reshape(stack, [stack.shape[0], *row.shape])
    return gd.concat([stack, row[None]])


def _unrolled(
    node: Node, body: Block, count: Output | None, condition: Output | None, first: Sequence[Value]
) -> list[Value]:
    """Each turn written out, since a sequence exists only while the model loads."""

    def known(x: Value) -> int:
        cause = "its state has a sequence or an optional value"
        return int(_constant_because(node, cast(Output, x), cause).item())

    state, rows = list(first), list[list[Value]]()
    verdict: Value = gd.constant(True) if condition is None else condition
    while (count is None or len(rows) < known(count)) and known(verdict):
        turn = gd.constant(common.count(node, len(rows)), gd.int64)
        verdict, *results = _in_line(node, body, [turn, verdict, *state], f"{len(rows)}/")
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if condition is None and count is not None and len(rows) < known(count):
        node.refuse(_UNHEEDED)
    stacks = [gd.stack(cast(Sequence[Output], each)) for each in zip(*rows, strict=True)]
    return [*state, *stacks]


@converter("Scan")
def scan(node: Node, *inputs: Output) -> Sequence[Output]:
    body, count = node.attr("body"), node.attr("num_scan_inputs")
    if not 0 < count <= len(inputs):
        node.refuse(f"it has {len(inputs)} inputs, but num_scan_inputs={count}")
    state, scanned = inputs[: len(inputs) - count], inputs[len(inputs) - count :]
    given = len(body.results) - len(state)

    def ways(side: str, length: int) -> list[tuple[int, int]]:
        axes, directions = (
            node.attr(f"scan_{side}_{n}", [0] * length) for n in ("axes", "directions")
        )
        if not set(directions) <= {0, 1}:
            node.refuse(f"scan_{side}_directions={directions} is not supported")
        return list(zip(axes, directions, strict=True))

    def step(old: Sequence[Output], rows: Sequence[Output]) -> tuple[list[Output], list[Output]]:
        results = _call(node, body, [*old, *rows])
        return results[: len(state)], results[len(state) :]

    xs = []
    for x, (axis, is_reversed) in zip(scanned, ways("input", count), strict=True):
        rows = gd.moveaxis(x, axis, 0) if axis_in(node, axis, rank_of(node, x)) else x
        xs.append(gd.flip(rows, axis=0) if is_reversed else rows)
    last, stacks = gd.scan(step, list(state), xs)
    for stack, (axis, is_reversed) in zip(stacks, ways("output", given), strict=True):
        rows = gd.flip(stack, axis=0) if is_reversed else stack
        last.append(gd.moveaxis(rows, 0, axis) if axis else rows)
    return cast(list[Output], last)
