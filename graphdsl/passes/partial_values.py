"""Partial evaluation of small tensors before a run, such as those computed from shapes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdsl.array import arithmetic, creation, indexing, joins, logic, reductions, reshapes
from graphdsl.array.casts import Cast
from graphdsl.array.padding import Pad
from graphdsl.array.permutations import Flip
from graphdsl.array.repetition import Tile
from graphdsl.array.slicing import Slice
from graphdsl.array.sources import Identity, IdentityN, StopGradient
from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import infer
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, SizeValue
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.reference import evaluate
from graphdsl.ir.regions import Region
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, equal, max_size, min_size, unequal

_MOST_NUMBERS = 2**16
_MOST_SIZES = 256

# Ops that only move elements, so Dims can pass through. The inputs in the slice must be known.
_MOVERS: dict[type[Op], slice] = {
    **dict.fromkeys(
        [
            *(reshapes.Reshape, reshapes.ExpandDims, reshapes.Squeeze, reshapes.Transpose),
            *(reshapes.BroadcastTo, reshapes.EnsureShape, creation.Full, Slice, Flip, Tile, Pad),
            *(joins.Concat, joins.Stack, joins.Unstack, joins.Split, joins.SplitAt),
        ],
        slice(0),
    ),
    **dict.fromkeys([indexing.Take, indexing.Gather], slice(1, None)),
    logic.Where: slice(1),
}


def _towards_zero(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) is True and (b >= 0) is True else None


_ARITHMETIC: dict[type[Op], Callable[..., Any]] = {
    arithmetic.Add: operator.add,
    arithmetic.Subtract: operator.sub,
    arithmetic.Multiply: operator.mul,
    arithmetic.Negative: operator.neg,
    arithmetic.FloorDivide: operator.floordiv,
    arithmetic.TruncateDivide: _towards_zero,
    arithmetic.Remainder: operator.mod,
    arithmetic.Maximum: max_size,
    arithmetic.Minimum: min_size,
    logic.Equal: equal,
    logic.NotEqual: unequal,
    logic.Less: operator.lt,
    logic.LessEqual: operator.le,
    logic.Greater: operator.gt,
    logic.GreaterEqual: operator.ge,
}
_TOTALS: dict[type[Op], tuple[Callable[..., Any], int]] = {
    reductions.Sum: (operator.add, 0),
    reductions.Prod: (operator.mul, 1),
}


class Knowledge:
    """Evaluates tensors as far as constants and shapes allow, on demand and each once."""

    def __init__(self) -> None:
        self.relied_on: set[Output] = set()
        """The tensors that answers were computed from. Feeding one would not change the answer."""
        self._found: dict[Output, Array | None] = {}

    def of(self, x: Output, relies: bool = True) -> Array | None:
        """Returns the elements of `x`, or None if none of them is known.

        Where some are not plain numbers, the array holds objects: integers, Dims, and None for an
        unknown one. If `relies`, the tensors that the answer comes from are added to `relied_on`.
        """
        pending = [x]
        while pending:
            sources = self._sources(top := pending[-1]) if pending[-1] not in self._found else ()
            if missing := [each for each in sources or () if each not in self._found]:
                pending += missing
            elif pending.pop() not in self._found:
                self._learn(top, sources)
        pending = [x] if relies else []
        while pending:
            if self._found[top := pending.pop()] is not None and top not in self.relied_on:
                self.relied_on.add(top)
                pending += self._sources(top) or ()
        return self._found[x]

    def _sources(self, x: Output) -> Sequence[Output] | None:
        """The tensors that `x` is computed from, or None if `x` is not to be evaluated."""
        if (same := passed_on_from(x)) is not None:
            return [same]
        signature = x.op.signature
        spec = signature.spec
        if spec.is_a(Const, SizeValue):
            return []
        is_pure = spec.effects == "none" and not (spec.regions or signature.fault)
        is_small = not x.type.is_static or math.prod(map(int, x.shape)) <= _MOST_NUMBERS
        return x.op.inputs if is_pure and is_small else None

    def _learn(self, x: Output, sources: Sequence[Output] | None) -> None:
        operands = [self._found[each] for each in sources or ()]
        if sources is None or passed_on_from(x) is not None:
            self._found[x] = operands[0] if operands else None
        elif x.op.is_a(Const):
            self._found[x] = x.op.attrs["value"]
        else:
            results = _computed(x.op, operands) or [None] * len(x.op.outputs)
            self._found.update(zip(x.op.outputs, results, strict=True))


def passed_on_from(x: Output) -> Output | None:
    """The tensor that `x` is an alias of, perhaps outside its region, or None."""
    operation = x.op
    if operation.is_a(Identity, IdentityN, StopGradient):
        return operation.inputs[x.index]
    return operation.env.stands_for.get(x) if isinstance(operation.env, Region) else None


def is_plain(x: Output, elements: Array | None) -> bool:
    """Whether `elements`, from `Knowledge.of(x)`, is an ordinary array with every element known."""
    return elements is not None and elements.dtype == x.dtype.dtype


def _computed(
    operation: Operation, operands: Sequence[Array | None]
) -> Sequence[Array | None] | None:
    spec = operation.spec
    if not spec.symbols and all(map(is_plain, operation.inputs, operands)):
        return _by_reference(operation, [each for each in operands if each is not None])
    tensors = [*operation.inputs, *operation.outputs]
    if not all(map(_holds_sizes, tensors)) or (spec.symbols and not spec.is_a(SizeValue)):
        return None
    given = [
        np.full(tuple(map(int, x.shape)), None) if each is None else each
        for x, each in zip(operation.inputs, operands, strict=True)
    ]
    try:
        results = _with_sizes(operation, given)
    except (ZeroDivisionError, GraphError):
        return None
    return results and list(map(_settled, operation.outputs, results))


def _by_reference(operation: Operation, arrays: Sequence[Array]) -> Sequence[Array] | None:
    pairs = zip(operation.inputs, arrays, strict=True)
    signature = infer(operation.spec, tuple(TensorType(x.dtype, a.shape) for x, a in pairs))
    sizes = [math.prod(map(int, t.shape)) for t in signature.results if t.is_static]
    if signature.fault or max([0, *sizes, *(a.size for a in arrays)]) > _MOST_NUMBERS:
        return None
    if signature.op.SIZED_BY_DATA and any(_could_be_a_large_count(each) for each in arrays):
        return None
    try:
        return evaluate(operation, signature, arrays)
    except GraphError:  # the run reports it
        return None


def _could_be_a_large_count(array: Array) -> bool:
    return array.dtype.kind in "iuf" and bool(np.any(np.abs(array.astype(float)) > _MOST_NUMBERS))


def _holds_sizes(x: Output) -> bool:
    """Whether `x` is small and its dtype can hold sizes. A narrower integer might wrap around."""
    is_small = x.type.is_static and math.prod(map(int, x.shape)) <= _MOST_SIZES
    return is_small and x.dtype in (dtypes.int32, dtypes.int64, dtypes.bool_)


def _with_sizes(operation: Operation, operands: Sequence[Array]) -> Sequence[Any] | None:
    """Evaluates an op on object arrays of sizes, or returns None if there is no rule for that."""
    signature, op_class = operation.signature, operation.op_class
    objects = [each.astype(object) for each in operands]
    if operation.is_a(SizeValue, Cast):
        value = objects[0] if objects else operation.attrs["value"]
        sides = [x.dtype for x in (*operation.inputs, *operation.outputs)]
        return None if dtypes.bool_ in sides else [value]
    if op_class in _ARITHMETIC:
        return [_elementwise(_ARITHMETIC[op_class], len(objects))(*objects)]
    if op_class in _TOTALS:
        function, start = _TOTALS[op_class]
        axes = operation.attrs["axis"]
        total = functools.partial(_elementwise(function, 2).reduce, initial=start, keepdims=True)
        for axis in range(objects[0].ndim) if axes is None else axes:
            objects[0] = total(objects[0], axis)
        return [objects[0].reshape(tuple(map(int, operation.outputs[0].shape)))]
    if op_class not in _MOVERS:
        return None
    steering = _MOVERS[op_class]
    if not all(map(is_plain, operation.inputs[steering], operands[steering])):
        return None
    objects[steering] = operands[steering]
    return signature.compute(objects)


def _elementwise(function: Callable[..., Any], count: int) -> Any:
    def each(*sizes: Any) -> Any:
        result = None if any(size is None for size in sizes) else function(*sizes)
        return result if isinstance(result, int | Dim) else None

    return np.frompyfunc(each, count, 1)


def _settled(x: Output, elements: Any) -> Array | None:
    array = np.asarray(elements, object)
    if array.size and all(each is None for each in array.flat):
        return None
    is_numeric = all(isinstance(each, int | np.integer) for each in array.flat)
    return array.astype(x.dtype.dtype) if is_numeric else array
