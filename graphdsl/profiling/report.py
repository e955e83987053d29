"""Profile, the times of a run's ops, which prints as a table."""

from collections import defaultdict
from collections.abc import Mapping

import attrs

from graphdsl.analysis.summary import check_depth, duration, scopes_of
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation
from graphdsl.ir.text.printer import columns

_SHARING = "A fused kernel's time goes to its product, or else to its ops by their elements."


@attrs.frozen(repr=False)
class Profile:
    """Where the time of one run goes, in seconds. The slowest come first."""

    ops: dict[str, float]
    flops: dict[str, int | None]
    """Of one call of each op, at the run's sizes. It is None where they do not determine it."""
    run_time: float
    """A whole run, measured with the profiler off."""
    compile_time: float
    """What XLA took over the run's programs, whenever that was."""
    operations: Mapping[str, Operation]

    @property
    def total(self) -> float:
        """The sum of `ops`, which is not scaled to fit `run_time`."""
        return sum(self.ops.values())

    @property
    def scopes(self) -> dict[str, float]:
        """The time of all the ops under each scope, at every depth."""
        found = defaultdict[str, float](float)
        for name, seconds in self.ops.items():
            operation = self.operations[name]
            has_own_scope = any(r.name.startswith(f"{name}/") for r in operation.spec.regions)
            path = name.split("/") if has_own_scope else scopes_of(operation)
            for end in range(1, len(path) + 1):
                found["/".join(path[:end])] += seconds
        return slowest_first(found)

    def table(self, rows: int | None = 15, depth: int | None = 1) -> str:
        """The slowest `rows` ops, op types, and scopes down to `depth`. None shows all."""
        check_depth(depth)
        if rows is not None and (type(rows) is not int or rows < 0):
            raise misuse(f"rows is a number from 0 up, or None for all, not {rows!r}")
        types = defaultdict[str, float](float)
        for name, seconds in self.ops.items():
            types[self.operations[name].type] += seconds
        scopes = {k: t for k, t in self.scopes.items() if depth is None or k.count("/") < depth}
        ops = [[*self._row(*each), *self._about(*each)] for each in list(self.ops.items())[:rows]]
        tables = [[["Op", "Time", "Share", "Type", "FLOPs", "GFLOP/s", "Line"], *ops]]
        for heading, times in {"Type": slowest_first(types), "Scope": scopes}.items():
            listed = [self._row(*each) for each in list(times.items())[:rows]]
            tables += [[[heading, "Time", "Share"], *listed]] if listed else []
        totals = f"The ops take {duration(self.total)}, of a run of {duration(self.run_time)}. "
        if self.compile_time:
            totals += f"Compiling took {duration(self.compile_time)}.\n{_SHARING}"
        return "\n\n".join([*map(columns, tables), totals.rstrip()])

    def _row(self, name: str, seconds: float) -> list[str]:
        return [name, duration(seconds).rjust(8), f"{seconds / (self.total or 1):5.1%}"]

    def _about(self, name: str, seconds: float) -> list[str]:
        operation, flops = self.operations[name], self.flops[name]
        # An op in a region may be called many times, and a loop's own time leaves out its ops'.
        is_once = not (operation.env.depth or operation.spec.regions)
        rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds and is_once else ""
        count = "?" if flops is None else f"{flops:,}"
        return [operation.type, count, rate, operation.location.brief]

    def __repr__(self) -> str:
        return self.table()


def slowest_first(times: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(times.items(), key=lambda item: -item[1]))
