"""Random graphs that give a pass something to do: repeats, inverses, plain constants and state."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from hypothesis import strategies as st

from graphdsl import ops as o
from graphdsl.array.families import Binary
from graphdsl.control.cond import cond
from graphdsl.control.function import function
from graphdsl.errors import GraphError
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op, registry
from graphdsl.ir.scope import current_scope
from graphdsl.ir.traversal import needed, sinks
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, NUMBER, Array, DType, Family
from graphdsl.ir.types.sizes.dims import Size, symbols_in
from graphdsl.random.distributions import uniform
from graphdsl.testing import outcomes
from graphdsl.testing.case import Case
from graphdsl.testing.idioms import COMMON, IDIOMS, OPPOSITES
from graphdsl.testing.random_graphs import Grower
from graphdsl.variables import Variable, variable

_MOST_STEPS = 10
_MOST_ELEMENTS = 1000  # in a result that is used again

_ACCESSES: list[type[Op]] = [o.ReadVariable, o.Assign, o.AssignAdd]


def pass_cases(ops: Sequence[type[Op]] | None = None) -> st.SearchStrategy[Case]:
    """Cases of the given ops, or else mostly of the common ones."""
    for op_class in ops or ():
        is_op = isinstance(op_class, type) and issubclass(op_class, Op)
        if not (is_op and (op_class.defines("sample") or op_class in _ACCESSES)):
            raise misuse(f"{op_class!r} is not an op class with a sample() method")
    # Hypothesis would draw many small and alike graphs, and the kit has a shrinker of its own.
    return st.integers(0, 2**64 - 1).map(lambda seed: _Builder(seed, ops).build())


class _Builder(Grower):
    """A Grower that draws from a seed, and does not avoid ops that magnify rounding."""

    def __init__(self, seed: int, ops: Sequence[type[Op]] | None) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self._random = random.Random(seed)
        self._weights = dict.fromkeys(ops, 1) if ops else COMMON
        self._is_narrowed = bool(ops)
        self._idioms = [idiom for used, idiom in IDIOMS if used <= self._weights.keys()]
        self._made: list[Operation] = []
        self._variables: list[Variable] = []
        self._shown: set[Operation] = set()
        self._evaluated: set[Operation] = set()

    def integer(self, low: int, high: int) -> int:
        return self._random.randint(low, high)

    def flag(self) -> bool:
        return self._chance(0.5)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def dtype(self, family: Family) -> DType:
        is_usual = dtypes.float32 in family and self.flag()
        return dtypes.float32 if is_usual else super().dtype(family)

    def build(self) -> Case:
        for _ in range(self.integer(2, _MOST_STEPS)):
            scope = self.graph.scope
            if self._made and self._chance(0.12):
                scope = scope.with_control_dependencies([self.choice(self._made)])
            with scope:
                self._made.append(self._step())
            if not self._catch_up():
                break
        ends = set(sinks(self.graph))
        # An op that no output needs is left now and then, but never a write.
        wanted = [
            op
            for op in self._made
            if op is self._made[-1]
            or op in self._shown
            or self._chance(0.1 if op not in ends else 1 if op.writes_variable else 0.9)
        ]
        live = set(needed(wanted, ()))
        wanted += [op for op in self._made if op.writes_variable and op not in live]
        return attrs.evolve(self.case([x for op in wanted for x in op.outputs]), expected={})

    def _catch_up(self) -> bool:
        """Works out the values of the new ops. Returns False if a run fails at one of them."""
        operations = self.graph.operations
        for op in operations:
            if op in self._evaluated or all(x in self.values for x in op.outputs):
                continue
            self._evaluated.add(op)
            is_plain = op.spec.effects == "none" and not op.spec.regions
            if is_plain and all(x in self.values for x in op.inputs):
                self.evaluate(op)
            elif not op.is_a(o.Variable, o.RandomKey):
                writes = [each for each in operations if each.writes_variable]
                try:
                    with outcomes.session_of(self.graph) as session:
                        results, _ = session.run([op.outputs, writes], self.feeds)
                except GraphError:
                    return False
                self.record(op, list(map(outcomes.as_array, results)))
        for op in operations:  # or an idiom's numbers would become the operands of later samples
            if op.is_a(o.Const) and op.exact is not None:
                self.values.pop(op.outputs[0], None)
        return True

    def _step(self) -> Operation:
        last = self._made[-1] if self._made else None
        if last and self._chance(0.3 if last.writes_variable else 0.12):
            twin = last if self.flag() else self.choice(self._made)
            if not twin.is_a(o.Placeholder):
                return self._repeat(twin)
        is_after_write = last is not None and last.writes_variable
        if self._idioms and not is_after_write and self._chance(0.3 if last else 0.6):
            return self._idiom()
        if last and self._chance(0.35):  # the opposite of the last op, or the same again
            pairs = (pair for pair in OPPOSITES if last.op_class in pair)
            others = [op for pair in pairs for op in pair if op is not last.op_class]
            op_class = self.choice([*others, *others, last.op_class])
            if op_class in self._weights:
                return self._use(op_class)
        if not self._is_narrowed and self._chance(0.1):
            return self._use(self.choice(_sampled()))
        return self._use(self._random.choices(*zip(*self._weights.items(), strict=True))[0])

    def _idiom(self) -> Operation:
        # Only on an input of its own does an expression meet every special value.
        x = self._operand(FLOAT) if self._chance(0.4) else self._input(self.dtype(FLOAT))
        made = self.choice(self._idioms)(x, lambda: self._input(x.dtype, self._within(x)))
        if self.flag():  # later ops may hide what it gives
            self._shown.add(made.op)
        return made.op

    def _repeat(self, twin: Operation) -> Operation:
        """An equal op, or one that is equal but for the order of its operands."""
        swaps = twin.is_a(o.Add, o.Subtract, o.Multiply, o.Divide) and self._chance(0.3)
        return current_scope().apply(twin.spec, twin.inputs[:: -1 if swaps else 1])

    def _use(self, op_class: type[Op]) -> Operation:
        if op_class in _ACCESSES:
            return self._access(op_class, self._variable()).op
        if op_class in COMMON and issubclass(op_class, Binary):
            only_floats = dtypes.int32 not in op_class.ACCEPTS or op_class is o.Pow  # 1 ** -1 fails
            x = self._operand(FLOAT if only_floats else NUMBER)
            operands = [x, self._partner(x)][:: self.choice([1, 1, 1, -1])]
            return current_scope().add(op_class(*operands))
        special: dict[type[Op], Callable[[], Operation]] = {
            o.Assert: self._assertion, o.Cast: self._cast, o.Transpose: self._transpose,
            o.RandomUniform: lambda: uniform(self._operand(NUMBER).shape).op,
            o.Cond: self._branch, o.Call: self._call,
        }  # fmt: skip
        if op_class in special and self._chance(0.7):
            return special[op_class]()
        return current_scope().add(op_class.sample(self))

    def _operand(self, family: Family, min_rank: int = 0) -> Output:
        """Mostly the newest result that fits. A new input tends to have a few axes."""
        fitting = [
            x
            for op in self._made
            for x in op.outputs
            if x.dtype in family
            and (x.rank or 0) >= min_rank
            and x.rank is not None
            and self.values[x].size <= _MOST_ELEMENTS
        ]
        if fitting and self._chance(0.85):
            return fitting[-1] if self._chance(0.7) else self.choice(fitting)
        shape = self.shape(max(min_rank, self.choice([0, 1, 1, 2])), 3)
        return self.tensor(self.dtype(family), shape)

    def _partner(self, x: Output) -> Output:
        """A second operand: `x` itself, one that `x` was made from, a plain constant, or any."""
        shape = self.values[x].shape
        behind = [y for y in x.op.inputs if y.dtype is x.dtype and x.op.op_class.IS_ELEMENTWISE]
        if behind and self._chance(0.4):
            return self.choice(behind)
        if self._chance(0.2):
            return x
        if self.flag():
            return self._constant(x.dtype, shape if x.shape.is_static and self.flag() else ())
        return self._input(x.dtype, self.broadcastable(x.shape))

    def _within(self, x: Output) -> Sequence[Size]:
        """A shape that broadcasts to that of `x`, and is mostly the same."""
        return tuple(x.shape) if self._chance(0.7) else self.broadcastable(x.shape, grow=False)

    def _input(self, dtype: DType, shape: Sequence[Size] | None = None) -> Output:
        sizes = self.shape(self.choice([0, 1, 1, 2]), 3) if shape is None else shape
        value = self.array(dtype, list(map(self.value_of, sizes)))
        if any(symbols_in(size) - self.dims.keys() for size in sizes):
            sizes = value.shape  # data decides a size, so no feed can have it
        return self.placeholder(value, sizes)

    def _constant(self, dtype: DType, shape: Sequence[int] = ()) -> Output:
        plain: list[float] = [0, 0, 0, 1, 1, 1, 2, *[-1] * (dtype.kind != "uint")]
        number = self.choice([*plain, 0.5, -0.0] if dtype in FLOAT else plain)
        value: Array = np.full(shape, number, dtype.dtype)
        return self.evaluate(o.Const.create(self.graph.scope, value).op)[0]

    def _assertion(self) -> Operation:
        """A check that holds on the case's own feeds, and not on NaN."""
        x = self._operand(FLOAT)
        holds = x < 1000 if np.all(self.values[x] < 1000) else ~(x < -np.inf)
        return o.Assert.create(current_scope(), holds).op

    def _cast(self) -> Operation:
        x = self._operand(NUMBER)
        is_back = x.op.is_a(o.Cast) and self.flag()
        dtype = x.op.inputs[0].dtype if is_back else self.choice([x.dtype, *NUMBER.members])
        return o.Cast.create(current_scope(), x, dtype).op

    def _transpose(self) -> Operation:
        x = self._operand(NUMBER, min_rank=2)
        return o.Transpose.create(current_scope(), x, self.permutation(len(x.shape))).op

    def _variable(self) -> Variable:
        if not self._variables or self._chance(0.1):
            shape = [self.integer(1, 3) for _ in range(self.integer(0, 2))]
            initial = self.array(self.dtype(NUMBER), shape, within=(-4, 4))
            self._variables.append(variable(initial, "v"))
        return self.choice(self._variables)

    def _access(self, op_class: type[Op], v: Variable, update: Output | None = None) -> Output:
        if op_class is o.ReadVariable:
            return v.read()
        update = self.tensor(v.dtype, v.shape) if update is None else update
        return v.assign(update) if op_class is o.Assign else v.assign_add(update)

    def _body(self) -> tuple[Output, Callable[[Output], Output]]:
        """A tensor, and a function of it for a region: arithmetic, or a use of a variable."""
        if not self._is_narrowed and self._chance(0.4):
            v, access = self._variable(), self.choice(_ACCESSES)
            return self.tensor(v.dtype, v.shape), functools.partial(self._access, access, v)
        x = self._operand(NUMBER)
        bodies: list[Callable[[Any], Output]] = [
            lambda y: y + 0, lambda y: y * 1, lambda y: y - y, lambda y: (y + x) * (y + x),
        ]  # fmt: skip
        return x, self.choice(bodies)

    def _branch(self) -> Operation:
        x, body = self._body()
        result: Output = cond(self.tensor(dtypes.bool_, ()), lambda: body(x), lambda: -x)
        return result.op

    def _call(self) -> Operation:
        x, body = self._body()
        return function(lambda y: body(y))(x).op


def _sampled() -> list[type[Op]]:
    found = (op for op in registry.values() if op.is_builtin() and op.defines("sample"))
    return sorted(found, key=lambda op: op.OP_NAME)
