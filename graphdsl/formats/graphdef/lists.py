"""A TensorArray or a TensorList, which becomes one tensor with a row for each item."""

from collections.abc import Callable, Sequence

import attrs

from graphdsl.array.creation import zeros
from graphdsl.formats.importer.translation import Bundle
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import Environment
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.sizes.dims import Size


@attrs.define(eq=False)
class TensorList(Bundle):
    """A list of tensors, held as the rows of one tensor.

    `rows` is None until the shape of an item is known, which may be in the body of a loop.
    """

    dtype: DType
    length: Size
    rows: Output | None = None
    grows: bool = False
    """Whether a write past its end makes it longer."""
    item_shape: Sequence[Size | None] | None = None
    """What the file says, for a read that comes before any write."""
    make_rows: Callable[[Sequence[Size]], Output] | None = None
    """For the state of a loop, whose rows are a parameter and not zeros."""
    written_in: list[Environment] = attrs.field(factory=list)
    """For a TensorArray, the graphs and regions where a write has made this version an old one."""

    def rows_for(self, item_shape: Sequence[Size]) -> Output:
        if self.rows is None and self.make_rows is not None:
            self.rows = self.make_rows(item_shape)
        if self.rows is None:
            return zeros([self.length, *item_shape], dtype=self.dtype)
        return self.rows

    def holding(self, rows: Output) -> "TensorList":
        return TensorList(self.dtype, rows.shape[0], rows, self.grows)
