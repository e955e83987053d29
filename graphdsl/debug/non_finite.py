"""Finds the op that first makes a NaN or an infinity."""

from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.arithmetic import Abs, Divide, Multiply, Negative, Square, Subtract
from graphdsl.array.complex_numbers import Conj, imag, real
from graphdsl.array.joins import stack
from graphdsl.array.reshapes import reshape
from graphdsl.debug import lowering
from graphdsl.debug.probes import AddProbes
from graphdsl.debug.taps import Tap
from graphdsl.errors import GraphError, InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Parameter
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts
from graphdsl.ir.types.dtypes import COMPLEX, INEXACT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.registry import lowers
from graphdsl.runtime.session import Session, rehearsal
from graphdsl.variables import ReadVariable, VariableOp

_NAN, _HIGH, _LOW = range(3)
_FLIP_SIGNS = (Abs, Conj, Divide, Multiply, Negative, Square, Subtract)


class _FoundError(GraphError):
    """Ends the dry run once the op is found."""


class _Hunt:
    """The state of the search, which sees each float tensor in the order of computation."""

    def __init__(self, infinities: bool, ignored: Collection[Operation]) -> None:
        self._kinds, self._ignored = (_NAN, _HIGH, _LOW) if infinities else (_NAN,), ignored
        self.culprit: Operation | None = None
        self.excused: dict[Output, dict[int, Operation]] = {}
        """For each kind of value that a tensor is allowed, the op that it came from."""
        self._latest: dict[int, Operation] = {}

    def see(self, x: Output, holds: Array) -> None:
        op, spec = x.op, x.op.spec
        self.excused[x] = {}
        for kind in filter(holds.__getitem__, self._kinds):
            source = self._source(op, kind)
            is_stored = op.writes_variable and not spec.regions
            if source is None or is_stored:
                is_read = spec.is_a(ReadVariable) and op.inputs[0].op.is_a(VariableOp)
                self.culprit = source or (op.inputs[0].op if is_read else op)
                raise _FoundError("")
            self.excused[x][kind] = self._latest[kind] = source

    def _source(self, op: Operation, kind: int) -> Operation | None:
        """The constant or ignored op whose non-finite value `op` may just be passing on."""
        spec = op.spec
        is_read = spec.is_a(ReadVariable) and op.inputs[0].op in self._ignored
        if op in self._ignored or is_read or (spec.is_a(Const) and kind != _NAN):
            return op.inputs[0].op if is_read else op
        if spec.is_a(Parameter) or spec.regions:
            return self._latest.get(kind)
        kinds = (_HIGH, _LOW) if kind != _NAN and op.is_a(*_FLIP_SIGNS) else (kind,)
        given = (self.excused.get(x, {}).get(each) for x in op.inputs for each in kinds)
        return next(filter(None, given), None)


_hunt: ContextVar[_Hunt] = ContextVar("hunt")


class _Health(Tap, family=True):  # a family stays out of the registry, and so out of files
    """A probe for whether a tensor holds a NaN, a positive infinity, and a negative infinity."""

    ACCEPTS = INEXACT

    def infer(self) -> TensorType:
        return TensorType(dtypes.bool_, [3])

    def expand(self, scope: Scope) -> Output:
        x = (
            stack([real(self.input), imag(self.input)])
            if self.input.dtype in COMPLEX
            else self.input
        )
        return reductions.any(stack(_tests(reshape(x, [-1]))), axis=1)

    def reference(self, input: Array) -> Array:
        return np.array([found.any() for found in _tests(as_parts(input))])

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        _hunt.get().see(at.inputs[0], value)


def _tests(x: Any) -> list[Any]:
    return [x != x, x == np.inf, x == -np.inf]


lowers(_Health)(lowering.probe)


def _every_float(x: Output) -> Iterable[Spec]:
    return [spec_of(_Health, {})] if x.dtype in INEXACT else []


def first_non_finite(
    session: Session,
    fetches: Any,
    feeds: Mapping[Any, Any] | None = None,
    *,
    infinities: bool = True,
    ignore: Collection[Operation] = (),
    timeout: float | None = None,
) -> Operation | None:
    """The first op to make a NaN or an infinity in `session.run(fetches, feeds)`, or None.

    The search is a dry run, which leaves the session as it was. The result is a placeholder or a
    variable if that already holds such a value. An infinite constant, or an op in `ignore`, counts
    only if its value reaches a fetch or a variable. With `infinities=False`, only NaNs count.
    `timeout` is in seconds.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     loss = gd.sum(gd.log(x))
    >>> gd.debug.first_non_finite(gd.Session(graph, "numpy"), loss, {x: [1, -1]}).name
    'Log'
    """
    if not isinstance(ignore, Collection) or not all(isinstance(op, Operation) for op in ignore):
        raise InvalidArgumentError(here(f"ignore is a list of operations, not {ignore!r}"))
    token = _hunt.set(hunt := _Hunt(infinities, set(ignore)))
    try:
        passes = (AddProbes(_every_float),)
        with rehearsal(session, fetches, feeds, passes, timeout, is_as_built=True) as dry:
            dry.run()
    except _FoundError:
        return hunt.culprit
    finally:
        _hunt.reset(token)
    return next((op for x in dry.plan.results for op in hunt.excused.get(x, {}).values()), None)
