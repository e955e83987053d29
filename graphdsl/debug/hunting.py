"""Finds the op that first makes a NaN or an infinity."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphdsl.array import floats, reductions
from graphdsl.array.joining import stack
from graphdsl.control.variables import ReadVariable, VariableOp
from graphdsl.errors import GraphError, InvalidArgumentError
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import FLOAT, Array
from graphdsl.ir.leaves import Const, Parameter
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.resources import HostRun
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.signature import Spec, spec_of
from graphdsl.ir.sites import here
from graphdsl.lower import taps
from graphdsl.lower.builder import lowers
from graphdsl.runtime.session import Session, trial
from graphdsl.taps.probes import Probe


class _FoundError(GraphError):
    """Ends the trial."""


class _Hunt:
    """Is told of each float tensor, in the order in which they are computed."""

    def __init__(self, infinities: bool) -> None:
        self._infinities = infinities
        self.culprit: Operation | None = None
        self.infinite: dict[Output, Operation] = {}
        """Tensors that hold a constant's infinity, such as a mask's, each with that constant."""
        self._latest: Operation | None = None

    def see(self, x: Output, has_nan: bool, has_infinity: bool) -> None:
        if not has_nan and not (has_infinity and self._infinities):
            self.infinite.pop(x, None)
            return
        op, spec = x.op, x.op.signature.spec
        source = next((self.infinite[y] for y in op.inputs if y in self.infinite), None)
        if spec.op_class is Const:
            source = self._latest = op
        elif spec.op_class is Parameter or spec.regions:  # these only hand values on
            source = source or self._latest
        if has_nan or source is None:
            is_read = spec.op_class is ReadVariable and op.inputs[0].op.type == VariableOp.OP_NAME
            self.culprit = op.inputs[0].op if is_read else op
            raise _FoundError("")
        self.infinite[x] = source


_hunt: ContextVar[_Hunt] = ContextVar("hunt")


class _Health(Probe, family=True):  # a family stays out of the registry, and so out of files
    """Whether there is a NaN, and whether an infinity. It compiles far faster than a summary."""

    ACCEPTS = FLOAT

    def infer(self) -> TensorType:
        return TensorType(dtypes.bool_, [2])

    def expand(self, scope: Scope) -> Output:
        return stack([reductions.any(test(self.input)) for test in (floats.isnan, floats.isinf)])

    def reference(self, input: Array) -> Array:
        return np.array([np.isnan(input).any(), np.isinf(input).any()])

    def publish(self, run: HostRun, at: Operation, value: Array) -> None:
        _hunt.get().see(at.inputs[0], *value)


lowers(_Health)(taps.probe)


def _every_float(x: Output) -> Iterable[Spec]:
    return [spec_of(_Health, {})] if x.dtype in FLOAT else []


def first_non_finite(
    session: Session,
    fetches: Any,
    feeds: Mapping[Any, Any] | None = None,
    *,
    infinities: bool = True,
    timeout: float | None = None,
) -> Operation | None:
    """The op that would first make a NaN or an infinity in `session.run(fetches, feeds)`, if any.

    It is a placeholder or a variable if that holds one already. An infinite constant counts only
    if it reaches a fetch. Without `infinities`, only NaNs count. The session stays as it was.
    """
    if not isinstance(session, Session):
        reason = f"first_non_finite() takes a Session first, not {session!r}"
        raise InvalidArgumentError(here(reason))
    token = _hunt.set(hunt := _Hunt(infinities))
    try:
        ends = trial(session, fetches, feeds, _every_float, timeout)
    except _FoundError:
        return hunt.culprit
    finally:
        _hunt.reset(token)
    return next((hunt.infinite[x] for x in ends if x in hunt.infinite), None)
