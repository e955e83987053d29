"""Traces a rule's pattern, which is ordinary graph code, into ops that can be matched.

A pattern may read its operands' dtypes and shapes, so no one trace serves for all. A few traces on
made-up operands give *outlines*, which find the tensors and attributes that the parameters would
stand for. The pattern is then traced again on those, and that trace must match exactly.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from graphdsl.errors import GraphError, MisuseError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Parameter, SizeValue, Source
from graphdsl.ir.opdef.fields import Wildcard
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Signature, spec_of
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL
from graphdsl.ir.types.shapes import TensorType

_DTYPES = (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.bool_)
_RANKS = (2, 3, 4, 1, 0, 5)
_SIZE = 12
_FIRST_WILDCARD = 7001

Path: TypeAlias = tuple[int | str, ...]


class OneInteger(int):
    """An attribute such as `axis=(1,)`, which was as likely written `axis=1`. It serves as both."""

    def __iter__(self) -> Iterator[int]:
        return iter([int(self)])

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return (tuple(self) if isinstance(other, tuple) else int(self)) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def as_keyword(value: Any) -> Any:
    """An attribute, as a rule's functions are given it."""
    is_one = isinstance(value, tuple) and len(value) == 1 and type(value[0]) is int
    return OneInteger(value[0]) if is_one else value


@attrs.frozen
class Slot:
    """Where a keyword parameter went: into a constant, or along `path` into an op's attribute."""

    operation: Operation
    field: str
    path: Path

    def read(self, found: Operation) -> Any:
        """The value in the same place of another op. Raises LookupError if it has none there."""
        if self.operation.is_a(Const, SizeValue):
            return number_in(found)
        value = found.attrs[self.field]
        try:
            for step in self.path:
                value = getattr(value, step) if isinstance(step, str) else value[step]
        except (AttributeError, TypeError):
            raise LookupError from None
        return as_keyword(value)


def number_in(operation: Operation) -> Any:
    """The size of a SizeValue, or the one number that fills a Const. Raises LookupError if none."""
    if operation.is_a(SizeValue):
        return operation.attrs["value"]
    if operation.is_a(Const) and operation.outputs[0].dtype in NUMERIC_OR_BOOL:
        array = operation.attrs["value"]
        if array.size and (not any(array.strides) or np.all(array == array.flat[0])):
            return array.flat[0].item()
    raise LookupError


@attrs.frozen(eq=False)
class Trace:
    """The ops that a pattern built, from a parameter for each of its tensors to `result`."""

    parameters: Sequence[Output]
    operations: Sequence[Operation]
    result: Output
    slots: Mapping[str, Slot] = attrs.field(factory=dict)
    """In an outline, where each keyword parameter went."""


class _PatternGraph(Graph):
    follows_size_tensors = False

    def result_types(self, signature: Signature, name: str) -> Sequence[TensorType]:
        """Only an outline's structure counts, so a faulty op gives its first operand's type."""
        if not signature.fault:
            return super().result_types(signature, name)
        guess = (*signature.operands, TensorType(dtypes.float32, ()))[0]
        return [guess] * len(signature.spec.op_class.schema.outputs)


