"""Finds a traced pattern in a graph, from its result backwards."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from graphdsl.array.casts import Cast
from graphdsl.array.logic import Where
from graphdsl.array.sizes import Require
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Parameter, Source
from graphdsl.ir.types.conversion import as_parts, compact
from graphdsl.ir.types.dtypes import INEXACT, Array
from graphdsl.passes.patterns import Trace

_SIX_DIGITS, _TEN_DIGITS = 1e-6, 1e-10  # people write sqrt(2 / pi) as 0.797885 or 0.7978845608

_Pair: TypeAlias = tuple[Output, Output, bool]
"""A tensor of the pattern, one of the graph, and whether a number may be broadcast there."""


@attrs.define(eq=False)
class Match:
    """What the pattern's parameters and ops stand for. One op of it may stand for several."""

    tensors: dict[Output, Output]
    pairs: dict[tuple[Operation, Operation], None] = attrs.field(factory=dict)

    @property
    def operations(self) -> dict[Operation, None]:
        return dict.fromkeys(found for _, found in self.pairs)


@attrs.frozen
class Miss:
    """A place where a match broke down, after so many ops had matched."""

    depth: int
    wanted: Output
    found: Output
    bound: Output | None


@attrs.frozen
class Matcher:
    """`current` gives the tensor that now stands for an input. A list of `misses` is added to."""

    current: Callable[[Output], Output]
    misses: list[Miss] | None = None

    def outlines(self, trace: Trace, x: Output) -> Iterator[Match]:
        """Each way in which the ops behind `x` have the trace's structure."""
        return self._matches(trace, x, Match({}), None)

    def exact(self, trace: Trace, x: Output, tensors: list[Output], is_close: bool) -> Match | None:
        """A way in which they are the trace's very ops. With `is_close`, numbers may be rounded."""
        start = Match(dict(zip(trace.parameters, tensors, strict=True)))
        return next(self._matches(trace, x, start, is_close), None)

    def _matches(
        self, trace: Trace, root: Output, start: Match, is_close: bool | None
    ) -> Iterator[Match]:
        """`is_close` is None for an outline. Each choice is put aside, to be taken up later."""
        choices: list[tuple[list[_Pair], Match]] = [([(trace.result, root, False)], start)]
        while choices:
            pending, match = choices.pop()
            while pending:
                wanted, x, may_broadcast = pending.pop()
                model, op = wanted.op, x.op
                spec, found = model.signature.spec, op.signature.spec
                if spec.op_class is Parameter:
                    if match.tensors.setdefault(wanted, x) is x:
                        continue
                    break
                if found.op_class is Require and spec.op_class is not Require and x is not root:
                    match.pairs[op, op] = None
                    pending.append((wanted, self.current(op.inputs[0]), may_broadcast))
                    continue
                if is_close is None and spec.op_class is Cast and x is not root:
                    # Whether a function casts depends on the dtypes, which an outline made up.
                    choices.append(([*pending, (model.inputs[0], x, False)], _copy(match)))
                if not (_is_like(wanted, x) and _is_same(model, op, may_broadcast, is_close)):
                    break
                if (model, op) in match.pairs:
                    continue
                match.pairs[model, op] = None
                broadcasts = is_close is not None and _broadcasts(wanted, x)
                inputs = list(map(self.current, op.inputs))
                pairs = [(a, b, broadcasts) for a, b in zip(model.inputs, inputs, strict=True)]
                if spec.op_class.IS_COMMUTATIVE and inputs[0] is not inputs[1]:
                    (a, first, _), (b, second, _) = pairs
                    swapped = [(b, first, broadcasts), (a, second, broadcasts)]
                    choices.append((pending + swapped, _copy(match)))
                pending += pairs[::-1]
            else:
                yield match
                continue
            if self.misses is not None:
                self.misses.append(Miss(len(match.pairs), wanted, x, match.tensors.get(wanted)))


def _copy(match: Match) -> Match:
    return Match(match.tensors.copy(), match.pairs.copy())


def _is_like(wanted: Output, x: Output) -> bool:
    """Whether they come from ops of one kind. All that have no inputs are of one kind."""
    model, op = wanted.op, x.op
    if not model.inputs:
        return not op.inputs and not op.is_a(Source) and op.spec.effects == "none"
    spec, found = model.signature.spec, op.signature.spec
    is_same_op = spec.op_class is found.op_class and spec.arity == found.arity
    return is_same_op and wanted.index == x.index


def _broadcasts(wanted: Output, x: Output) -> bool:
    """Whether a filled constant among the operands of `x` does no more than a scalar would."""
    return (x.op.op_class.IS_ELEMENTWISE or x.op.is_a(Where)) and wanted.shape == x.shape


def _is_same(model: Operation, op: Operation, may_broadcast: bool, is_close: bool | None) -> bool:
    if is_close is None or model.signature.spec is op.signature.spec:
        return True
    if model.op_class is not op.op_class or op.spec.effects != "none":
        return False
    if op.is_a(Const):
        wanted, found = model.attrs["value"], op.attrs["value"]
        fits = wanted.shape == found.shape or (may_broadcast and not wanted.ndim)
        return fits and wanted.dtype == found.dtype and _same_elements(wanted, op, is_close)
    return all(_same_value(_plain(model, name), _plain(op, name)) for name in op.attrs)


def _same_elements(wanted: Array, constant: Operation, is_close: bool) -> bool:
    found, dtype = compact(constant.attrs["value"]), constant.outputs[0].dtype
    if dtype not in INEXACT:
        return bool(np.all(wanted == found))
    a, b = (as_parts(each).astype(np.float64) for each in (wanted, found))
    if is_close:
        tolerance = _TEN_DIGITS if dtype.needs_x64 else _SIX_DIGITS
        return np.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True)
    is_equal = (a == b) & (np.signbit(a) == np.signbit(b))
    return bool(np.all(is_equal | (np.isnan(a) & np.isnan(b))))


def _plain(operation: Operation, name: str) -> Any:
    """An attribute, with any axes counted from the front."""
    value = operation.attrs[name]
    rank = name in ("axis", "axes") and operation.op_class.wrap(operation).rank_of_axes()
    if not rank or value is None:
        return value
    return tuple(axis % rank for axis in value) if isinstance(value, tuple) else value % rank


def _same_value(a: Any, b: Any) -> bool:
    if isinstance(a, slice) and isinstance(b, slice):
        a, b = (a.start, a.stop, a.step), (b.start, b.stop, b.step)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    return repr(a) == repr(b) if isinstance(a, float | complex) else bool(a == b)
