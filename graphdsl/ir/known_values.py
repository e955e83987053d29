"""Partial evaluation of small tensors before a run, such as those computed from shapes.

A tensor of which some elements are not plain numbers is an array of objects: integers, Dims, and
None for an unknown one. An op takes part by `MOVED_INPUTS`, by `on_sizes` or by its expansion.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import expansion, infer
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.constraints import Fault, ValueFault
from graphdsl.ir.reference import evaluate
from graphdsl.ir.traversal import reachable, walk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim

_MOST_NUMBERS = 2**16
_MOST_INTEGERS = 2**12  # a graph keeps what it has worked out
_MOST_SIZES = 256

Elements: TypeAlias = Array | None


class Knowledge:
    """Evaluates tensors as far as constants and shapes allow, on demand and each once.

    A device may round a float otherwise than NumPy does, so floats are evaluated only on request.
    """

    def __init__(self, with_floats: bool = False) -> None:
        self._with_floats = with_floats
        self._found: dict[Output, Elements] = {}
        self._awaited: dict[Output, dict[Operation, None]] = {}
        self._given: set[Output] = set()

    def of(self, x: Output) -> Elements:
        """Returns the elements of `x`, or None if none of them is known."""
        pending = [x]
        while pending:
            sources = self._sources(top := pending[-1]) if pending[-1] not in self._found else ()
            if missing := [each for each in sources or () if each not in self._found]:
                pending += missing
            elif pending.pop() not in self._found:
                self._learn(top, sources)
        return self._found[x]

    def awaited_by(self, x: Output) -> Sequence[Operation]:
        """The control inputs of the ops behind the known value of `x`, which must still run."""
        return () if self.of(x) is None else tuple(self._awaited.get(x, ()))

    def behind(self, tensors: Iterable[Output], skipped: Container[Output] = ()) -> set[Output]:
        """The tensors whose known values went into those of `tensors`, these included."""

        def used(some: Iterable[Output]) -> list[Output]:
            return [x for x in some if x not in skipped and self.of(x) is not None]

        return reachable(used(tensors), lambda x: used(self._sources(x) or ()))

    def newly_behind(self, x: Output) -> set[Output]:
        """`behind`, less what earlier calls gave, so that a long chain is walked once."""
        self._given |= (new := self.behind([x], self._given))
        return new

    def _learn(self, x: Output, sources: Sequence[Output] | None) -> None:
        operands = [self._found[each] for each in sources or ()]
        is_alone = sources is None or passed_on_from(x) is not None
        outputs = [x] if is_alone else x.op.outputs
        found = [*operands, None][:1] if is_alone else _computed(x.op, operands)
        awaited = dict.fromkeys(x.op.control_inputs)
        for each in sources or ():
            awaited |= self._awaited.get(each, {})
        for y, elements in zip(outputs, found, strict=True):
            if awaited and elements is not None and not self._with_floats:
                self._awaited[y] = awaited
            self._found[y] = elements

    def _sources(self, x: Output) -> Sequence[Output] | None:
        """The tensors that `x` is computed from, or None if `x` is not to be evaluated."""
        if x.dtype.kind == "float" and not self._with_floats:
            return None
        if (same := passed_on_from(x)) is not None:
            return [same]
        signature = x.op.signature
        spec = signature.spec
        if spec.effects != "none" or spec.regions or signature.fault or spec.is_a(Source):
            return None
        if spec.is_a(Const) or spec.op_class.READS_ONLY_SHAPES:
            return []
        most = _MOST_NUMBERS if self._with_floats else _MOST_INTEGERS
        is_small = not x.type.is_static or math.prod(map(int, x.shape)) <= most
        return x.op.inputs if is_small else None


def passed_on_from(x: Output) -> Output | None:
    """The tensor that `x` is an alias of, perhaps outside its region, or None."""
    operation = x.op
    if operation.op_class.IS_IDENTITY:
        return operation.inputs[x.index]
    return operation.env.stands_in_for(x)


def is_plain(x: Output, elements: Elements) -> bool:
    """Whether `elements`, from `Knowledge.of(x)`, is an ordinary array with every element known."""
    return elements is not None and elements.dtype == x.dtype.dtype


def _computed(operation: Operation, operands: Sequence[Elements]) -> Sequence[Elements]:
    spec, results = operation.spec, None
    if spec.is_a(Const):
        return [spec.attrs["value"]]
    inputs = () if spec.op_class.READS_ONLY_SHAPES else operation.inputs
    if inputs is operation.inputs and not spec.symbols and all(map(is_plain, inputs, operands)):
        results = _by_reference(operation, [each for each in operands if each is not None])
    elif all(map(_holds_sizes, (*inputs, *operation.outputs))):
        given = [
            np.full(tuple(map(int, x.shape)), None) if each is None else each
            for x, each in zip(inputs, operands, strict=False)
        ]
        try:
            found = _with_sizes(operation, given)
            results = found and list(map(_settled, operation.outputs, found))
        except (ArithmeticError, GraphError, Fault, ValueFault):  # the run reports it
            pass
    return results or [None] * len(operation.outputs)


def _by_reference(operation: Operation, arrays: Sequence[Array]) -> Sequence[Elements] | None:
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
    """Evaluates an op on arrays of sizes, or returns None if it has no rule for that."""
    signature, op_class = operation.signature, operation.op_class
    objects = [each.astype(object) for each in operands]
    if (result := signature.op.on_sizes(*objects)) is not NotImplemented:
        return [result]
    if op_class.MOVED_INPUTS and not signature.spec.symbols:
        names = op_class.schema.operand_names(signature.spec.arity)
        for position, name in enumerate(names):
            if name.partition("[")[0] not in op_class.MOVED_INPUTS:  # it steers the others
                if not is_plain(operation.inputs[position], operands[position]):
                    return None
                objects[position] = operands[position]
        return signature.compute(objects)
    if op_class.defines("expand") and not op_class.READS_ONLY_SHAPES:
        return walk(expansion(signature), operands, _computed)
    return None


def elementwise(function: Callable[..., Any], count: int) -> Any:
    """A function of sizes as a ufunc on arrays of them. Any result that is no size is unknown."""

    def each(*sizes: Any) -> Any:
        result = None if any(size is None for size in sizes) else function(*sizes)
        return result if isinstance(result, int | Dim) else None

    return np.frompyfunc(each, count, 1)


def _settled(x: Output, elements: Any) -> Elements:
    """The array with the tensor's dtype, if all its elements are numbers."""
    array = np.asarray(elements, object)
    if elements is None or (array.size and all(each is None for each in array.flat)):
        return None
    if all(isinstance(each, int | np.integer | np.bool_) for each in array.flat):
        return array.astype(x.dtype.dtype)
    low, high = dtypes.limits(x.dtype)
    wraps = any(isinstance(each, int) and not low <= each <= high for each in array.flat)
    return None if wraps else array
