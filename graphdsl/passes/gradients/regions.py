"""Gradients through branches, loops and functions. Each runs the region again, then backwards."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.array.casting import astype
from graphdsl.array.indexing import Rows
from graphdsl.array.promotion import widened
from graphdsl.control.branching import Cond, cond
from graphdsl.control.functions import Call, function
from graphdsl.control.loops import Scan, While, scan
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region
from graphdsl.ir.specialise import declared_symbols
from graphdsl.passes.gradients.backward import (
    REGION_RULES,
    Parts,
    Replay,
    downstream,
    fitted,
    refuse,
    sources_of,
    total,
    value_type,
)


def _reached(region: Region, given: Sequence[Parts], wanted: Sequence[bool]) -> list[Output]:
    """The results that have a gradient, and pass it on to a wanted input."""
    active = downstream(
        region.live, (x for x, want in zip(region.parameters, wanted, strict=True) if want)
    )
    return [y for y, parts in zip(region.results, given, strict=True) if parts and y in active]


def _through(
    region: Region, inputs: Sequence[Output | None], given: Sequence[Parts], wanted: Sequence[bool]
) -> list[Parts]:
    return Replay(region, inputs, outputs=_reached(region, given, wanted)).pull_back(given, wanted)


def _flat(parts: Parts) -> list[Any]:
    """Parts as tensors in lists and dicts, which can pass in and out of a region."""
    return [{p.mode: (p.indices, p.values)} if isinstance(p, Rows) else p for p in parts]


def _parts(flat: Sequence[Any]) -> Parts:
    rows = (
        Rows(i, values, mode)
        for p in flat
        if isinstance(p, dict)
        for mode, (i, values) in p.items()
    )
    return [*(p for p in flat if isinstance(p, Output)), *rows]


def _call(op: Call, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    inputs = [None if x.dtype.referent else x for x in op.inputs]
    return list(map(_parts, backwards(op.body, inputs, list(map(_flat, given)), tuple(wanted))))


@function
def backwards(
    region: Region, inputs: Sequence[Output | None], given: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """A function, so that the calls which share a region share its gradient too."""
    return list(map(_flat, _through(region, inputs, list(map(_parts, given)), wanted)))


def _cond(op: Cond, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    dense: list[Parts] = [
        [total(parts, y)] if parts else [] for parts, y in zip(given, op.results, strict=True)
    ]
    targets = dict.fromkeys(x for x, want in zip(op.op.inputs, wanted, strict=True) if want)

    def reversed_(region: Region, inputs: Sequence[Output]) -> Callable[[], list[Output]]:
        def branch() -> list[Output]:
            found: dict[Output, Parts] = {x: [] for x in targets}
            for x, parts in zip(
                inputs, _through(region, inputs, dense, [x in targets for x in inputs]), strict=True
            ):
                found.get(x, []).extend(parts)
            return [total(parts, x) for x, parts in found.items()]

        return branch

    made = cond(
        op.pred, reversed_(op.if_true, op.true_inputs), reversed_(op.if_false, op.false_inputs)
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
        # With no steps, a carry comes out as it went in, whatever a step would make of it.
        passed = (step.results[i] in active or (i < count and wanted[i]) for i in range(len(given)))
        self._results = {i for i, varies in enumerate(passed) if varies and given[i]}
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
                stacked[i] = [total(found[i], x)]
            else:
                sparse = [p for p in found[i] if isinstance(p, Rows) and _has_fixed_shape(p.values)]
                if others := [part for part in found[i] if not any(part is p for p in sparse)]:
                    self._dense.add(i)
                new[i] = sums[i] + widened(total(others, x)) if others else sums[i]
                stacked[i] = _flat([*sparse])
        return new, stacked

    def gradients(self) -> list[Parts]:
        op, count, inputs = self._op, self._count, self._op.op.inputs
        start = {i: op.carry[i] for i in self._carries}
        carries = scan(self._forward, start, op.xs, reverse=op.reverse)[1] if start else {}
        sums = {i: dy for i, dy in self._given.items() if i < count}
        sums |= {
            i: widened(total([], inputs[i]))
            for i in range(count + len(op.xs), len(inputs))
            if self._wanted[i]
        }
        dys = {i: dy for i, dy in self._given.items() if i >= count}
        sums, stacked = scan(self._backward, sums, (carries, op.xs, dys), reverse=not op.reverse)
        found = [_parts(stacked.get(i, ())) for i in range(len(inputs))]
        for i in range(count, count + len(op.xs)):
            found[i] = [fitted(total(found[i], inputs[i]), inputs[i])] if found[i] else []
        for i in self._dense & sums.keys():
            found[i].append(astype(sums[i], value_type(inputs[i]).dtype))
        return found


def _has_fixed_shape(x: Output) -> bool:
    """Whether a tensor of a step has the same shape in every step, so that they can be stacked."""
    return x.rank is not None and all(
        x.op.env.source_of(name) is None for name in declared_symbols([x])
    )


def _scan(op: Scan, given: Sequence[Parts], wanted: Sequence[bool]) -> Sequence[Parts]:
    found = _ScanBackwards(op, given, wanted).gradients()
    return [parts if want else [] for parts, want in zip(found, wanted, strict=True)]


REGION_RULES.update({Call: _call, Cond: _cond, While: _while, Scan: _scan})
