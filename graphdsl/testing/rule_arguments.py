"""Searches for the operands and attributes on which a rule fires.

A pattern is arbitrary code, so nothing says which it takes. The search guesses until the rule
fires, and then changes what worked, a little at a time, to reach other dtypes, ranks and sizes.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from graphdsl.array.sources import constant, placeholder
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const, SizeValue
from graphdsl.ir.operands import prepare
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.passes.edits import Edit
from graphdsl.passes.patterns import Slot, as_keyword, slot_of
from graphdsl.passes.rewriter import Rewriter
from graphdsl.passes.rule import Rule
from graphdsl.testing.arrays import make_array
from graphdsl.testing.draws import Drawer

_MOST_RANK = 5
_MOST_ELEMENTS = 5000
_TRIES, _MOST_TRIES = 400, 6000  # the second, for as long as the rule has not fired
_COMMON = (*[dtypes.float32] * 4, dtypes.int32, dtypes.bool_)
_ODD_SIZES = (0, 0, 1, 1, 2, 7, 8, 17, 64)
_NUMBERS = (0, 1, -1, 2, 3, 0.5, 0.1, 1e-3, 1e-5)


class Operand(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    is_constant: bool = False


@attrs.frozen(eq=False)
class Arguments:
    """What to call a pattern with."""

    operands: Sequence[Operand]
    values: Mapping[str, Any]

    @property
    def kind(self) -> tuple[DType, int] | None:
        """The dtype and the rank of the first operand."""
        return next(((x.dtype, len(x.shape)) for x in self.operands), None)


class Dice(Drawer):
    """A Drawer that needs no Hypothesis. If it has an `operand`, that is the first it gives."""

    def __init__(self, rng: random.Random, operand: TensorType | None = None) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self.rng, self._operand = rng, operand

    def integer(self, low: int, high: int) -> int:
        return self.rng.randint(low, high)

    def flag(self) -> bool:
        return self.rng.random() < 0.5

    def tensor(self, dtype: Any, shape: Any = None, **options: Any) -> Output:
        given, self._operand = self._operand, None
        return super().tensor(dtype, shape if given is None else given.shape, **options)


class Search:
    def __init__(self, rule: Rule, rng: random.Random) -> None:
        self._rule, self._pattern, self._rng = rule, rule.traced, rng
        self.found: dict[tuple[DType, int] | None, list[Arguments]] = defaultdict(list)
        """Arguments on which the rule fires, by their kind."""
        self.built: Output | None = None
        """The result of the pattern on some arguments on which the rule did not fire."""
        self.numbers = _numbers_in(rule.pattern, rule.where)
        """Those that the rule's code has, which are likely sizes and values that matter to it."""
        self._nearest: tuple[float, list[Arguments]] = 0, []
        """The most ops that the pattern built before it failed, and arguments that got so far."""

    def run(self) -> None:
        rng, tries = self._rng, 0
        while tries < (_TRIES if self.found else _MOST_TRIES):
            tries += 1
            if self.found and rng.random() < 0.7:
                self._try(self._changed(rng.choice(rng.choice(list(self.found.values())))))
            elif not self.found and self._nearest[1] and rng.random() < 0.7:
                self._try(self._with_other_operand(rng.choice(self._nearest[1][-20:])))
            elif self._try(self._guessed()) and len(self.found) == 1:
                tries = min(tries, _TRIES // 4)
        by_rank = {kind[1]: some for kind, some in self.found.items() if kind}
        for rank, some in by_rank.items():
            for dtype in DATA.members:
                for each in rng.sample(some, min(len(some), 2)):
                    if len(self.found.get((dtype, rank), ())) < 2:
                        self._try(_retyped(each, dtype))

    def _try(self, arguments: Arguments | None) -> bool:
        if arguments is None or any(
            math.prod(x.shape) > _MOST_ELEMENTS for x in arguments.operands
        ):
            return False
        graph = Graph()
        try:
            with graph:
                tensors = (
                    constant(make_array(x.dtype, x.shape, "counting", 0, (1, 2)))
                    if x.is_constant
                    else placeholder(x.dtype, x.shape)
                    for x in arguments.operands
                )
                result = self._rule.pattern(*tensors, **arguments.values).as_output()
        except Exception:  # a pattern may refuse operands with an error of any kind
            self._note_miss(sum(1 for op in graph.operations if op.inputs), arguments)
            return False
        if any(isinstance(x.size, int) and x.size > 10 * _MOST_ELEMENTS for x in result.op.outputs):
            return False
        rewriter = Rewriter(Edit(graph, needed([result], ()), [result]))
        try:
            rules = [(self._rule, outline) for outline in self._pattern.outlines]
            fires = bool(rewriter.first(rules, result.op))
        except Exception:  # a fault of the rule's, which the case will show
            fires = True
        if fires:
            self.found[arguments.kind].append(arguments)
        else:
            self.built = result
            self._note_miss(math.inf, arguments)
        return fires

    def _note_miss(self, progress: float, arguments: Arguments) -> None:
        if progress > self._nearest[0]:
            self._nearest = progress, []
        if progress == self._nearest[0]:
            self._nearest[1].append(arguments)

    def _with_other_operand(self, old: Arguments) -> Arguments | None:
        rng, operands = self._rng, list(old.operands)
        if operands:
            operands[rng.randrange(len(operands))] = self._beside(rng.choice(operands))
        return self._with_values(operands, old.values if rng.random() < 0.5 else {})

    def _guessed(self) -> Arguments | None:
        rng = self._rng
        dtype = rng.choice(_COMMON if rng.random() < 0.7 else DATA.members)
        rank = rng.choice([0, 1, 2, 2, 2, 3, 3, 4, _MOST_RANK])
        shape = rng.sample(range(2, 7), rank) if rng.random() < 0.6 else [rng.randint(1, 3)] * rank
        if (sizes := [n for n in self.numbers if type(n) is int and n > 1]) and rng.random() < 0.5:
            some = sizes[rng.randrange(len(sizes)) :][: rng.randint(1, 3)]
            some = some if rng.random() < 0.7 else [math.prod(some)]
            shape = [*(min(n, 2) for n in shape[len(some) :]), *some]
        first = Operand(dtype, tuple(shape), rng.random() < 0.1)
        count = len(self._pattern.tensors)
        operands = [first, *(self._beside(first) for _ in range(count - 1))][:count]
        if rng.random() < 0.3:
            rng.shuffle(operands)
        return self._with_values(operands, {})

    def _beside(self, x: Operand) -> Operand:
        """An operand that some op might take together with `x`."""
        rng, shape = self._rng, x.shape
        shapes = [
            *[shape] * 3,
            *[()] * 2,
            shape[-1:],
            shape[rng.randint(0, len(shape)) :],
            tuple(rng.choice([size, 1]) for size in shape),
            (*shape[:-2], *shape[-2:][::-1]),
            (*shape[:-2], *shape[-1:], rng.randint(1, 4)),
            (rng.randint(1, 4), *shape),
            (rng.randint(1, 4),),
        ]
        dtype = x.dtype if rng.random() < 0.8 else rng.choice([*_COMMON[-3:] * 4, *DATA.members])
        return Operand(dtype, rng.choice(shapes), rng.random() < 0.2)

    def _changed(self, old: Arguments) -> Arguments | None:
        rng, operands, values = self._rng, list(old.operands), dict(old.values)
        sizes = [size for x in operands for size in x.shape]
        was, size = rng.choice(sizes or [1]), rng.choice(_ODD_SIZES)
        rank = max((len(x.shape) for x in operands), default=0)
        axis = -rng.randint(1, max(rank, 1))
        reshapes: list[Callable[[tuple[int, ...]], tuple[int, ...]]] = [
            lambda shape: tuple(size if n == was else n for n in shape),
            lambda shape: tuple(n + (a == axis % len(shape)) for a, n in enumerate(shape)),
            lambda shape: (size % 5, *shape) if len(shape) == rank < _MOST_RANK else shape,
            lambda shape: shape[1:] if len(shape) == rank else shape,
        ]
        match rng.randrange(6) if operands else 0:
            case 0 if values:
                del values[rng.choice(list(values))]
            case 1:
                return _retyped(old, rng.choice(DATA.members))
            case 2:
                return self._with_other_operand(old)
            case _:
                reshape = rng.choice(reshapes)
                operands = [x._replace(shape=reshape(x.shape)) for x in operands]
                values = values if rng.random() < 0.5 else {}
        return self._with_values(operands, values)

    def _with_values(
        self, operands: Sequence[Operand], given: Mapping[str, Any]
    ) -> Arguments | None:
        """Draws the attributes that are not given, each for the operand that its op then has."""
        pattern, values = self._pattern, dict(given)
        types = [TensorType(x.dtype, x.shape) for x in operands]
        slots = pattern.outlines[0].slots
        for name in sorted(slots.keys() - given, key=lambda n: (slots[n].operation.position, n)):
            try:
                trace = pattern.trace(types, pattern.wildcards | values, is_outline=True)
                slot = slot_of(pattern.wildcards[name], trace) or slots[name]
                values[name] = self._value_for(
                    slot, [*(x.type for x in slot.operation.inputs), *types]
                )
            except Exception:  # from the pattern, or from a sample that wants another operand
                return None
        return Arguments(operands, values)

    def _value_for(self, slot: Slot, types: Sequence[TensorType]) -> Any:
        rng, op = self._rng, slot.operation
        type_ = types[0] if types else TensorType(dtypes.float32, ())
        shape = tuple(map(int, type_.shape))
        if op.is_a(Const, SizeValue) or type(op.attrs[slot.field]) is float:
            return rng.choice([*_NUMBERS, *shape[-1:] * 3, *shape, math.prod(shape)])
        if op.op_class.defines("sample") and rng.random() < 0.6:
            g = Dice(rng, type_)
            spec, inputs = prepare(g.graph.scope, op.op_class.sample(g))
            return slot.read(g.graph.scope.apply(spec.with_sizes(g.value_of), inputs))
        return as_keyword(rng.choice(list(_likely_attributes(shape, type_.dtype, rng))))


def _numbers_in(*functions: Any) -> list[float]:
    """The numbers that are written in some functions."""
    found: list[Any] = [getattr(each, "__code__", None) for each in functions]
    for each in found:
        found += each if isinstance(each, tuple | frozenset) else getattr(each, "co_consts", ())
    return [each for each in found if type(each) in (int, float)]


def _likely_attributes(shape: tuple[int, ...], dtype: DType, rng: random.Random) -> Iterator[Any]:
    """Values that suit an operand of this type, and which an op's `sample` may seldom draw."""
    rank = len(shape)
    yield from [
        -1,
        -1,
        0,
        rng.randint(-rank, rank),
        rng.randint(0, 5),
        dtype,
        rng.choice(DATA.members),
    ]
    yield from [tuple(range(rank)), tuple(rng.sample(range(rank), rank))]
    yield from [shape, shape[::-1], (-1,), (-1, *shape[-1:]), (1, *shape)]
    yield from [(...,), tuple(slice(rng.choice([0, None]), rng.choice([n, None])) for n in shape)]


def _retyped(arguments: Arguments, dtype: DType) -> Arguments:
    """The arguments with `dtype` in the place of the first operand's."""
    old = arguments.operands[0].dtype
    operands = [x._replace(dtype=dtype) if x.dtype is old else x for x in arguments.operands]
    return Arguments(operands, arguments.values)
