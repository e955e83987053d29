"""One variable's part in a step: its gradient, and the writes to it and to its state."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.indexing import take
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import HALF, Array
from graphdsl.variables import AssignScatter, Variable, master_of

Slots: TypeAlias = Callable[[Variable, str, Array], Variable]
"""Gives an optimiser's state for a variable, from the state's name and its initial value."""


class Gradient(NamedTuple):
    """A gradient in at least 32 bits: all of it, or the rows `indices`, which may repeat."""

    values: Output
    indices: Output | None = None


class Update:
    """The reads and pending writes for one variable's step: all of it, or the rows `indices`."""

    def __init__(self, slots: Slots, variable: Variable, indices: Output | None) -> None:
        self._slots, self.variable, self._indices = slots, variable, indices
        self.writes: list[Callable[[], Output]] = []

    def accumulated(self, name: str, term: Output, decay: float = 1, start: float = 0) -> Output:
        """Sets a slot to `decay * slot + term`, and returns the new value.

        The slot has the variable's shape and the term's dtype, and is at first filled with `start`.
        """
        shape = tuple(map(int, self.variable.shape))
        initial = np.broadcast_to(np.array(start, term.dtype.dtype), shape)
        slot = self._slots(self.variable, name, initial)
        old = self._read(slot)
        self._write(slot, new := (old if decay == 1 else decay * old) + term)
        return new

    @functools.cached_property
    def steps_taken(self) -> Output:
        """The number of the variable's steps before this one. Only steps that ask are counted."""
        steps = self._slots(self.variable, "steps", np.array(0, np.int64))
        taken = steps.read()
        self.writes.append(functools.partial(steps.assign, taken + 1))
        return taken

    @functools.cached_property
    def value(self) -> Output:
        """What the step starts from, in at least 32 bits."""
        old = self._read(self.variable)
        if old.dtype not in HALF:
            return old
        # A 16-bit variable would round small steps away, so they go to a float32 copy. The copy is
        # stale wherever it no longer rounds to the variable, as at first or after an assignment.
        kept = self._read(master_of(self.variable))
        return where(astype(kept, old.dtype) == old, kept, widened(old))

    def subtract(self, step: Output) -> None:
        new = self.value - step
        if self.variable.dtype in HALF:
            self._write(master_of(self.variable), new)
            new = astype(new, self.variable.dtype)
        self._write(self.variable, new)

    def _read(self, x: Variable) -> Output:
        return x.read() if self._indices is None else take(x, self._indices, axis=0, mode="strict")

    def _write(self, x: Variable, new: Output) -> None:
        if self._indices is None:
            self.writes.append(functools.partial(x.assign, new))
        else:
            indices = self._indices
            self.writes.append(lambda: build(AssignScatter, x.handle, indices, new, "strict"))
