"""A private graph for each table: its variables, and the gathers and scatters that use them."""

from collections.abc import Sequence
from typing import NamedTuple

from graphdsl.array.creation import zeros
from graphdsl.array.indexing import take
from graphdsl.array.joins import concat
from graphdsl.array.reshapes import reshape
from graphdsl.array.scatters import scatter_add
from graphdsl.array.sharding import shard
from graphdsl.array.sources import placeholder
from graphdsl.embedding.config import Table
from graphdsl.ir.graph import Graph
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.sizes.dims import product
from graphdsl.variables import AssignRows, variable


class Piece(NamedTuple):
    """The inputs and the fetches of one program in a table's graph."""

    inputs: Sequence[Output]
    ends: Sequence[Output | Operation]


def axis_names(rank: int, position: int = 0) -> list[str]:
    """The names of the symbolic sizes of a feature's samples. The count of ids is named "ids"."""
    return [f"axis{i}_{position}" for i in range(rank)]


class TableGraph:
    """A table's private graph. Each public method adds the ops of one program, as a Piece.

    The host has checked the indices, so that no program needs to.
    """

    def __init__(self, table: Table, rows: int, mesh: Mesh | None) -> None:
        self.table, self.graph = table, Graph()
        self.index_dtype = dtypes.int32 if rows < 2**31 - 1 else dtypes.int64
        self._by_rows = (tuple(mesh.axes),) if mesh else ()
        with self.graph:
            start = (rows, table.dimension)
            self.variables = [
                variable(zeros(start), slot, False, self._by_rows) for slot in table.slots
            ]

    def _ids(self) -> tuple[Output, Output, Output]:
        """Placeholders for each id's row, sample and scale."""
        kinds = (self.index_dtype, dtypes.int32, dtypes.float32)
        rows, samples, scales = (placeholder(dtype, ["ids"]) for dtype in kinds)
        return rows, samples, scales

    def lookup(self, rank: int) -> Piece:
        """The program that gathers rows, and sums them by sample.

        An empty tensor gives the samples' shape. Padding goes to an extra sample, which is dropped.
        """
        with self.graph:
            rows, samples, scales = self._ids()
            like = placeholder(dtypes.bool_, [*axis_names(rank), 0])
            shape, width = like.shape[:-1], self.table.dimension
            found = take(self.variables[0], rows, axis=0, mode="clip") * scales[:, None]
            sums = scatter_add(zeros((product(*shape) + 1, width)), samples, found, mode="clip")
            return Piece([rows, samples, scales, like], [reshape(sums[:-1], [*shape, width])])

    def update(self, ranks: Sequence[int]) -> Piece:
        """The program that sums gradients by row, and applies the optimiser.

        The rows are distinct, and `groups` has each id's position among them.
        """
        with self.graph:
            (rows, samples, scales), width = self._ids(), self.table.dimension
            groups, rate = placeholder(dtypes.int32, ["ids"]), placeholder(dtypes.float32, ())
            given = [
                placeholder(dtypes.float32, [*axis_names(rank, n), width])
                for n, rank in enumerate(ranks)
            ]
            flat = concat([reshape(x, [product(*x.shape[:-1]), width]) for x in given])
            each = take(flat, samples, axis=0, mode="clip") * scales[:, None]
            gradient = scatter_add(zeros(each.shape), groups, each, mode="clip")
            new = self.table.optimizer.updated(rate, gradient, self._taken(rows))
            return Piece([rows, samples, scales, groups, rate, *given], self._stored(rows, new))

    def load(self) -> Piece:
        """The program that writes rows of every slot. Each process feeds rows of its own."""
        with self.graph:
            rows = shard(placeholder(self.index_dtype, ["ids"]), self._by_rows)
            shape = ("ids", self.table.dimension)
            new = [shard(placeholder(dtypes.float32, shape), self._by_rows) for _ in self.variables]
            return Piece([rows, *new], self._stored(rows, new))

    def retrieve(self) -> Piece:
        """The program that reads rows of every slot."""
        with self.graph:
            rows = shard(placeholder(self.index_dtype, ["ids"]), self._by_rows)
            return Piece([rows], self._taken(rows))

    def _taken(self, rows: Output) -> list[Output]:
        return [take(v, rows, axis=0, mode="clip") for v in self.variables]

    def _stored(self, rows: Output, new: Sequence[Output]) -> list[Operation]:
        pairs = zip(self.variables, new, strict=True)
        return [AssignRows.create(self.graph.scope, v.handle, rows, x).op for v, x in pairs]
