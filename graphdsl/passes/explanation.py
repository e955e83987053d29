"""Says why a rule does or does not replace a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphdsl.errors import ValidationError
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.regions import Region
from graphdsl.ir.text.printer import Writer
from graphdsl.passes.edits import Edit
from graphdsl.passes.matching import Miss
from graphdsl.passes.patterns import Trace
from graphdsl.passes.rewriter import Rewriter

if TYPE_CHECKING:
    from graphdsl.passes.rule import Rule


def explained(rule: Rule, x: Output) -> str:
    """Tries the rule at `x`, where every op of its graph counts as a reader."""
    block, misses = x.op.env, list[Miss]()
    assert isinstance(block, Graph)
    ends = block.results if isinstance(block, Region) else ()
    rewriter = Rewriter(Edit(block, block.operations, ends), misses)
    failure = f"the rule {rule.name} does not replace {label(x)!r}"
    outlines = [each for each in rule.traced.outlines if each.result.index == x.index]
    try:
        applied = rewriter.first([(rule, outline) for outline in outlines], x.op)
    except ValidationError as error:
        return f"{failure}: {error.diagnostics[0].headline}"
    if applied:
        given = zip(rule.traced.tensors, map(label, applied.found.tensors), strict=True)
        arguments = ", ".join(f"{n}={v}" for n, v in (*given, *applied.found.values.items()))
        return f"the rule {rule.name} replaces {label(x)!r}, with {arguments}"
    if rewriter.refusal or not misses:
        return f"{failure}: {rewriter.refusal or 'the pattern gives another result of its op'}"
    return f"{failure}: {_described(_furthest(misses, outlines))}"


def _furthest(misses: list[Miss], outlines: list[Trace]) -> Miss:
    """The miss that got furthest. One in an exact trace comes after a whole outline has matched."""
    rough = {outline.result.op.env for outline in outlines}
    return max(misses, key=lambda miss: (miss.wanted.op.env not in rough, miss.depth))


def _described(miss: Miss) -> str:
    wanted, found = miss.wanted.op, miss.found.op
    if miss.bound is not None:
        return f"{wanted.name} cannot be both {label(miss.bound)!r} and {label(miss.found)!r}"
    if wanted.op_class is found.op_class and miss.wanted.index != miss.found.index:
        return f"the pattern has result {miss.wanted.index} of {found.type}, not {miss.found.name}"
    is_alike = wanted.op_class is found.op_class
    what = _call(wanted) if is_alike else wanted.type if wanted.inputs else "a constant"
    return f"the pattern has {what} where {found.name!r} is {_call(found)}, at {found.location}"


def _call(operation: Operation) -> str:
    call = Writer().call(operation.spec, list(map(label, operation.inputs)))
    return (
        call
        if operation.inputs or not operation.outputs
        else f"{call}: {operation.outputs[0].type}"
    )
