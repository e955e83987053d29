"""Passage, by which tensors leave a branch, or go from one turn of a loop to the next."""

from collections.abc import Sequence

from graphdsl.lower.values import Value


class Passage:
    """StableHLO wants the same types from each branch and each turn.

    Where sizes never differ, the tensors pass as they are. A subclass lets sizes differ.
    """

    def packed(self, tensors: Sequence[Value]) -> list[Value]:
        """The values that stand for `tensors`. Their types are the same in every call."""
        return list(tensors)

    def unpacked(self, values: Sequence[Value]) -> list[Value]:
        """The tensors that `values` stand for."""
        return list(values)
