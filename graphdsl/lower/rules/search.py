"""The rule for a binary search."""

from graphdsl.array.search import BinarySearch
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.bounds import LONGEST_AXIS, highest, lowest
from graphdsl.lower.builder import Builder
from graphdsl.lower.registry import lowers
from graphdsl.lower.values import Value


@lowers(BinarySearch)
def _binary_search(b: Builder, op: BinarySearch, out: TensorType, x1: Value, x2: Value) -> Value:
    """Finds one bit of the answer in each turn of a loop.

    Unrolled, XLA would fuse all the turns, and can then take exponential time to compile them.
    """
    (size,) = x1.shape
    if not (bits := min(highest(size), LONGEST_AXIS).bit_length()):
        return b.zeros(out)
    if lowest(size) <= 0:  # nothing can be gathered from an empty vector
        x1 = b.pad(x1, [(0, 1)])
    if x1.dtype is dtypes.bool_:
        x1, x2 = (b.convert(x, dtypes.int8) for x in (x1, x2))

    def turn(stride: Value, passed: Value) -> list[Value]:
        further = b.map("add", passed, b.broadcast(stride, out.shape))
        place = b.map("minimum", b.map("subtract", further, 1), x1.shape[0] - 1)
        last = b.gather(x1, b.reshape(place, (*out.shape, 1)), 0, TensorType(x1.dtype, out.shape))
        is_before = _less(b, last, x2) if op.side == "left" else b.map("not", _less(b, x2, last))
        moves = b.map("and", is_before, b.compare("LE", further, size))
        return [b.map("shift_right_logical", stride, 1), b.select(moves, further, passed)]

    start = [b.scalar(1 << (bits - 1), dtypes.int32), b.zeros(out)]
    types = [x.type for x in start]
    goes_on = b.block(types, lambda stride, _: [b.compare("GT", stride, 0)])
    return b.with_blocks("while", start, types, [goes_on, b.block(types, turn)])[1]


def _less(b: Builder, x: Value, y: Value) -> Value:
    """In the order of a sort, which has NaN last."""
    is_less = b.compare("LT", x, y)
    if x.dtype not in dtypes.FLOAT:
        return is_less
    return b.map("or", is_less, b.map("and", b.compare("NE", y, y), b.compare("EQ", x, x)))
