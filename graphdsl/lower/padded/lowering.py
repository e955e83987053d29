"""PaddedLowering, in which a size that varies is a scalar beside a padded axis."""

from collections.abc import Callable, Sequence

import attrs

from graphdsl.errors import GraphError, InvalidArgumentError, UnimplementedError
from graphdsl.host.kernels import Runner
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import AsSize
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block, Bodies, declared_symbols, walk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import limits, solver
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    Size,
    Truth,
    equal,
    from_poly,
    max_size,
    name_of,
    symbols_in,
    to_poly,
)
from graphdsl.ir.types.sizes.solver import Clause
from graphdsl.lower import syntax
from graphdsl.lower.bounds import lowest
from graphdsl.lower.custom.fragments import RuleUse
from graphdsl.lower.effects import State
from graphdsl.lower.lowering import is_static
from graphdsl.lower.padded.checks import check
from graphdsl.lower.padded.forms import PaddedForms
from graphdsl.lower.padded.passage import PaddedPassage
from graphdsl.lower.padded.sizes import VaryingSizes
from graphdsl.lower.padded.storage import NoPaddedFormError, room, stored, stored_type
from graphdsl.lower.passage import Passage
from graphdsl.lower.symbolic.inputs import Inputs
from graphdsl.lower.symbolic.lowering import SymbolicLowering
from graphdsl.lower.target import Target
from graphdsl.lower.values import Value


@attrs.frozen
class _Entry:
    """The checks with which a region starts, since the host too checks shapes before any op."""

    names: frozenset[str]
    """The sizes that have values by then."""
    needs: dict[Clause, tuple[tuple[Operation, Signature], Condition, str]] = attrs.Factory(dict)


