"""Evenly spaced numbers."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array import complex_numbers
from graphdsl.array.array_api import Device, dtype_of, scope_on
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import imag, real
from graphdsl.array.creation import asarray
from graphdsl.array.logic import where
from graphdsl.array.promotion import promoted, widened
from graphdsl.array.sources import in_steps
from graphdsl.ir import size_tensors
from graphdsl.ir.expansions import Expansion
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import (
    ValueFault,
    check_dtype,
    not_negative,
    require,
    same_dtype,
    scalars,
)
from graphdsl.ir.opdef.fields import DTypeAttr, Input, SizeAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import to_array
from graphdsl.ir.types.dtypes import (
    COMPLEX,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMBER,
    Array,
    DType,
    DTypeLike,
)
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Dim, max_size

_ZERO_STEP = "the step cannot be 0"


class Arange(Op):
    """The integers of `range(start, stop, step)` as a vector of `dtype`. The ends may be Dims."""

    start: SizeAttr
    stop: SizeAttr
    step: int = 1
    dtype: DTypeAttr = default(dtypes.int32)
    y: Output = result()

    def infer(self) -> TensorType:
        require(self.step != 0, _ZERO_STEP)
        check_dtype(self.dtype, NUMBER)
        count = max_size(-((self.start - self.stop) // self.step), 0)
        low, high = dtypes.limits(self.dtype if self.dtype in INTEGER else dtypes.int64)
        if isinstance(count, int) and isinstance(self.start, int) and count:
            for end in (self.start, self.start + (count - 1) * self.step):
                require(low <= end <= high, f"{end} does not fit in {self.dtype}")
        return TensorType(self.dtype, [count])

    def reference(self) -> Array:
        numbers = range(int(self.start), int(self.stop), self.step)
        wide = self.dtype if self.dtype in INTEGER else dtypes.int64
        np.array([*numbers[:1], *numbers[-1:]], wide.dtype)  # raises if an end does not fit
        return _spaced(self.start, self.stop, self.step).astype(wide.dtype).astype(self.dtype.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        dtype = g.dtype(NUMBER)
        start = g.size() - (0 if dtype.kind == "uint" else g.integer(0, 3))
        return cls(start, g.size(), g.choice([1, 2, -1, 3, -2]), dtype)


class ArangeByTensor(Op):
    """A vector from `start` up to but not including `stop`, by `step`, all three scalar tensors.

    It runs on the host, since the values decide its length. A step of 0 fails the run.
    """

    SIZED_BY_DATA = True

    start: Input
    stop: Input
    step: Input
    y: Output = result()

    def infer(self) -> TensorType:
        scalars(*self.op.inputs)
        return TensorType(same_dtype(NUMBER, *self.op.inputs), [None])

    def checks_values(self) -> bool:
        return True

    def result_size(self, start: Array, stop: Array, step: Array) -> float:
        return (float(stop) - float(start)) / (float(step) or 1)

    def reference(self, start: Array, stop: Array, step: Array) -> Array:
        if start.ndim or stop.ndim or step.ndim:
            raise ValueError("the ends and the step must be scalars")
        numbers = _spaced(start.item(), stop.item(), step.item()).astype(start.dtype)
        return numbers[numbers < stop if step > 0 else numbers > stop]  # the last may round to it

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.gradient_ops import chain  # which is built on this module

        wide = widened(dy)
        return wide, None, chain(wide, arange(dy.shape[0], dtype=wide.dtype))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        start = g.tensor(NUMBER, (), within=(-3, 4))
        within = (1, 2) if start.dtype.kind == "uint" or g.flag() else (-2, -1)
        return cls(
            start,
            g.tensor(start.dtype, (), within=(-3, 7)),
            g.tensor(start.dtype, (), within=within),
        )


def _spaced(start: Any, stop: Any, step: Any) -> Array:
    if step == 0:
        raise ValueFault(_ZERO_STEP)
    try:
        if all(isinstance(each, int) for each in (start, stop, step)):
            # Unsigned arithmetic wraps around, so a cast to any dtype that holds them is right.
            steps = np.arange(len(range(start, stop, step)), dtype=np.uint64)
            return steps * np.uint64(step % 2**64) + np.uint64(start % 2**64)
        return np.arange(start, stop, step, dtype=np.float64)
    except (ValueError, OverflowError):
        raise ValueFault(f"there are too many steps of {step} from {start} to {stop}") from None


class Linspace(Op):
    """`num` evenly spaced numbers from the scalar `start` to `stop`, included if `endpoint`."""

    start: Input
    stop: Input
    num: SizeAttr
    endpoint: bool = True
    y: Output = result()

    def infer(self) -> TensorType:
        scalars(self.start, self.stop)
        not_negative([self.num])
        return TensorType(same_dtype(INEXACT, self.start, self.stop), [self.num])

    def expand(self, scope: Scope) -> Output:
        if self.y.dtype in COMPLEX:
            ends = ((part(self.start), part(self.stop)) for part in (real, imag))
            parts = (Linspace.create(scope, *pair, self.num, self.endpoint).y for pair in ends)
            return complex_numbers.complex(*parts)
        start, stop = widened(self.start), widened(self.stop)
        steps, gaps = arange(self.num, dtype=start.dtype), max_size(self.num - self.endpoint, 1)
        # The ends are halved first, since `stop - start` could overflow.
        spaced = (start * 0.5 + steps * ((stop * 0.5 - start * 0.5) / gaps)) * 2
        return astype(where(steps == gaps, stop, spaced), self.y.dtype)

    def reference(self, start: Array, stop: Array) -> Array:
        if start.ndim or stop.ndim:
            raise ValueError("the ends must be scalars")
        wide = dtypes.at_64_bits(self.start.dtype).dtype
        ends = start.astype(wide), stop.astype(wide)
        return np.asarray(np.linspace(*ends, int(self.num), self.endpoint), start.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        start = g.tensor(INEXACT, (), within=(-4, 4))
        return cls(start, g.tensor(start.dtype, (), within=(-4, 4)), g.size(), g.flag())


def _by_default(exact: Array) -> Output:
    """A float32 constant that remembers the float64 values which it was rounded from."""
    return scope_for(()).add(Const(to_array(exact, dtypes.float32)), exact).outputs[0]


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, np.generic | np.ndarray) and not value.ndim


def _numpy_dtype(given: Sequence[Any]) -> np.dtype[Any] | None:
    """The dtype that the NumPy scalars among plain numbers ask for, if there are any."""
    plain = all(_is_numpy_scalar(each) or isinstance(each, int | float | complex) for each in given)
    return np.result_type(*given) if plain and any(map(_is_numpy_scalar, given)) else None


def _of_known_tensors(scope: Scope, given: Sequence[Any], dtype: DTypeLike | None) -> Output | None:
    """The range with an exact length, if its ends and step follow from shapes and constants."""
    tensors = size_tensors.among(given)
    is_integral = all(isinstance(each, int | Dim | Output | Op) for each in given)
    if not (is_integral and tensors and isinstance(scope.env, Graph | Expansion)):
        return None
    if any(
        x.dtype not in INTEGER or x.rank != 0 or size_tensors.is_decided_by_data(x) for x in tensors
    ):
        return None
    own: DType | None = tensors[0].dtype
    for x in tensors:
        own = own and dtypes.promote(own, x.dtype)
    is_plain = isinstance(given[2], int | Dim)
    (step,) = given[2:] if is_plain else size_tensors.built_into(scope, tensors[-1])
    if own is None or not isinstance(step, int) or not step:
        return None
    return Arange.create(scope, given[0], given[1], step, own if dtype is None else dtype).y


@in_steps
def arange(
    start: Operand,
    /,
    stop: Operand | None = None,
    step: Operand = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A vector of numbers from `start` up to but not including `stop`, `step` apart.

    With one argument, it counts from 0 up to that. The step may be negative, but not 0. By default,
    Python ints and Dims give int32 (int64 if an argument needs it), and Python floats give float32.
    Integer tensors that follow from shapes and constants count as sizes. With any other tensor, the
    op runs on the host and the length is known only in the run.

    >>> with gd.Eager():
    ...     gd.arange(10, 0, -3).as_tensor()
    array([10,  7,  4,  1], dtype=int32)
    """
    given: list[Any] = [0, start, step] if stop is None else [start, stop, step]
    dtype = _numpy_dtype(given) if dtype is None else dtype
    given = [each.item() if _is_numpy_scalar(each) else each for each in given]
    with scope_on(device, *given) as scope:
        if all(isinstance(each, int | Dim) for each in given) and isinstance(given[2], int):
            large = any(isinstance(each, int) and abs(each) >= 2**31 for each in given)
            own = dtypes.int64 if large else dtypes.int32
            return Arange.create(
                scope, given[0], given[1], given[2], own if dtype is None else dtype
            ).y
        if all(isinstance(each, int | float) for each in given):
            try:
                exact = _spaced(*given)
                return asarray(exact, dtype=dtype) if dtype is not None else _by_default(exact)
            except ValueFault as fault:
                raise validation_error(str(fault), Arange.OP_NAME) from None
        if (exact_range := _of_known_tensors(scope, given, dtype)) is not None:
            return exact_range
        if dtype is not None and dtype_of(dtype, Arange.OP_NAME) in FLOAT:
            given = [asarray(each, dtype=dtype) for each in given]
        numbers = ArangeByTensor.create(scope, *promoted(scope, Arange.OP_NAME, *given)).y
        return asarray(numbers, dtype=dtype)


