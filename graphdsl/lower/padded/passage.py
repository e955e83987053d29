"""PaddedPassage, by which a branch or a turn gives tensors whose sizes it decides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphdsl.control.loop_state import too_large
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, equal, max_size
from graphdsl.lower.padded.storage import holding, stored
from graphdsl.lower.passage import Passage
from graphdsl.lower.values import Value

if TYPE_CHECKING:
    from graphdsl.lower.padded.lowering import PaddedLowering


class PaddedPassage(Passage):
    """Passes each tensor at the greatest size that it can have, and then the true sizes.

    `types` are those of the op's results, and `most` is a loop's `max_size`.
    """

    def __init__(self, b: PaddedLowering, types: Sequence[TensorType], most: Size | None) -> None:
        self._b, self._types, self._most = b, types, most
        sizes = (size for type_ in types for size in type_.shape)
        self._ends = {size: b.ends(size) for size in sizes if not b.is_known(size)}
        self._carried = [size for size, (low, high) in self._ends.items() if low != high]

    def packed(self, tensors: Sequence[Value]) -> list[Value]:
        b, actual, wholes = self._b, dict[Size, Size](), []
        for position, (x, type_) in enumerate(zip(tensors, self._types, strict=True)):
            pairs = zip(type_.shape, x.shape, strict=True)
            decided = [(size, own) for size, own in pairs if size in self._ends]
            if decided and self._most is not None:
                self._check_max_size(position, max_size(*(own for _, own in decided)), self._most)
            for size, own in decided:
                # The type rules have proved this. It is checked since elements would be lost.
                low, high = self._ends[size]
                fits = equal(own, high) if low == high else own <= high
                b.check_here(fits, f"a size of result {position} is outside its bounds")
                actual[size] = own
            shape = [self._ends[n][1] if n in self._ends else n for n in type_.shape]
            wholes.append(stored(holding(b, stored(x), shape)))
        return [*wholes, *(b.size(actual[size]) for size in self._carried)]

    def _check_max_size(self, position: int, size: Size, most: Size) -> None:
        if (size <= most) is not True:
            b, value = self._b, self._b.size(size)
            b.fail_where(b.compare("GT", value, most), value, too_large(position, "{}", most))

    def unpacked(self, values: Sequence[Value]) -> list[Value]:
        b, count = self._b, len(self._types)
        sizes: dict[Size, Size] = {size: high for size, (_, high) in self._ends.items()}
        for size, value in zip(self._carried, values[count:], strict=True):
            sizes[size] = b.new_size(value, self._ends[size][1])
        pairs = zip(values[:count], self._types, strict=True)
        return [holding(b, x, [sizes.get(n, n) for n in type_.shape]) for x, type_ in pairs]
