"""What the converters of both formats share."""

from collections.abc import Callable, Sequence

from graphdsl import _namespace as gd
from graphdsl.array.assertions import Assert
from graphdsl.array.indexing import Gather
from graphdsl.formats.importer.node import Node
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.types.sizes.dims import Size

MOST_PARTS = 2**16
"""How many ops or outputs a number in a file may ask for."""


def integers(node: Node, x: Output) -> list[int]:
    return [int(each) for each in node.constant(x).ravel()]


def integer(node: Node, x: Output) -> int:
    (value,) = integers(node, x)
    return value


def size(node: Node, x: Output) -> Size:
    (value,) = node.sizes(x)
    return value


def count(node: Node, parts: int) -> int:
    if parts > MOST_PARTS:
        node.refuse(f"it has {parts:,} parts, and at most {MOST_PARTS:,} are supported")
    return parts


def pairs(node: Node, x: Output) -> list[tuple[Size, Size]]:
    flat = node.sizes(x)
    return list(zip(flat[::2], flat[1::2], strict=True))


def ranked(x: Output, rank: int) -> Output:
    """Returns `x` checked for the one rank that its op takes."""
    return x if x.rank == rank else gd.ensure_shape(x, [None] * rank)


def shaped(x: Output, shape: Sequence[Size | None]) -> Output:
    """Returns `x` checked for a shape, where graphdsl would broadcast and its own op does not."""
    is_sure = x.rank == len(shape) and all(
        wanted is None or wanted == had for wanted, had in zip(shape, x.shape, strict=True)
    )
    return x if is_sure else gd.ensure_shape(x, shape)


def alike(x: Output, other: Output) -> Output:
    """`x`, which must have the shape of `other` if that has a rank."""
    return x if other.rank is None else shaped(x, other.shape)


def checked(x: Output, condition: Operand, message: str) -> Output:
    """`x`, in a run that fails unless all of `condition` is true."""
    if condition is True:
        return x
    scope = gd.current_scope()
    with scope.with_control_dependencies([Assert.create(scope, condition, message)]):
        return gd.identity(x)


def widened(x: Output) -> Output:
    return gd.astype(x, gd.float32) if x.dtype in (gd.float16, gd.bfloat16) else x


def in_32_bits(function: Callable[..., Output], *inputs: Output) -> Output:
    """Computes 16-bit floats in float32, so that nothing overflows and the result rounds once."""
    return gd.astype(function(*map(widened, inputs)), inputs[0].dtype)


def total_dtype(x: Output) -> gd.DType:
    """The dtype for a sum or a count that may be far larger than the result made from it."""
    if is_float(x):
        return gd.float64 if x.dtype == gd.float64 else gd.float32
    return gd.uint64 if gd.isdtype(x.dtype, "unsigned integer") else gd.int64


def is_float(x: Output) -> bool:
    return gd.isdtype(x.dtype, "real floating")


def limits(x: Output) -> tuple[float, float]:
    """The lowest and the highest finite number of its dtype."""
    info = gd.finfo(x.dtype) if is_float(x) else gd.iinfo(x.dtype)
    return info.min, info.max


def blanks(shape: Sequence[Size], like: Output | gd.DType) -> Output:
    """Zeros, or empty strings."""
    dtype = like.dtype if isinstance(like, Output) else like
    if dtype == gd.string:
        return gd.broadcast_to(gd.constant(b""), shape)
    return gd.zeros(shape, dtype=dtype)


def along(vector: Output, axis: int, rank: int) -> Output:
    """A vector that broadcasts along one axis of a tensor."""
    ones = rank - 1 - axis % rank
    return gd.reshape(vector, [vector.shape[0], *[1] * ones]) if ones else vector


def gathered(x: Output, indices: Sequence[Output]) -> Output:
    """`x[*indices]`. A negative index is an error."""
    return Gather.create(gd.current_scope(), x, indices, 0, "strict").y
