"""Checks a step's ids on the host, and converts each feature's ids to a Lookup."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from graphdsl.embedding.config import Table
from graphdsl.host.op import Opaque
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]


class Lookup(NamedTuple):
    """One feature's ids. Each id's row, times its scale, is added to its sample in `shape`."""

    table: int
    shape: tuple[int, ...]
    ids: Array
    samples: Array
    scales: Array


@attrs.define(eq=False, repr=False)
class Batch(Opaque):
    """The lookups of one step, passed from the forward pass to the update."""

    DTYPE = dtypes.variant

    lookups: Sequence[Lookup]
    is_for_training: bool = True
    """Whether the batch still awaits its gradients."""

    @property
    def nbytes(self) -> int:
        return sum(each.ids.nbytes * 3 for each in self.lookups)

    def __repr__(self) -> str:
        return "<a batch of ids>"


@attrs.frozen
class Source:
    """One input of a step, whose methods check its ids. `name` is what errors call it."""

    name: str
    index: int
    table: Table
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def _fault(self, reason: str) -> ValueFault:
        return ValueFault(
            f"for the feature {self.name!r} of the table {self.table.name!r}, {reason}"
        )

    def unlisted(self, ids: Array) -> Array:
        """Each id's sample when none are given: there is one id for each sample, or no ids."""
        if ids.size not in (0, self.count):
            raise self._fault(
                f"there must be one id for each of {self.count} samples, not {ids.size}"
            )
        return np.arange(ids.size)

    def from_splits(self, splits: Array, ids: Array) -> Array:
        """Each id's sample, from row splits. The first split, which is 0, may be left out."""
        ends = splits.astype(np.int64)
        ends = ends[1:] if len(ends) == self.count + 1 and not ends[0] else ends
        lengths = np.diff(ends, prepend=0)
        if len(ends) != self.count or lengths.sum() != ids.size or (lengths < 0).any():
            raise self._fault(
                f"the row splits must rise from 0 to {ids.size}, the number of ids, in "
                f"{self.count} steps"
            )
        return np.repeat(np.arange(self.count), lengths)

    def from_coordinates(self, coordinates: Array) -> Array:
        """Each id's sample, from sparse coordinates. Axes past the feature's own are ignored."""
        try:
            return np.asarray(
                np.ravel_multi_index(tuple(coordinates.T[: len(self.shape)]), self.shape)
            )
        except ValueError:
            raise self._fault(f"a sample's index is outside the shape {list(self.shape)}") from None

    def checked(
        self, ids: Array, samples: Array, weights: Array | None, combiner: Combiner
    ) -> Lookup:
        """The Lookup for valid ids, with the weights and the combiner folded into its scales."""
        ids, size = ids.ravel(), self.table.vocabulary_size
        for kind, each in (("sample indices", samples), ("weights", weights)):
            if each is not None and each.size != len(ids):
                raise self._fault(f"there are {len(ids)} ids but {each.size} {kind}")
        if ids.size and (ids.min() < 0 or ids.max() >= size):
            wrong = ids[(ids < 0) | (ids >= size)][0]
            raise self._fault(f"the id {wrong} is outside the vocabulary of {size}")
        scales = (
            np.ones(len(ids), np.float32) if weights is None else weights.astype(np.float32).ravel()
        )
        if combiner != "sum":
            totals = np.bincount(samples, scales if combiner == "mean" else scales**2, self.count)
            totals = (totals if combiner == "mean" else np.sqrt(totals))[samples]
            scales = np.divide(scales, totals, out=np.zeros_like(scales), where=totals != 0)
        return Lookup(self.index, self.shape, ids.astype(np.int64), samples, scales)