@in_steps
def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: SizeLike,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Output:
    """A vector of `num` evenly spaced numbers from the scalar `start` to the scalar `stop`.

    With `endpoint=False` it ends one step short of `stop`. Python numbers give float32 or
    complex64 by default. An integer `dtype` rounds the values down, and needs plain numbers for the
    ends and `num`.

    >>> with gd.Eager():
    ...     gd.linspace(0, 1, 4, endpoint=False).as_tensor()
    array([0.  , 0.25, 0.5 , 0.75], dtype=float32)
    """
    dtype = _numpy_dtype([start, stop, 0.0]) if dtype is None else dtype
    plain: list[Any] = [
        end for end in (start, stop, num) if not isinstance(end, Output | Op | Dim | str)
    ]
    with scope_on(device, start, stop) as scope:
        if dtype is not None and dtype_of(dtype, Linspace.OP_NAME) in INTEGER:
            is_real = len(plain) == 3 and not any(map(np.iscomplexobj, plain))
            if not is_real or not isinstance(num, int | np.integer) or num < 0:
                reason = (
                    "for an integer dtype, the ends and the count must be plain numbers, and real"
                )
                raise validation_error(reason, Linspace.OP_NAME)
            return asarray(
                np.floor(np.linspace(plain[0], plain[1], plain[2], endpoint)), dtype=dtype
            )
        if dtype is not None or not any(isinstance(end, Output | Op) for end in (start, stop)):
            start, stop = (
                asarray(end + 0.0)
                if dtype is None and isinstance(end, int | float | complex)
                else asarray(end, dtype=dtypes.float32 if dtype is None else dtype)
                for end in (start, stop)
            )
        start, stop = promoted(scope, Linspace.OP_NAME, start, stop)
        return Linspace.create(scope, start, stop, num, endpoint).y