class PaddedLowering(SymbolicLowering):
    """Lowers ops at symbolic types in which every name is one of `VaryingSizes`."""

    def __init__(self, target: Target, specialiser: Specialiser, bodies: Bodies) -> None:
        super().__init__(target, Inputs({}, {}))
        self.specialiser, self._varying = specialiser, VaryingSizes(self)
        self.forms = PaddedForms(self, self._varying.scalar)
        self._entries: list[_Entry] = []

    def main(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Gives the results with their padding, and then one vector of all their true sizes.

        It raises NoPaddedFormError for any obstacle, since the host knows best if that is an error.
        """
        results = walk(block, self._given(block, arguments), self.visit)
        sizes = [size for x in results for size in x.shape]
        return [*map(stored, results), self.sizes(sizes, dtypes.int32)]

    def _given(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        """Gives the names their values, and returns the arguments at their true types."""
        for operation in block.operations:
            names = operation.spec.symbols | declared_symbols(operation.inputs)
            self._meanings |= {k: n for k, n in self.specialiser.sizes.values.items() if k in names}
        return arguments

    def visit(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        is_outermost = not self._depth
        try:
            return super().visit(operation, operands)
        except (
            InvalidArgumentError,
            UnimplementedError,
            ZeroDivisionError,
            NoPaddedFormError,
        ) as error:
            if not is_outermost:
                raise
            reason = error.diagnostics[0].headline if isinstance(error, GraphError) else str(error)
            reason = reason.removeprefix(f"{operation.name}: ")
            raise NoPaddedFormError(f"at {operation.name}, {reason}") from error

    def is_known(self, size: Size) -> bool:
        return symbols_in(size) <= self._known

    def new_size(self, value: Value, high: int, low: int = 0) -> Dim:
        size = self._varying.new(value, high, low)
        self._known |= symbols_in(size)
        return size

    def ends(self, size: Size) -> tuple[int, int]:
        """The least and the greatest value of a size that a region decides."""
        low, high = limits.ends_without(
            to_poly(size), lambda name: name not in self._known and name not in self._meanings
        )
        if high is None:
            raise NoPaddedFormError(f"the size {size} has no bound")
        least, most = (self._size(from_poly(end)) for end in (low or limits.ZERO, high))
        return lowest(least), max(room(most), 0)

    def passage(self, types: Sequence[TensorType], most: Size | None = None) -> Passage:
        return PaddedPassage(self, types, most)

    def _declared(self, x: Output, value: Value) -> Value:
        stored_type(value.type)  # which refuses a size that is unknown or too large
        for size, own in zip(x.shape, value.shape, strict=True):
            if name := name_of(own):
                self._varying.labels.setdefault(name, str(size))
        return super()._declared(x, value)

    def _shortened(self, name: str, size: Size) -> Size:
        return self.new_size(self.size(size), room(size))

    def by_kernel(self, operands: Sequence[Value]) -> Sequence[Value]:
        signature = self.current[1]
        if signature.spec.regions:  # it is the host's only because it decides a size
            return self._apply(signature, operands)
        if signature.spec.is_a(AsSize):
            return [self._as_size(operands[0], signature.spec.attrs["max"])]
        return super().by_kernel(operands)

    def on_host(
        self, function: Runner, operands: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        signature = self.current[1]
        if not (signature.spec.regions or is_static(signature)):  # a loop only polls
            raise NoPaddedFormError("the host would be given padding")
        return super().on_host(function, operands, types)

    def without_user_rule(self, use: RuleUse, operands: Sequence[Value]) -> Sequence[Value]:
        raise NoPaddedFormError("a user's rule would be given padding")

    def _as_size(self, x: Value, most: Size | None) -> Value:
        """AsSize, which only a padded program can do without the host."""
        if most is None:
            raise NoPaddedFormError("a size that a tensor gives has no bound")
        reason = "a size cannot be {}, but the data make it {{}}".format
        self.fail_where(self.compare("LT", x, 0), x, reason("negative"))
        is_above = self.compare("GT", self.convert(x, dtypes.uint64), max_size(most, 0))
        self.fail_where(is_above, x, reason(f"above {most}"))
        value = self.select(is_above, 0, self.convert(x, dtypes.int64))
        return self.zeros(TensorType(dtypes.bool_, [self.new_size(value, room(most)), 0]))

    def fail_where(self, bad: Value, values: Value | None, reason: str) -> None:
        operation, signature = place = self.current
        if not is_static(signature):  # so that the error has the names of the graph
            self.current = operation, operation.signature
        super().fail_where(bad, values, self._varying.labelled(reason))
        self.current = place

    def check_here(self, fact: Truth, reason: str) -> None:
        """Checks a fact at this point of the program."""
        check(self, self._varying, self.current, fact, reason)

    def _is_required(self, clause: Clause) -> bool:
        return any(clause in entry.needs for entry in self._entries)

    def _require(self, operation: Operation, fact: Truth, reason: str) -> None:
        if fact is False:
            raise NoPaddedFormError(f"{operation.name} is not valid: {reason}")
        if not isinstance(fact, Condition) or self._is_required(fact.clause):
            return
        if self._entries and solver.symbols_of((fact.clause,)) <= self._entries[-1].names:
            self._entries[-1].needs[fact.clause] = self.current, fact, reason
        else:
            self.check_here(fact, reason)

    def branch(self, pred: Value, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
        shapes: dict[int, Sequence[Size]] = {}

        def alike(build: Callable[[], Sequence[Value]]) -> Callable[[], Sequence[Value]]:
            """Equal sizes that are written differently may have different capacities."""
            return lambda: [
                self.conform(y, shapes.setdefault(i, y.shape)) for i, y in enumerate(build())
            ]

        return super().branch(pred, *map(alike, branches))

    def region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        return self.call_region(region, arguments, types)

    def call_region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Writes a region in place, since its types refer to sizes that are outside it."""
        place, meanings, own = (self.loc, self.current), self._meanings, region.own_size_names
        self._meanings = {name: size for name, size in meanings.items() if name not in own}
        given = self._checked(arguments, self._as_declared(region.parameters, arguments), region)
        self._depth += 1
        results = self._after_checks(lambda: walk(region.live, given, self.visit))
        self._depth -= 1
        (self.loc, self.current), self._meanings = place, meanings
        return self._checked(results, self._as_typed(types, results), region)

    def _checked(self, values: Sequence[Value], typed: list[Value], region: Region) -> list[Value]:
        """`typed`, after a check that its shapes are indeed those of `values`."""
        for x, y in zip(values, typed, strict=True):
            for own, size in zip(x.shape, y.shape, strict=True) if x.type is not y.type else ():
                reason = f"{region.name} has {x.type}, where {y.type} is needed"
                self.check_here(equal(own, size), reason)
        return typed

    def _after_checks(self, build: Callable[[], list[Value]]) -> list[Value]:
        """Writes what `build` does, and puts the checks that it turns out to need before it."""
        entry, status = _Entry(frozenset(self._known)), self.fresh(State.STATUS.value)
        before, start = self.state, len(self.lines)
        self.state = before | {State.STATUS: status}
        self._entries.append(entry)
        results = build()
        self._entries.pop()
        after, body, self.state = self.state, self.lines[start:], before
        del self.lines[start:]
        for at, fact, reason in entry.needs.values():
            check(self, self._varying, at, fact, reason)
        checked = self.read(State.STATUS).name
        self.statement([status], f"stablehlo.convert {checked} : {syntax.tensor(status.type)}")
        self.lines += body
        self.state.update(after)
        return results