class Pattern:
    """A pattern function, with the names of its parameters and its outlines."""

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        self.function, self._owner = function, owner
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise misuse("a pattern names each of its parameters, with no * or **", owner)
        self.tensors = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.wildcards = {n: Wildcard(_FIRST_WILDCARD + i) for i, n in enumerate(self.keywords)}
        self.outlines = self._outlines()

    def trace(
        self, types: Sequence[TensorType], values: Mapping[str, Any], is_outline: bool = False
    ) -> Trace:
        """Calls the function on tensors of these types. It raises whatever that does."""
        scope, parameters = _PatternGraph(defer_errors=is_outline).scope, list[Output]()
        for position, (name, type_) in enumerate(zip(self.tensors, types, strict=True)):
            spec = spec_of(Parameter, {"dtype": type_.dtype, "shape": tuple(type_.shape)})
            path = name if name.isascii() else f"x{position}"
            parameters += scope.apply(spec, (), path).outputs
        with scope:
            result = self.function(*parameters, **values)
        result = result.as_output() if isinstance(result, Op) else result
        if not isinstance(result, Output) or result.op.env is not scope.env:
            raise misuse(
                f"a pattern returns one tensor that it built, not {result!r:.60}", self._owner
            )
        return Trace(parameters, needed([result], parameters), result)

    def _outlines(self) -> list[Trace]:
        """A trace for each structure that the function gives, over a few dtypes."""
        found: dict[Any, Trace] = {}
        errors: list[Exception] = []
        for is_mixed, dtype in itertools.product((False, True), _DTYPES):
            if is_mixed and found:
                break
            for types in _made_up_types(len(self.tensors), dtype, is_mixed):
                try:
                    trace = self.trace(types, self.wildcards, is_outline=True)
                except Exception as error:  # the function may want other ranks or dtypes
                    errors.append(error)
                    continue
                try:
                    found.setdefault(_structure(trace), self._checked(trace))
                except MisuseError as error:  # as where a cast to its own dtype adds no op
                    errors.insert(0, error)
                break
        if found:
            return list(found.values())
        if not isinstance(errors[0], GraphError):
            errors[0].add_note(f"while the pattern of {self._owner} was traced")
        if self.keywords:
            errors[0].add_note("a keyword-only parameter must go to an op as it is")
        raise errors[0]

    def _checked(self, trace: Trace) -> Trace:
        """The trace with the slots of its keywords. Raises if it could not be matched."""
        for op in trace.operations:
            if op.spec.effects != "none" or op.spec.regions or op.is_a(Source):
                reason = f"a pattern has no placeholder, effect or region, but this has {op.type}"
                raise misuse(reason, self._owner, "use gd.transform")
        if not trace.operations:
            raise misuse("the pattern builds no op, so it would match every tensor", self._owner)
        read = {x for op in trace.operations for x in op.inputs}
        slots = {name: slot_of(value, trace) for name, value in self.wildcards.items()}
        unused = [n for n, x in zip(self.tensors, trace.parameters, strict=True) if x not in read]
        if unused := unused + [name for name, slot in slots.items() if slot is None]:
            reason = f"no op of the pattern takes {unused[0]!r}, so a match cannot give it a value"
            raise misuse(reason, self._owner)
        return attrs.evolve(trace, slots={name: each for name, each in slots.items() if each})


def _made_up_types(count: int, dtype: dtypes.DType, is_mixed: bool) -> Iterator[list[TensorType]]:
    """Types that are all the same, at each rank. If `is_mixed`, one differs from the rest."""
    for rank in _RANKS:
        same = [TensorType(dtype, [_SIZE] * rank)] * count
        if not is_mixed:
            yield same
            continue
        for odd, kind, own in itertools.product(range(count), _DTYPES, _RANKS):
            yield [*same[:odd], TensorType(kind, [_SIZE] * own), *same[odd + 1 :]]


def _structure(trace: Trace) -> Any:
    numbers = {op: i for i, op in enumerate((*(x.op for x in trace.parameters), *trace.operations))}
    edges = (tuple((numbers[x.op], x.index) for x in op.inputs) for op in trace.operations)
    return tuple(op.inputs and op.op_class for op in trace.operations), tuple(edges)


def slot_of(wildcard: int, trace: Trace) -> Slot | None:
    for op in trace.operations:
        for field, value in op.attrs.items():
            for path in _paths_to(wildcard, value):
                # `axis=1` is kept as `(1,)`, and one width for a pad as a pair for each axis.
                is_whole = path[:1] == (0,) and value in (
                    (wildcard,),
                    ((wildcard,) * 2,) * len(value),
                )
                return Slot(op, field, () if is_whole else path)
    return None


def _paths_to(wildcard: int, value: Any) -> Iterator[Path]:
    if isinstance(value, np.ndarray):
        value = value.item() if value.ndim == 0 else None
    if isinstance(value, int | float) and value == wildcard:
        yield ()
    steps: Sequence[tuple[int | str, Any]] = ()
    if isinstance(value, slice):
        steps = [(name, getattr(value, name)) for name in ("start", "stop", "step")]
    for step, item in enumerate(value) if isinstance(value, tuple) else steps:
        yield from ((step, *path) for path in _paths_to(wildcard, item))
