"""Branches, loops, functions and calls to the host, with the state that passes through them.

The state is the status word, each variable's value, and what has happened since the host last heard
from the program: how much work, and whether a write. Rules read and replace its entries, and need
not know where they are.
"""

from collections.abc import Callable, Hashable, Sequence

import attrs

from graphdsl.host.context import Cancellation
from graphdsl.ir.reference import Runner
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import STATUS, Block, Builder, Check, Value, function_type
from graphdsl.lower.target import Target

HOST_CALL = "graphdsl.host"
"""The custom call that the runtime replaces by a callback."""

_WORK = TensorType(dtypes.float32, ())
_WROTE = TensorType(dtypes.int32, ())
_BOOL = TensorType(dtypes.bool_, ())
_TURNS_BETWEEN_POLLS = 100_000  # of a loop that does next to nothing
_TURNS_ON_A_MESH = 100  # where any turn may wait for a collective


@attrs.frozen
class HostCall:
    """Python that a program calls. It is given a report, then `operands`; it gives whether all is
    still well, then `results`. See `on_the_wire`.

    The report is -1 after a failure. Otherwise it is the run's number, which is even, plus 1 if a
    variable has been written since the last call. Each further operand would cost a microsecond.
    """

    function: Runner
    operands: Sequence[TensorType | int]
    """A number is for a value that stays on the host: its position among the module's handles."""
    results: Sequence[TensorType]
    is_repeated: bool = False
    """Whether its first result is one of FAILED, WELL and AGAIN, on which it is called again.

    XLA ends the process if the other CPU devices of a mesh wait a minute for the one that calls.
    """

    @property
    def flag(self) -> TensorType:
        return TensorType(dtypes.int32, ()) if self.is_repeated else _BOOL


FAILED, WELL, AGAIN = range(3)


def on_the_wire(type_: TensorType) -> TensorType:
    """JAX would narrow a 64-bit value in a callback, so it crosses as pairs of words."""
    return TensorType(dtypes.uint32, [*type_.shape, 2]) if type_.dtype.bits == 64 else type_


def _is_handle(x: Value) -> bool:
    """A handle to a variable or to something on the host is no value in the text."""
    return x.dtype.kind == "opaque"


def _nothing(operands: Sequence[Array], run: Cancellation) -> Sequence[Array]:
    """Every call to the host starts by asking whether the run should stop."""
    return ()


@attrs.frozen
class _Function:
    name: str
    results: Sequence[TensorType]
    changed: Sequence[int]  # positions in the state that it is given
    extras: Sequence[Value]
    cost: int


