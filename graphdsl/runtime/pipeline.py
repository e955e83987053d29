"""Pipeline, the passes and optimisations that a session applies to each part that it runs."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import attrs

from graphdsl._util import trees
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.names import legalised
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.passes import copies
from graphdsl.passes.extraction import copied_part
from graphdsl.passes.rule import Rule, Rules, rewrite
from graphdsl.runtime import optimisations
from graphdsl.runtime.dump import Stages
from graphdsl.runtime.optimisations import Optimisations
from graphdsl.variables import VariableOp

Pass: TypeAlias = Callable[[Graph, Sequence[Any]], Graph]
Step: TypeAlias = "str | Pass | Rules"
Fetch: TypeAlias = Output | Operation

DEFAULT_PIPELINE: tuple[str, ...] = optimisations.NAMES
"""The steps of a session that is given no `optimize`."""


@attrs.frozen
class Pipeline:
    """Steps, each of which is an optimisation's name, a pass, or some rules."""

    steps: tuple[Step, ...]

    @staticmethod
    def chosen(optimize: bool | Mapping[str, bool] | Sequence[Step]) -> "Pipeline":
        """The steps that a session's `optimize` argument asks for."""
        if isinstance(optimize, bool):
            return Pipeline(DEFAULT_PIPELINE if optimize else ())
        if isinstance(optimize, Mapping):
            if all(n in DEFAULT_PIPELINE and isinstance(on, bool) for n, on in optimize.items()):
                return Pipeline(tuple(n for n in DEFAULT_PIPELINE if optimize.get(n, True)))
        elif isinstance(optimize, list | tuple) and all(map(_is_step, optimize)):
            return Pipeline(tuple(optimize))
        names = list(DEFAULT_PIPELINE)
        wanted = (
            f"a bool, a list of passes, rules and names from {names}, or a dict from those names"
        )
        reason = f"optimize is {wanted} to bools, not {optimize!r:.200}"
        raise InvalidArgumentError(here(reason))

    @property
    def optimisations(self) -> Optimisations:
        return Optimisations.only([step for step in self.steps if isinstance(step, str)])

    @property
    def passes(self) -> list[tuple[str, Pass]]:
        """The steps that make a new graph, with a name for each."""
        found: list[tuple[str, Pass]] = []
        steps = (step for step in self.steps if not isinstance(step, str))
        for is_function, some in itertools.groupby(steps, callable):
            if is_function:
                found += [(_name_of(each), cast(Pass, each)) for each in some]
            else:  # rules that follow each other settle together
                found.append(("rewrite", functools.partial(_rewritten, list(some))))
        return found

    def applied(
        self, graph: Graph, feeds: Sequence[Output], fetches: Sequence[Fetch]
    ) -> tuple[list[Output], list[Fetch]]:
        """The feeds and fetches in the graph that the passes make of the part between them."""
        copier = copied_part(graph, feeds, fetches)
        part = copies.finish(copier, graph)
        fed = [copier.values[x] for x in feeds]
        ends = [copier.values[x] if isinstance(x, Output) else _copy_of(x, copier) for x in fetches]
        if stages := Stages.of_passes():
            stages.write("0-built.gdsl", f"{part}\n")
        for number, (name, function) in enumerate(self.passes, 1):
            part = function(part, list(dict.fromkeys(ends)))
            ends = _found(name, part, ends, graph)
            if stages:
                stages.write(f"{number}-{legalised(name)[:80]}.gdsl", f"{part}\n")
        return [_input(part, x) for x in fed], ends


def _is_step(step: Any) -> bool:
    if isinstance(step, str):
        return step in DEFAULT_PIPELINE
    return callable(step) or all(isinstance(each, Rule) for each in trees.flatten(step))


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _rewritten(rules: Any, graph: Graph, outputs: Sequence[Any]) -> Graph:
    return rewrite(graph, rules, outputs)


def _copy_of(operation: Operation, copier: copies.Copier) -> Operation:
    """The copy of a fetched op, which is a placeholder if its results are fed."""
    return (*copier.operations[operation], *(copier.values[x].op for x in operation.outputs))[0]


def _found(name: str, new: Any, ends: Sequence[Fetch], original: Graph) -> list[Fetch]:
    """The ends in what a pass returned. Raises unless that can stand for the original."""

    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(here(f"the pass {name} {reason}"))

    if not isinstance(new, Graph):
        raise refusal(f"must return a Graph, not {new!r:.60}")
    for x in ends:
        operation = x if isinstance(x, Operation) else x.op
        index = -1 if isinstance(x, Operation) else x.index
        if operation.name not in new or index >= len(new.operation(operation.name).outputs):
            raise refusal(f"has lost the output {x.name!r}")
        if isinstance(x, Output) and (now := new.output(x.name)).dtype is not x.dtype:
            raise refusal(f"has made {now.type} of the output {x.name!r}, which is {x.type}")
    for op in (each for each in new.operations if each.is_a(VariableOp)):
        old = original.operation(op.name) if op.name in original else None
        if old is None or old.result_types != op.result_types:
            raise refusal(f"cannot add or change a variable, as it does {op.name!r}")
    return [new.output(x.name) if isinstance(x, Output) else new.operation(x.name) for x in ends]


def _input(graph: Graph, old: Output) -> Output:
    """The placeholder that stands for `old`. One that a pass dropped still gives its sizes."""
    if old.op.name not in graph:
        return graph.scope.apply(old.op.spec, (), old.op.name, old.op.location).outputs[0]
    new = graph.operation(old.op.name)
    if not new.is_a(Placeholder) or new.outputs[0].dtype is not old.dtype:
        raise InvalidArgumentError(here(f"a pass must keep this input, {old.type}", old.op.name))
    return new.outputs[0]
