"""Gradients through branches, loops and functions. Each runs the region again, then backwards."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.indexing import Mode, Rows
from graphdsl.control.branching import Cond, cond
from graphdsl.control.functions import Call
from graphdsl.control.loops import Scan, While, scan
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region
from graphdsl.passes.gradients.backward import (
    REGION_RULES,
    Parts,
    Replay,
    downstream,
    fitted,
    refuse,
    sources_of,
    total,
)


def _reached(region: Region, given: Sequence[Parts], wanted: Sequence[bool]) -> list[Output]:
    """The results that have a gradient, and pass it on to a wanted input."""
    active = downstream(
        region.live, (x for x, want in zip(region.parameters, wanted, strict=True) if want)
    )
    return [y for y, parts in zip(region.results, given, strict=True) if parts and y in active]


def _through(
    region: Region, inputs: Sequence[Output], given: Sequence[Parts], wanted: Sequence[bool]
) -> list[Parts]:
    return Replay(region, inputs, outputs=_reached(region, given, wanted)).pull_back(given, wanted)


def _call(op: Call, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    return _through(op.body, op.inputs, given, wanted)


def _cond(op: Cond, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    dense: list[Parts] = [
        [total(parts, y)] if parts else [] for parts, y in zip(given, op.results, strict=True)
    ]
    targets = dict.fromkeys(x for x, want in zip(op.op.inputs, wanted, strict=True) if want)

    def backwards(region: Region, inputs: Sequence[Output]) -> Callable[[], list[Output]]:
        def branch() -> list[Output]:
            found: dict[Output, Parts] = {x: [] for x in targets}
            for x, parts in zip(
                inputs, _through(region, inputs, dense, [x in targets for x in inputs]), strict=True
            ):
                found.get(x, []).extend(parts)
            return [total(parts, x) for x, parts in found.items()]

        return branch

    made = cond(
        op.pred, backwards(op.if_true, op.true_inputs), backwards(op.if_false, op.false_inputs)
    )
    unclaimed = dict(zip(targets, made, strict=True))  # both branches may list one tensor
    return [[fitted(unclaimed.pop(x), x)] if x in unclaimed else [] for x in op.op.inputs]


def _while(op: While, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    reason = "a while_loop has no gradient, since it does not keep the state of each turn"
    raise refuse(op.op, reason, "use gd.scan, whose number of steps is known")


class _ScanBackwards:
    """One scan finds the carry at the start of each step, and a second goes back through them."""

    def __init__(self, op: Scan, given: Sequence[Parts], wanted: Sequence[bool]) -> None:
        self._op, self._count = op, len(op.carry)
        step, count = op.step, len(op.carry)
        self._wanted = list(wanted)
        while True:  # a carry varies if it starts so, or comes to in some step
            active = downstream(
                step.live,
                (x for x, want in zip(step.parameters, self._wanted, strict=True) if want),
            )
            if not (
                late := [
                    i for i in range(count) if step.results[i] in active and not self._wanted[i]
                ]
            ):
                break
            for i in late:
                self._wanted[i] = True
        self._results = {i for i, parts in enumerate(given) if parts and step.results[i] in active}
        while True:  # and it is needed if a result that is needed comes from it
            used = sources_of([step.results[i] for i in self._results], step.parameters)
            self._carries = [
                i for i in range(count) if step.parameters[i] in used or i in self._results
            ]
            if self._results.issuperset(self._carries):
                break
            self._results.update(self._carries)
        seeded = {i for i in self._results if i >= count} | {
            i for i in self._carries if self._wanted[i]
        }
        self._given = {i: total(given[i], op.results[i]) for i in sorted(seeded)}
        self._dense = set(range(count))
        self._modes: dict[tuple[int, int], Mode] = {}

    def _replay(
        self, carry: dict[int, Output], rows: Sequence[Output], results: Sequence[int] | set[int]
    ) -> Replay:
        inputs = [*map(carry.get, range(self._count)), *rows, *self._op.inputs]
        return Replay(
            self._op.step, inputs, outputs=[self._op.step.results[i] for i in sorted(results)]
        )

    def _forward(self, carry: dict[int, Output], rows: Sequence[Output]) -> Any:
        replay = self._replay(carry, rows, self._carries)
        return {i: replay[self._op.step.results[i]] for i in carry}, carry

    def _backward(self, sums: dict[int, Output], row: Any) -> Any:
        """`sums` has the gradient of each carry, and the total so far for each other input."""
        carry, rows, dys = row
        op, first_input = self._op, self._count + len(self._op.xs)
        seeds = {**{i: sums[i] for i in sums if i < self._count}, **dys}
        given: list[Parts] = [[seeds[i]] if i in seeds else [] for i in range(len(op.results))]
        found = self._replay(carry, rows, self._results).pull_back(given, self._wanted)
        new, stacked = {}, dict[Any, Any]()
        for i, x in enumerate([*map(carry.get, range(self._count)), *rows, *op.inputs]):
            if x is None or not self._wanted[i]:
                continue
            if i < self._count:
                new[i] = total(found[i], x)
            elif i < first_input:
                stacked[i] = total(found[i], x)
            else:
                dense: Parts = [part for part in found[i] if isinstance(part, Output)]
                new[i] = total([sums[i], *dense], x)
                self._dense.update([i] if dense else [])
                for n, part in enumerate(each for each in found[i] if isinstance(each, Rows)):
                    stacked[i, n], self._modes[i, n] = (part.indices, part.values), part.mode
        return new, stacked

    def gradients(self) -> list[Parts]:
        op, count, inputs = self._op, self._count, self._op.op.inputs
        start = {i: op.carry[i] for i in self._carries}
        carries = scan(self._forward, start, op.xs, reverse=op.reverse)[1] if start else {}
        sums = {i: dy for i, dy in self._given.items() if i < count}
        sums |= {
            i: total([], inputs[i])
            for i in range(count + len(op.xs), len(inputs))
            if self._wanted[i]
        }
        dys = {i: dy for i, dy in self._given.items() if i >= count}
        sums, stacked = scan(self._backward, sums, (carries, op.xs, dys), reverse=not op.reverse)
        found: list[Parts] = [
            [sums[i]] if i in sums and i in self._dense else [] for i in range(len(inputs))
        ]
        for key, value in stacked.items():
            if isinstance(key, int):
                found[key].append(fitted(value, inputs[key]))
            else:
                found[key[0]].append(Rows(value[0], value[1], self._modes[key]))
        return found


def _scan(op: Scan, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    found = _ScanBackwards(op, given, wanted).gradients()
    return [parts if want else [] for parts, want in zip(found, wanted, strict=True)]


REGION_RULES.update({Call: _call, Cond: _cond, While: _while, Scan: _scan})