class ControlFlow(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.functions: list[str] = []
        self.host_calls: list[HostCall] = []
        self.run_number = Value("%run", TensorType(dtypes.int32, ()))
        self.switches: dict[Value, Callable[[], bool]] = {}
        self.extras: dict[Value, None] = {}
        """The arguments of `main` that the current function uses beside its operands."""
        self.cost = 0
        """A rough count of the arithmetic that has been written inside regions."""
        self._defined: dict[Hashable, _Function] = {}

    def _keys(self, operands: Sequence[Value]) -> list[Hashable]:
        handles = dict.fromkeys(x for x in operands if x.dtype.referent)
        own = [syntax.TOKEN] if self.target.has_feeds else []
        return [STATUS, *(own if self.target.standalone else [_WORK, _WROTE]), *handles]

    def _held(self, state: dict[Hashable, Value], key: Hashable) -> Value:
        return state.get(key) or self.constant(0, self._type_of(key))

    def _type_of(self, key: Hashable) -> TensorType:
        return key if isinstance(key, TensorType) else self.state[key].type

    def _passing(
        self,
        keys: Sequence[Hashable],
        types: Sequence[TensorType],
        build: Callable[[list[Value]], Sequence[Value]],
    ) -> Block:
        """A block that takes and gives the state's entries after its own values."""
        outer = self.state

        def inside(*arguments: Value) -> list[Value]:
            self.state = outer | dict(zip(keys, arguments[len(types) :], strict=True))
            return [*build(list(arguments[: len(types)])), *(self.state[key] for key in keys)]

        try:
            return self.block([*types, *map(self._type_of, keys)], inside)
        finally:
            self.state = outer

    def branch(self, pred: Value, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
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
            block.results += [self._held(state, key) for key in changed]
        results = self.with_blocks("if", [pred], [x.type for x in blocks[0].results], blocks)
        self.state.update(zip(changed, results[count:], strict=True))
        return results[:count]

    def loop(
        self,
        start: Sequence[Value],
        step: Callable[[list[Value]], Sequence[Value]],
        operands: Sequence[Value],
        turns: int | None = None,
        test: Callable[[list[Value]], Value] = lambda values: values[0],
    ) -> list[Value]:
        """Repeats `step` on some values, until `test` fails or the first has counted to `turns`.

        A failure ends it. One that may be long is two loops: the outer asks the host now and then
        whether the run was cancelled, and the inner has no callback, which keeps it fast.
        """
        keys, types = self._keys(operands), [x.type for x in start]
        budget, cost_before = self.target.work_between_polls, self.cost
        cost, counts_work = 0, False
        most_turns = _TURNS_ON_A_MESH if self.target.mesh else _TURNS_BETWEEN_POLLS

        def turn(values: list[Value]) -> Sequence[Value]:
            nonlocal cost, counts_work
            work, results = self.state.get(_WORK), step(values)
            cost = self.cost - cost_before + budget // most_turns
            counts_work = work is not None and (turns is None or self.state[_WORK] is not work)
            if counts_work:
                self.state[_WORK] = self.map("add", self.state[_WORK], min(cost, budget))
            return results

        body = self._passing(keys, types, turn)
        ends = zip(keys, body.arguments[len(types) :], body.results[len(types) :], strict=True)
        changed = {key for key, before, after in ends if before is not after}
        polls = counts_work or (not self.target.standalone and (turns or 0) * cost > budget)
        self.cost = cost_before + (0 if polls else (turns or 0) * cost)

        def repeat(
            values: Sequence[Value], block: Block, end: Value | int | None, changes: set[Hashable]
        ) -> list[Value]:
            is_inner = polls and block is body
            may_fail = STATUS in changes or (STATUS in self.state and not is_inner)

            def goes_on(now: list[Value]) -> list[Value]:
                go = test(now) if end is None else self.compare("LT", now[0], end)
                go = self.map("and", go, self.all_is_well()) if may_fail else go
                if is_inner and counts_work:
                    go = self.map("and", go, self.compare("LT", self.state[_WORK], budget))
                return [go]

            check = self._passing(keys, types, goes_on)
            del check.results[1:]
            given = [*values, *(self._held(self.state, key) for key in keys)]
            results = self.with_blocks("while", given, [x.type for x in given], [check, block])
            after = zip(keys, results[len(types) :], strict=True)
            self.state.update(entry for entry in after if entry[0] in changes)
            return results[: len(types)]

        def stretch(values: list[Value]) -> list[Value]:
            if counts_work or turns is None:
                results = repeat(values, body, turns, changed)
                self.branch(self.compare("GE", self.state[_WORK], budget), self._poll, list)
                return results
            left = self.map("subtract", self.like(turns, values[0]), values[0])
            end = self.map("add", values[0], self.map("minimum", left, budget // cost + 1))
            results = repeat(values, body, end, changed)
            self._poll()
            return results

        if not polls:
            return repeat(start, body, turns, changed)
        return repeat(
            start, self._passing(keys, types, stretch), turns, {STATUS, _WORK, _WROTE, *changed}
        )

    def can_fail(self, build: Callable[[Sequence[Value]], Value], given: Sequence[Value]) -> bool:
        """Whether what `build` writes has a check. Nothing of it is kept."""
        before = dict(self.state), list(self.checks), list(self.functions), dict(self._defined)
        self.block([x.type for x in given], lambda *values: [build(values)])
        has_check = self.state.get(STATUS) is not before[0].get(STATUS)
        self.state, self.checks, self.functions, self._defined = before
        return has_check

    def _poll(self) -> list[Value]:
        self.state[_WORK] = self.constant(0, _WORK)
        return self.on_host(_nothing, [], [])

    def on_host(
        self,
        function: Runner,
        operands: Sequence[Value],
        types: Sequence[TensorType],
    ) -> list[Value]:
        """Calls Python, unless something has failed. The status word keeps the calls in order."""
        crossing = [int(x.name) if _is_handle(x) else x.type for x in operands]
        is_repeated = self.target.mesh is not None and not self.target.is_tpu
        self.host_calls.append(call := HostCall(function, crossing, types, is_repeated))
        self.extras[self.run_number] = None
        sent = [self._bits(x, on_the_wire(x.type)) for x in operands if not _is_handle(x)]
        number = len(self.host_calls) - 1
        properties = f'call_target_name = "{HOST_CALL}", backend_config = "{number}"'
        properties += ", has_side_effect = true"
        report = self.map("add", self.run_number, self._held(self.state, _WROTE))
        given = [self.select(self.map("not", self.all_is_well()), -1, report), *sent]
        self.state[_WROTE] = self.constant(0, _WROTE)
        made = [call.flag, *map(on_the_wire, types)]

        def called(*before: Value) -> list[Value]:
            answers = self.generic("custom_call", [self.whole(x) for x in given], made, properties)
            if self.target.mesh:  # or the call itself would be asked to run on every device
                answers = self.generic("optimization_barrier", answers, made, "")
            return list(map(self.whole, answers))

        if is_repeated:
            start = [self.constant(AGAIN, call.flag), *map(self.zeros, made[1:])]
            test = self.block(made, lambda flag, *rest: [self.compare("EQ", flag, AGAIN)])
            flag, *results = self.with_blocks(
                "while", start, made, [test, self.block(made, called)]
            )
            well = self.compare("EQ", flag, WELL)
        else:
            well, *results = called()
        self.fail(self.map("not", well), Check(None))
        return [self._bits(x, type_) for x, type_ in zip(results, types, strict=True)]

    def switch(self, is_on: Callable[[], bool]) -> Value:
        """A bool that the host gives as the program starts."""
        value = Value(f"%switch{len(self.switches)}", _BOOL)
        self.switches[value], self.extras[value] = is_on, None
        return value

    def wrote(self) -> None:
        if not self.target.standalone:
            self.state[_WROTE] = self.constant(1, _WROTE)

    def _bits(self, x: Value, type_: TensorType) -> Value:
        return x if x.type is type_ else self.call("bitcast_convert", [x], type_)

    def function(
        self,
        key: Hashable,
        name: str,
        operands: Sequence[Value],
        build: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Calls a function, which is written once for each `key` and operand types."""
        keys, tensors = self._keys(operands), [x for x in operands if not _is_handle(x)]
        pattern = (
            key,
            *(x if _is_handle(x) and not x.dtype.referent else x.type for x in operands),
        )
        if (found := self._defined.get(pattern)) is None:

            def inside(arguments: list[Value]) -> Sequence[Value]:
                own = iter(arguments)
                return build([x if _is_handle(x) else next(own) for x in operands])

            outer, cost, self.extras = self.extras, self.cost, {}
            try:
                body = self._passing(keys, [x.type for x in tensors], inside)
                found = self._defined[pattern] = self._define(
                    name, body, len(keys), self.cost - cost
                )
            finally:
                self.extras, self.cost = outer, cost
        self.extras.update(dict.fromkeys(found.extras))
        self.cost += found.cost
        given = [*tensors, *(self._held(self.state, each) for each in keys), *found.extras]
        results = [self.fresh(type_) for type_ in found.results]
        call = f"func.call {found.name}({', '.join(x.name for x in given)})"
        self.statement(results, f"{call} : {function_type(given, found.results)}")
        count = len(results) - len(found.changed)
        self.state.update((keys[i], x) for i, x in zip(found.changed, results[count:], strict=True))
        return results[:count]

    def _define(self, name: str, body: Block, entries: int, cost: int) -> _Function:
        given, count = body.arguments[len(body.arguments) - entries :], len(body.results) - entries
        changed = [i for i, x in enumerate(body.results[count:]) if x is not given[i]]
        results = [*body.results[:count], *(body.results[count + i] for i in changed)]
        symbol = f"@{syntax.string(f'{name}.{len(self._defined)}')}"
        whole = Block([*body.arguments, *self.extras], body.lines, results)
        self.functions += whole.as_function(f"private {symbol}")
        return _Function(symbol, [x.type for x in results], changed, list(self.extras), cost)
