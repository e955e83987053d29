"""Rules for matrix products."""

from collections.abc import Sequence

from graphdsl.array.matrix_products import MatMul
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.lower.bounds import may_be_one
from graphdsl.lower.builder import Builder
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.arithmetic import as_product
from graphdsl.lower.values import Value
from graphdsl.nn.masks import MaskedMatMul


@lowers(MatMul)
def _matmul(b: Builder, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    product = _product(b, out, x, y)
    return as_product(product) if may_be_one(x.shape[-1]) else product


def _product(b: Builder, out: TensorType, x: Value, y: Value) -> Value:
    if x.type.is_empty:  # StableHLO's interpreter aborts on an empty contraction
        return b.zeros(out)
    if len(x.shape) == 1 or len(y.shape) <= 2:
        return _dot(b, x, y, out.shape)
    # A batch axis that one side lacks is a free axis of the other, so that nothing is copied.
    batch = range(-len(out.shape), -2)
    x, y = (_settled(b, z, out) for z in (x, y))
    left, right = (
        [a for a in batch if -a <= len(z.shape) and z.shape[a] == out.shape[a]] for z in (x, y)
    )
    x, y = (
        b.reshape(z, [z.shape[a] for a in (*own, -2, -1)]) for z, own in ((x, left), (y, right))
    )
    shared = [a for a in left if a in right]
    order = [
        *shared,
        *(a for a in left if a not in shared),
        -2,
        *(a for a in right if a not in shared),
        -1,
    ]
    pairs = [left.index(a) for a in shared], [right.index(a) for a in shared]
    product = _dot(b, x, y, [out.shape[a] for a in order], pairs)
    back = [order.index(a) for a in sorted(order)]
    return product if back == sorted(back) else b.transpose(product, back)


def _settled(b: Builder, x: Value, out: TensorType) -> Value:
    """`x` with each batch axis either 1 or that of the result, whatever the sizes of a run."""
    wanted = out.shape[-len(x.shape) : -2]
    batch = [1 if own == 1 else size for own, size in zip(x.shape, wanted, strict=False)]
    return b.broadcast(x, (*batch, *x.shape[-2:]))


@lowers(MaskedMatMul)
def _masked_matmul(
    b: Lowering, op: MaskedMatMul, out: TensorType, x: Value, y: Value, mask: Value
) -> Sequence[Value]:
    """One product with the masked elements zeroed if `y` is finite, or else the op's expansion."""

    def with_zeros() -> list[Value]:
        kept = b.select(b.broadcast(mask, x.shape), x, b.zeros(x.type))
        return [_matmul(b, op, out, kept, y)]

    all_finite = b.reduce("and", b.is_finite(y), True, range(len(y.shape)))
    return b.branch(all_finite, with_zeros, lambda: b.expand(op.op.signature, [x, y, mask]))


def _dot(
    b: Builder,
    x: Value,
    y: Value,
    shape: Sequence[Size],
    batch: tuple[list[int], list[int]] = ([], []),
) -> Value:
    if b.target.is_tpu and x.dtype in (dtypes.int64, dtypes.uint64):
        raise NotImplementedError("a TPU has no matrix product of 64-bit integers: use int32")
    sums = TensorType(dtypes.at_least_32_bits(x.dtype), shape)
    return b.convert(b.dot(x, y, batch, sums), x.dtype)
