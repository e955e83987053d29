"""The vjp of a scan: one scan recomputes the carry before each step, and a second runs backwards.

The step's parameters are the carry, a row of each of `xs`, and the inputs that every step shares.
Its results are the next carry and the rows to stack. The integers here are positions in those two
lists.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from graphdsl.array.indexing import Rows
from graphdsl.autodiff.cotangents import (
    Cotangents,
    fitted,
    is_differentiable,
    packed,
    total,
    unpacked,
)
from graphdsl.autodiff.reverse import Replay, makers_of, no_gradient, spread_by_loop
from graphdsl.control.loop_state import changing_axes
from graphdsl.control.scan import Scan, scan
from graphdsl.ir.nodes import Output
from graphdsl.ir.traversal import declared_symbols


def pull_back(op: Scan, given: Sequence[Cotangents], wanted: Sequence[bool]) -> list[Cotangents]:
    if any(map(changing_axes, op.step.parameters[: len(op.carry)])):
        reason = "a scan whose carry changes its size has no gradient, since it cannot stack those"
        hint = "keep its shape, with gd.ensure_shape or a buffer for gd.dynamic_update_slice"
        raise no_gradient(op.op, reason, hint)
    found = _Backwards(op, given, wanted).gradients()
    return [terms if want else [] for terms, want in zip(found, wanted, strict=True)]


def _with_their_carries(op: Scan, results: set[int]) -> set[int]:
    """The positions `results`, and those of the carries they depend on over any number of steps."""
    step, count = op.step, len(op.carry)
    used = makers_of([step.results[i] for i in results], step.parameters, step.results[:count])
    return results | {i for i in range(count) if step.parameters[i].op in used}


class _Backwards:
    """Builds the two scans that give the cotangents of one Scan op's inputs."""

    def __init__(self, op: Scan, given: Sequence[Cotangents], wanted: Sequence[bool]) -> None:
        self._op, self._given = op, given
        self._first_row, self._first_other = len(op.carry), len(op.carry) + len(op.xs)
        active = spread_by_loop(op.step, wanted, len(op.carry), is_differentiable)
        self._varies = [x in active for x in op.step.parameters]
        # A scan of length 0 returns its initial carry, so a wanted carry always passes a cotangent.
        seeded = {
            i
            for i, y in enumerate(op.step.results)
            if given[i] and (y in active or (i < self._first_row and wanted[i]))
        }
        self._results = sorted(_with_their_carries(op, seeded))
        self._summed = set(range(self._first_row))  # the inputs that get a dense running total

    def gradients(self) -> list[Cotangents]:
        op, inputs = self._op, self._op.op.inputs
        start = {i: op.carry[i] for i in self._results if i < self._first_row}
        carries = scan(self._forward, start, op.xs, reverse=op.reverse)[1] if start else {}
        sums = {i: total(self._given[i], op.results[i]) for i in start if self._varies[i]}
        others = (i for i in range(self._first_other, len(inputs)) if self._varies[i])
        sums |= {i: total([], inputs[i]) for i in others}
        dys = {i: total(self._given[i], op.results[i]) for i in self._results if i not in start}
        sums, stacked = scan(self._backward, sums, (carries, op.xs, dys), reverse=not op.reverse)
        found = [unpacked(stacked.get(i, ())) for i in range(len(inputs))]
        for i in range(self._first_row, self._first_other):
            found[i] = [fitted(term, inputs[i]) for term in found[i] if isinstance(term, Output)]
        for i in sorted(self._summed & sums.keys()):
            found[i].append(sums[i])
        return found

    def _arguments(self, carry: dict[int, Output], rows: Sequence[Output]) -> list[Output | None]:
        return [*map(carry.get, range(self._first_row)), *rows, *self._op.inputs]

    def _replay(self, arguments: Sequence[Output | None], results: Iterable[int]) -> Replay:
        step = self._op.step
        return Replay(step, arguments, outputs=[step.results[i] for i in results])

    def _forward(self, carry: dict[int, Output], rows: Sequence[Output]) -> Any:
        """One step of the first scan: returns the next carry, and stacks the incoming one."""
        replay = self._replay(self._arguments(carry, rows), carry)
        return {i: replay[self._op.step.results[i]] for i in carry}, carry

    def _backward(self, sums: dict[int, Output], row: Any) -> Any:
        """One step of the second scan: replays the step and pulls its cotangents back.

        `sums` has the cotangent of each carry, and the running total for each shared input. The
        cotangents of the rows of `xs`, and sparse terms for shared inputs, are stacked.
        """
        carry, rows, dys = row
        seeds = {i: dy for i, dy in sums.items() if i < self._first_row} | dys
        given: list[Cotangents] = [
            [seeds[i]] if i in seeds else [] for i in range(len(self._given))
        ]
        arguments = self._arguments(carry, rows)
        found = self._replay(arguments, self._results).pull_back(given, self._varies)
        new, stacked = dict(sums), {}
        for i, x in enumerate(arguments):
            if x is None or not self._varies[i]:
                continue
            if i < self._first_row:
                new[i] = total(found[i], x)
            elif i < self._first_other:
                stacked[i] = packed([total(found[i], x)])
            else:
                stacked[i] = packed([term for term in found[i] if _can_be_stacked(term)])
                if rest := [term for term in found[i] if not _can_be_stacked(term)]:
                    new[i] = sums[i] + total(rest, x)
                    self._summed.add(i)
        return new, stacked


def _can_be_stacked(term: Output | Rows) -> bool:
    """Whether `term` is sparse `Rows` with the same shape in every step."""
    if not isinstance(term, Rows) or term.values.rank is None:
        return False
    return not any(
        term.values.op.env.source_of(n) is not None for n in declared_symbols([term.values])
    )
