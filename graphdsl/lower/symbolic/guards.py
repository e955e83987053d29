"""Guard, which checks a block's requirements on sizes and keeps it well typed when they fail.

Refinement gives up with an error of MLIR's at the first op whose shapes do not fit, before it looks
at any assertion, and even in a branch that never runs. So a block does not compute with the actual
sizes as such. Where they break a requirement, it takes stand-in sizes that meet them all, and its
arguments are cut or padded to match. The failed check then speaks for itself. Where they hold, the
cuts are empty and the compiler drops them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, substituted, symbol, symbols_in
from graphdsl.ir.types.sizes.solver import Clause, Point, Verdict
from graphdsl.lower import syntax
from graphdsl.lower.control_flow import ControlFlow
from graphdsl.lower.effects import Check
from graphdsl.lower.symbolic.arithmetic import SizeArithmetic
from graphdsl.lower.symbolic.requirements import Need, example
from graphdsl.lower.values import Value, function_type

_SCALAR = TensorType(dtypes.int64, ())
_MOST_SHOWN = 4  # values in the message of an assertion


class Guard:
    """The requirements of `main`, or of a region that may not run, and the sizes inside it.

    `outside` has the actual sizes. `around` is the guard of the enclosing block, if there is one.
    """

    def __init__(
        self,
        b: ControlFlow,
        outside: SizeArithmetic,
        definitions: Mapping[str, Size],
        around: "Guard | None",
    ) -> None:
        self._b, self._outside, self._definitions, self.around = b, outside, definitions, around
        self.inside = SizeArithmetic(b, self._reserve, definitions)
        self.needs: dict[Clause, Need] = {}
        self.entry_needs: list[Need] = []
        """Checks on the arguments as they come, which resizing them makes true."""
        self.facts: list[Clause] = []
        """What is known of the actual sizes, and so must hold of the stand-ins too."""
        self._names: dict[str, Value] = {}

    def add(self, need: Need) -> None:
        """Adds a requirement, unless this block or one around it has checked the same."""
        if not any(need.clause in guard.needs for guard in self._outwards()):
            self.needs[need.clause] = need

    def _outwards(self) -> Iterator["Guard"]:
        guard: Guard | None = self
        while guard:
            yield guard
            guard = guard.around

    def _reserve(self, name: str) -> Value:
        """A name's value inside. It is defined later, once the requirements are known."""
        return self._names.setdefault(name, self._b.fresh(_SCALAR))

    def write(
        self,
        arguments: Sequence[Value],
        types: Sequence[TensorType],
        build: Callable[[list[Value]], list[Value]],
        is_asserted: bool,
    ) -> list[Value]:
        """Writes what `build` does with the arguments, which it is given as having `types`.

        A requirement that fails sets the status word. If `is_asserted`, it stops refinement too.
        The results have their actual sizes even then, but for 0 in place of a negative one.
        """
        b, before = self._b, self._b.state
        given = [
            x if x.type.is_static and x.type is type_ else _renamed(x, b.fresh(type_))
            for x, type_ in zip(arguments, types, strict=True)
        ]
        b.state, loc = dict(before), b.loc
        body = b.block([], lambda: build(given))
        after, b.state, b.loc = b.state, before, loc
        needs = [*self.entry_needs, *self.needs.values()]
        verdicts = [self._outside.holds(need.clause) for need in needs]
        results = [TensorType(y.dtype, map(self._actual, y.shape)) for y in body.results]

        def run() -> list[Value]:
            for x, inner in zip(arguments, given, strict=True):
                if x is not inner:
                    self._fit(x, self._outside, inner, self.inside, bool(needs))
            b.lines += body.lines
            b.state = after
            if not needs:
                return body.results
            return [
                y
                if y.type.is_static
                else _renamed(y, self._fit(y, self.inside, b.fresh(type_), self._outside, True))
                for y, type_ in zip(body.results, results, strict=True)
            ]

        def fail() -> None:
            for need, holds in zip(needs, verdicts, strict=True):
                b.fail(b.map("not", holds), Check(None, need.description, is_asserted))

        def instead() -> list[Value]:
            fail()
            return list(map(b.zeros, results))

        if not needs:
            made = run()
            self._define_names(None, {})
            return made
        point = self._stand_ins(needs)
        if point is None:
            return instead()
        with self._outside.writing():
            all_hold = functools.reduce(functools.partial(b.map, "and"), verdicts)
        if is_asserted:
            self._assert(needs, verdicts)
            made = run()
            fail()
        else:  # a loop must not run on stand-ins, nor an outfeed send them
            made = b.branch(all_hold, run, instead)
        self._define_names(all_hold, point)
        return made

    def _actual(self, size: Size) -> Size:
        """A result's size, or 0. The arguments of `main` may be outside their names' bounds."""
        unbounded = {} if self.around else {name: symbol(name) for name in symbols_in(size)}
        return max_size(substituted(size, unbounded), 0)

    def _stand_ins(self, needs: Sequence[Need]) -> Point | None:
        """Sizes that meet the requirements, or None for a region that no sizes let run."""
        # The types here may have been simplified by what outer ops require, so that must hold too.
        clauses = (each for guard in self._outwards() for each in (*guard.facts, *guard.needs))
        found = example(tuple(dict.fromkeys(clauses)), self._definitions)
        if not isinstance(found, Verdict):
            return found
        if found is Verdict.IMPOSSIBLE and self.around:
            return None
        outcome = "no sizes meet" if found is Verdict.IMPOSSIBLE else "no sizes were found to meet"
        first, *others = list(self.needs.values()) or needs
        notes = [*(need.description for need in others), "hint: give some of the sizes in dims"]
        reason = f"{outcome} all the requirements together: {first.reason}"
        raise InvalidArgumentError(
            [first.operation.location.diagnostic(first.operation.name, reason, notes)]
        )

    def _define_names(self, all_hold: Value | None, point: Point) -> None:
        b = self._b
        with self._outside.writing():
            for name, inner in self._names.items():
                value = self._outside.scalar(symbol(name))
                if all_hold:
                    value = b.select(all_hold, value, b.scalar(point.get(name, 1), dtypes.int64))
                _define(b, inner, "convert", [value])
            b.lines += self.inside.lines

    def _fit(
        self, x: Value, old: SizeArithmetic, y: Value, new: SizeArithmetic, may_differ: bool
    ) -> Value:
        """Defines `y` as `x` resized, where the two read their sizes from `old` and `new`."""
        b = self._b
        if not may_differ:
            return _define(b, y, "convert", [x])
        none = old.vector([0] * len(x.shape))
        more = b.map("subtract", new.vector(y.shape), old.vector(x.shape))
        return _define(b, y, "dynamic_pad", [x, b.scalar(0, x.dtype), none, more, none])

    def _assert(self, needs: Sequence[Need], verdicts: Sequence[Value]) -> None:
        """Writes an assertion for each requirement. Only the first that is false fails."""
        b = self._b
        has_failed = b.scalar(False, dtypes.bool_)
        for need, holds in zip(needs, verdicts, strict=True):
            shown = list(need.shown.items())[:_MOST_SHOWN]
            values = ", ".join(f"{_plain(label)} is {{{i}}}" for i, (label, _) in enumerate(shown))
            message = f"{_plain(f'{need.operation.location}: {need.description}')}; here {values}"
            operands = [
                b.map("or", holds, has_failed),
                *(self._outside.scalar(n) for _, n in shown),
            ]
            b.statement(
                [],
                f"stablehlo.custom_call @shape_assertion({', '.join(x.name for x in operands)}) "
                f"{{api_version = 2 : i32, error_message = {syntax.string(message)}, "
                f"has_side_effect = true}} : {function_type(operands, [])}",
            )
            has_failed = b.map("or", has_failed, b.compare("EQ", holds, False))


def _plain(text: str) -> str:
    """Text without braces, which an assertion's message would take for a place to fill."""
    return text.replace("{", "(").replace("}", ")")


def _renamed(x: Value, like: Value) -> Value:
    """What is known of `x`, under the name and the type of another value."""
    return attrs.evolve(x, name=like.name, type=like.type)


def _define(b: ControlFlow, result: Value, op: str, operands: Sequence[Value]) -> Value:
    names = ", ".join(x.name for x in operands)
    b.statement([result], f"stablehlo.{op} {names} : {function_type(operands, [result.type])}")
    return result
