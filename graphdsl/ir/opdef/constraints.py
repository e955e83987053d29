"""The helpers that type rules are written with. A rule gives a reason; the location comes later."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TypeAlias

import attrs

from graphdsl.errors import Builtins, GraphError, InvalidArgumentError
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import DType, Family
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Condition, Size, Truth, broadcast_size, equal

Axis: TypeAlias = tuple[Output, int]


class Fault(Exception):
    """Raised by an op's `check`, `infer` or `expand` to say that the op cannot be valid.

    The user sees a ValidationError with `reason`, the op's source line and any `hint`. Each of
    `sizes` is an `(operand, axis)` pair that is to blame; the message traces where its size came
    from. The error is also an instance of each class in `also`.
    """

    def __init__(
        self, reason: str, *sizes: Axis, hint: str = "", also: Builtins = (ValueError,)
    ) -> None:
        super().__init__(reason)
        self.reason, self.sizes, self.hint, self.also = reason, sizes, hint, also


class ValueFault(Exception):
    """Raised by an op's `reference` when the types are right but a value, such as an index, is not.

    The user sees an error of the class `kind`, with `reason` and the op's source line.
    """

    def __init__(self, reason: str, kind: type[GraphError] = InvalidArgumentError) -> None:
        super().__init__(reason)
        self.kind = kind


@attrs.frozen(eq=False)
class Requirement:
    """A fact that an op needs, and that holds for only some sizes."""

    condition: Condition
    reason: str
    sizes: tuple[Axis, ...]


recorded: ContextVar[list[Requirement]] = ContextVar("recorded")


def require(fact: Truth, reason: str, *sizes: Axis, hint: str = "") -> None:
    """States, inside a type rule, a fact that the op needs.

    If `fact` is false, this raises Fault with the other arguments. If it is a condition on symbolic
    sizes, such as `equal(a, b)` or `n >= 1`, it is recorded: validation weighs it against the
    graph's other requirements, and each run checks it.
    """
    if isinstance(fact, Condition):
        recorded.get().append(Requirement(fact, reason, sizes))
    elif not fact:
        raise Fault(reason, *sizes, hint=hint)


def expect(x: Output, family: Family | None = None, *, min_rank: int = 0) -> TensorType:
    """Returns the type of the operand `x`, after checking its dtype and rank.

    A dtype outside `family`, such as `FLOAT`, or fewer than `min_rank` axes raises Fault.
    """
    if family and x.dtype not in family:
        raise Fault(f"{x.op.name} must be {family.description}, not {x.dtype}", also=(TypeError,))
    if len(x.shape) < min_rank:
        axes = "1 axis" if min_rank == 1 else f"{min_rank} axes"
        raise Fault(f"{x.op.name} must have at least {axes}, but it is {x.type}")
    return x.type


def check_dtype(dtype: DType, family: Family) -> None:
    """Checks a `dtype` attribute."""
    if dtype not in family:
        raise Fault(
            f"the dtype must be {family.description}, not {dtype}", also=(TypeError, ValueError)
        )


def scalars(*operands: Output | None) -> None:
    """Checks that each operand that is present has no axes."""
    for x in operands:
        if x is not None and x.shape:
            raise Fault(f"{x.op.name} must be a scalar, not {x.type}")


def handles(dtype: DType, *operands: Output) -> None:
    """Checks scalars of one dtype, such as a resource."""
    scalars(*operands)
    for x in operands:
        require(x.dtype is dtype, f"{x.op.name} must be a {dtype}, not {x.dtype}")


def same_dtype(family: Family, first: Output, *others: Output | None) -> DType:
    """Returns the dtype that the operands must share, which must be in `family`.

    Any other dtypes raise Fault. An operand that is None, as an OptionalInput may be, is skipped.
    """
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            raise Fault(
                f"{first.op.name} and {other.op.name} must have the same dtype, "
                f"not {first.dtype} and {other.dtype}",
                also=(TypeError,),
            )
    return expect(first, family).dtype


def same_size(a: Axis, b: Axis, rule: str) -> Size:
    """Requires two `(operand, axis)` pairs to have equal sizes, and returns that size.

    `rule` names the axes in the error, which reads "<rule> must be equal, but they are 2 and 3". If
    only one of the sizes is an integer, that one is returned.
    """
    left, right = a[0].shape[a[1]], b[0].shape[b[1]]
    require(equal(left, right), f"{rule} must be equal, but they are {left} and {right}", a, b)
    return right if isinstance(right, int) else left


def same_type(a: TensorType, b: TensorType, reason: str, hint: str = "") -> None:
    """Requires equal dtypes and, where both ranks are known, equal shapes."""
    if a.dtype is not b.dtype:
        raise Fault(reason, hint=hint and "cast one with gd.astype", also=(TypeError,))
    if a.shape.rank is not None and b.shape.rank is not None:
        require(a.shape.rank == b.shape.rank, reason, hint=hint)
        for left, right in zip(a.shape, b.shape, strict=True):
            require(equal(left, right), reason, hint=hint)


def broadcast(*operands: Output, skip_last: int = 0) -> tuple[Size, ...]:
    """Requires that the operands broadcast together, as in NumPy, and returns the common shape.

    The last `skip_last` axes of each are left out of the check and the result, as for the batch
    axes of a matrix product.
    """
    axes = range(-max(len(x.shape) for x in operands), -skip_last)
    return tuple(broadcast_axes(*((x, a) for x in operands if len(x.shape) >= -a)) for a in axes)


def broadcast_axes(*axes: Axis) -> Size:
    """The size that some axes broadcast to."""
    size: Size = 1
    sources: list[Axis] = []
    for x, axis in axes:
        if (other := x.shape[axis]) == 1 or other == size:
            continue
        sources.append((x, axis))
        if size != 1:
            fact = equal(size, other) | equal(size, 1) | equal(other, 1)
            rule = "sizes must be equal, or one of them 1, to broadcast"
            require(fact, f"{rule}, but they are {size} and {other}", *sources)
        size = other if size == 1 else broadcast_size(size, other)
    return size


def broadcasts_to(x: Output, shape: Sequence[Size], like: Output | None = None) -> None:
    """Checks that `x` broadcasts to `shape`, which may be that of an operand `like`."""
    if len(x.shape) > len(shape):
        raise Fault(f"{x.op.name} must have at most {len(shape)} axes, but it is {x.type}")
    for axis in range(-len(x.shape), 0):
        size, wanted = x.shape[axis], shape[axis]
        axes = [(x, axis)] if like is None else [(x, axis), (like, axis)]
        reason = f"{x.op.name} has a size of {size}, which does not broadcast to {wanted}"
        require(equal(size, wanted) | equal(size, 1), reason, *axes)


def axis_of(x: Output, axis: int, *, added: int = 0) -> int:
    """Returns `axis` of `x` counted from the front, or raises Fault if it is out of range.

    With `added`, the axis is that of a result with so many more axes than `x`.
    """
    rank = len(x.shape) + added
    if not -rank <= axis < rank:
        raise Fault(f"axis {axis} is out of range for {x.type}", also=(IndexError, ValueError))
    return axis % rank


def axes_of(x: Output, axes: Sequence[int] | None, *, added: int = 0) -> tuple[int, ...]:
    """Returns each of `axes` as `axis_of` does. None stands for all the axes of `x`.

    An axis that is out of range, or is named twice, raises Fault.
    """
    if axes is None:
        return tuple(range(len(x.shape)))
    found = tuple(axis_of(x, axis, added=added) for axis in axes)
    if len(set(found)) < len(found):
        raise Fault(f"{list(axes)} names an axis of {x.type} twice")
    return found


def not_negative(shape: Sequence[Size | None]) -> None:
    """Requires each size that is not None to be 0 or more."""
    for size in shape:
        if size is not None:
            hint = "for a size that varies, give a name or None" if size == -1 else ""
            require(size >= 0, f"a size cannot be negative, but one is {size}", hint=hint)
