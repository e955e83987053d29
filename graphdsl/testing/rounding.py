"""How far rounding alone moves a graph's results, for judging a pass that may round otherwise."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar

import numpy as np

from graphdsl.array.families import InexactUnary
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts, from_parts
from graphdsl.ir.types.dtypes import INEXACT, Array
from graphdsl.passes.copies import Copier
from graphdsl.testing.arrays import widest
from graphdsl.testing.outcomes import Outcome, Place, difference, observe

_TRIALS = 12
_directions: ContextVar[np.random.Generator] = ContextVar("directions")


class _Nudge(InexactUnary, family=True):  # a family stays out of the registry
    """Moves each element to one of the two floats beside it. Zeros and infinities stay."""

    def reference(self, x: Array) -> Array:
        x = as_parts(x)
        towards = _directions.get().choice([-np.inf, np.inf], x.shape)
        moved = np.nextafter(x, np.asarray(towards, x.dtype))
        return from_parts(np.where(np.isfinite(x) & (x != 0), moved, x), self.x.dtype)


class _Nudger(Copier):
    """Copies a graph so that each op reads floats that were rounded another way."""

    def visit(self, old: Operation) -> None:
        new = self.copy(old)
        for x, y in zip(old.outputs, new.outputs, strict=True):
            if x.dtype in INEXACT:
                path = f"{old.path}/nudged.{x.index}"
                self.values[x] = self.scope.apply(spec_of(_Nudge, {}), (y,), path).outputs[0]


def is_float(array: Array) -> bool:
    return dtypes.as_dtype(array.dtype) in INEXACT


def is_finite(array: Array) -> bool:
    return not is_float(array) or bool(np.isfinite(array).all())


def noise_of(
    graph: Graph, feeds: Mapping[str, Array], outputs: Sequence[str], outcome: Outcome
) -> dict[Place, Array] | None:
    """How far each float in the graph's `outcome` moves. None if any goes past the tolerance."""
    nudger = _Nudger(Graph(defer_errors=True).scope)
    nudger.copy_all(graph.operations)
    floats = {place: widest(x) for place, x in outcome.values.items() if is_float(x)}
    noise = {place: np.zeros(x.shape) for place, x in floats.items()}
    _directions.set(np.random.default_rng(0))
    for _ in range(_TRIALS):
        trial = observe(nudger.graph, feeds, outputs, len(outcome.errors))
        if difference(outcome, trial, approximate=True):
            return None
        for place, x in floats.items():
            moved = np.abs(widest(trial.values.get(place, x)) - x)
            noise[place] = np.maximum(noise[place], moved)
    return noise
