"""StableHLO's branches, loops and functions, with the program's state passed through them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import attrs

from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.lower import syntax
from graphdsl.lower.effects import BOOL, Effects, HostHandle, News, State, StateKey
from graphdsl.lower.target import Target
from graphdsl.lower.values import TextBlock, Value, function_type

_ITERATIONS_BETWEEN_POLLS = 100_000  # of a loop that does next to nothing
_ITERATIONS_ON_A_MESH = 100  # where any iteration may wait for a collective

Step: TypeAlias = Callable[[list[Value]], Sequence[Value]]


@attrs.frozen
class _Function:
    name: str
    results: Sequence[TensorType]
    changed: Sequence[int]  # positions in the state that it is given
    extras: Sequence[Value]
    cost: int


@attrs.define
class _Loop:
    """A loop that is being written. Its last three fields are known once its body has been."""

    keys: Sequence[StateKey]
    types: Sequence[TensorType]
    iterations: int | None
    test: Callable[[list[Value]], Value]
    can_be_left: bool
    cost: int = 0
    """The arithmetic in one iteration."""
    counts_work: bool = False
    """Whether it adds up its work as it runs, since how much that is cannot be known before."""
    changed: set[StateKey] = attrs.field(factory=set)


class ControlFlow(Effects):
    """A builder of nested blocks. Each takes the state that it needs, and gives back the new."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.functions: list[str] = []
        self.cost = 0
        """A rough count of the arithmetic that has been written inside regions."""
        self._defined: dict[Hashable, _Function] = {}
        self.has_waiting_loop = False
        """Whether the next loop is the program's only op, which the host can have it leave."""
        self.resumed: list[Value] = []
        """For such a loop, arguments of `main`: whether it was left before, and its values."""
        self.left: list[Value] = []
        """The same, as the program returns."""

    def _keys(self, operands: Sequence[Value]) -> list[StateKey]:
        """The entries that a block with these operands may change."""
        named = [State.STATUS, State.WORK, State.NEWS]
        if self.target.standalone:
            named = [State.STATUS, State.TOKEN] if self.target.has_token else [State.STATUS]
        return [*named, *dict.fromkeys(x for x in operands if x.dtype.referent)]

    def _with_state(
        self, keys: Sequence[StateKey], types: Sequence[TensorType], build: Step
    ) -> TextBlock:
        """A block that takes and gives the state's entries after its own values."""
        outer = self.state

        def inside(*arguments: Value) -> list[Value]:
            self.state = outer | dict(zip(keys, arguments[len(types) :], strict=True))
            return [*build(list(arguments[: len(types)])), *(self.state[key] for key in keys)]

        try:
            return self.block([*types, *map(self.type_of, keys)], inside)
        finally:
            self.state = outer

    def branch(self, pred: Value, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
        """Writes an `if`, and returns the results of the branch that runs."""
        before, blocks, states = self.state, [], []
        for build in branches:
            self.state = dict(before)
            blocks.append(self.block([], build))
            states.append(self.state)
        self.state, count = before, len(blocks[0].results)
        changed = list(
            dict.fromkeys(k for state in states for k in state if state[k] is not before.get(k))
        )
        for block, state in zip(blocks, states, strict=True):
            block.results += [self.read(key, state) for key in changed]
        results = self.with_blocks("if", [pred], [x.type for x in blocks[0].results], blocks)
        self.state.update(zip(changed, results[count:], strict=True))
        return results[:count]

    def loop(
        self,
        start: Sequence[Value],
        step: Step,
        operands: Sequence[Value],
        iterations: Size | None = None,
        test: Callable[[list[Value]], Value] = lambda values: values[0],
    ) -> list[Value]:
        """Repeats `step` on some values, until `test` fails or the first reaches `iterations`.

        A failed check ends it. A loop that may be long becomes two: the outer asks the host now and
        then whether the run was cancelled, and the inner has no callback, which keeps it fast.
        """
        if isinstance(iterations, Dim):
            end = self.like(iterations, start[0])
            return self.loop(start, step, operands, None, lambda xs: self.compare("LT", xs[0], end))
        can_be_left, self.has_waiting_loop = self.has_waiting_loop, False
        loop = _Loop(self._keys(operands), [x.type for x in start], iterations, test, can_be_left)
        if not can_be_left:
            return self._loop(loop, start, step)
        types = [BOOL, *loop.types]
        self.resumed = [Value(f"%resumed{i}", type_) for i, type_ in enumerate(types)]
        is_resumed, *earlier = self.resumed
        start = [self.select(is_resumed, *pair) for pair in zip(earlier, start, strict=True)]
        results = self._loop(loop, start, functools.partial(self._whole_turn, step))
        self.left = [self.constant(True, BOOL), *results]
        return results

    def _whole_turn(self, step: Step, values: list[Value]) -> Sequence[Value]:
        """A turn after which the loop is as it was before it, if the host has stopped it."""
        before = {key: x for key, x in self.state.items() if key in self.kept}
        results = step(values)
        news, is_well = self.read(State.NEWS), self.all_is_well()
        for key, old in before.items():
            if self.state[key] is not old:
                self.state[key] = self.select(self.has(news, News.UNDO), old, self.state[key])
        wrote = self.map("multiply", self.map("and", news, News.WROTE), News.TURN_WROTE)
        rest = self.map("and", news, ~int(News.WROTE | News.IS_FINAL))
        self.state[State.NEWS] = self.map("or", self.map("or", rest, wrote), News.TURNED)
        pairs = zip(results, values, strict=True)
        return [new if new is old else self.select(is_well, new, old) for new, old in pairs]

    def _loop(self, loop: _Loop, start: Sequence[Value], step: Step) -> list[Value]:
        iterations = loop.iterations
        keys, types, count, cost_before = loop.keys, loop.types, len(start), self.cost
        body = self._with_state(keys, types, functools.partial(self._iteration, loop, step))
        ends = zip(keys, body.arguments[count:], body.results[count:], strict=True)
        loop.changed = {key for key, before, after in ends if before is not after}
        total = (iterations or 0) * loop.cost
        is_long = not self.target.standalone and total > self.target.work_between_polls
        if not (loop.counts_work or is_long):
            self.cost = cost_before + total
            return self._while(loop, start, body, iterations, loop.changed)
        self.cost = cost_before
        outer = self._with_state(keys, types, functools.partial(self._until_poll, loop, body))
        changed = {State.STATUS, State.WORK, State.NEWS, *loop.changed}
        return self._while(loop, start, outer, iterations, changed)

    def _iteration(self, loop: _Loop, step: Step, values: list[Value]) -> Sequence[Value]:
        budget, cost_before = self.target.work_between_polls, self.cost
        work, results = self.state.get(State.WORK), step(values)
        most = _ITERATIONS_ON_A_MESH if self.target.mesh else _ITERATIONS_BETWEEN_POLLS
        loop.cost = self.cost - cost_before + budget // most
        if work is not None and (loop.iterations is None or self.state[State.WORK] is not work):
            loop.counts_work = True
            self.state[State.WORK] = self.map("add", self.state[State.WORK], min(loop.cost, budget))
        return results

    def _until_poll(self, loop: _Loop, body: TextBlock, values: list[Value]) -> list[Value]:
        """The body of the outer loop: the inner loop, and then a poll."""
        budget = self.target.work_between_polls
        if loop.counts_work or loop.iterations is None:
            results = self._while(loop, values, body, loop.iterations, loop.changed, is_inner=True)
            self.branch(self.compare("GE", self.state[State.WORK], budget), self.poll, lambda: [])
            return results
        left = self.map("subtract", self.like(loop.iterations, values[0]), values[0])
        end = self.map("add", values[0], self.map("minimum", left, budget // loop.cost + 1))
        results = self._while(loop, values, body, end, loop.changed, is_inner=True)
        self.poll()
        return results

    def _while(
        self,
        loop: _Loop,
        values: Sequence[Value],
        body: TextBlock,
        end: Value | int | None,
        changed: set[StateKey],
        is_inner: bool = False,
    ) -> list[Value]:
        """Writes one `while`, which goes on until the first value is `end`, or else by the test."""
        may_fail = State.STATUS in changed or (self.may_have_failed and not is_inner)

        def goes_on(now: list[Value]) -> list[Value]:
            go = loop.test(now) if end is None else self.compare("LT", now[0], end)
            go = self.map("and", go, self.all_is_well()) if may_fail else go
            if loop.can_be_left:
                go = self.map(
                    "and", go, self.map("not", self.has(self.state[State.NEWS], News.LEAVE))
                )
            if is_inner and loop.counts_work:
                budget = self.target.work_between_polls
                go = self.map("and", go, self.compare("LT", self.state[State.WORK], budget))
            return [go]

        condition = self._with_state(loop.keys, loop.types, goes_on)
        del condition.results[1:]
        given = [*values, *map(self.read, loop.keys)]
        results = self.with_blocks("while", given, [x.type for x in given], [condition, body])
        after = zip(loop.keys, results[len(values) :], strict=True)
        self.state.update((key, x) for key, x in after if key in changed)
        return results[: len(values)]

    def can_fail(self, build: Callable[[Sequence[Value]], Value], given: Sequence[Value]) -> bool:
        """Whether what `build` writes has a check. Nothing of it is kept."""
        before = dict(self.state), list(self.checks), list(self.functions), dict(self._defined)
        self.block([x.type for x in given], lambda *values: [build(values)])
        has_check = self.state.get(State.STATUS) is not before[0].get(State.STATUS)
        self.state, self.checks, self.functions, self._defined = before
        return has_check

    def function(
        self, key: Hashable, name: str, operands: Sequence[Value], build: Step
    ) -> list[Value]:
        """Calls a function, which is written once for each `key` and operand types."""
        keys, tensors = self._keys(operands), [x for x in operands if not x.dtype.is_opaque]
        pattern = (
            key,
            *(x if isinstance(x, HostHandle) else (x.type, x in self.kept) for x in operands),
        )
        if (found := self._defined.get(pattern)) is None:

            def inside(arguments: list[Value]) -> Sequence[Value]:
                own = iter(arguments)
                return build([x if x.dtype.is_opaque else next(own) for x in operands])

            outer, cost, self.extras = self.extras, self.cost, {}
            try:
                body = self._with_state(keys, [x.type for x in tensors], inside)
                found = self._defined[pattern] = self._define(
                    name, body, len(keys), self.cost - cost
                )
            finally:
                self.extras, self.cost = outer, cost
        self.extras.update(dict.fromkeys(found.extras))
        self.cost += found.cost
        given = [*tensors, *map(self.read, keys), *found.extras]
        results = [self.fresh(type_) for type_ in found.results]
        call = f"func.call {found.name}({', '.join(x.name for x in given)})"
        self.statement(results, f"{call} : {function_type(given, found.results)}")
        count = len(results) - len(found.changed)
        self.state.update((keys[i], x) for i, x in zip(found.changed, results[count:], strict=True))
        return results[:count]

    def _define(self, name: str, body: TextBlock, entries: int, cost: int) -> _Function:
        given, count = body.arguments[len(body.arguments) - entries :], len(body.results) - entries
        changed = [i for i, x in enumerate(body.results[count:]) if x is not given[i]]
        results = [*body.results[:count], *(body.results[count + i] for i in changed)]
        symbol = f"@{syntax.string(f'{name}.{len(self._defined)}')}"
        whole = TextBlock([*body.arguments, *self.extras], body.lines, results)
        self.functions += whole.as_function(f"private {symbol}")
        return _Function(symbol, [x.type for x in results], changed, list(self.extras), cost)
