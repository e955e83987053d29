"""The state that a program threads through its statements, its checks, and its calls to the host.

A device program never aborts. A check that fails sets the status word, after which writes and calls
do nothing and loops end. The caller reads that word when the program returns.
"""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from graphdsl.errors import Diagnostic
from graphdsl.host.kernels import Runner
from graphdsl.ir.check import diagnostics
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Builder
from graphdsl.lower.spans import Span
from graphdsl.lower.target import Target
from graphdsl.lower.values import Value

HOST_CALL = "graphdsl.host"
"""The custom call that the runtime replaces by a callback."""

BOOL = TensorType(dtypes.bool_, ())


class State(enum.Enum):
    """The entries of a program's state beside its variables. Each value is the entry's type."""

    STATUS = TensorType(dtypes.int64, (2,))
    """The number of the first check that failed, or 0, and the value at fault."""
    WORK = TensorType(dtypes.float32, ())
    """How much arithmetic loops have done since the host was last asked whether to stop."""
    NEWS = TensorType(dtypes.int32, ())
    """What the program has to tell the host and has been told by it, as bits of `News`."""
    TOKEN = syntax.TOKEN
    """What orders the infeeds and outfeeds of an exported module."""


class News(enum.IntFlag):
    """The first four go from a program to the host with each call, and the others come back."""

    WROTE = 1
    """The current turn has written a variable."""
    IS_FINAL = 2
    """It has written one in place, and so cannot be undone."""
    TURNED = 4
    """Since the last call, the loop that can be left has ended a turn."""
    TURN_WROTE = 8
    """One of those turns wrote a variable."""
    FAILED = 16
    UNDO = 32
    """With FAILED: the variables go back to what they were at the start of the turn."""
    LEAVE = 64
    """The program is to return at the end of this turn."""
    AGAIN = 128
    """The host has no answer yet, and is to be called again."""


REPORTED = int(News.WROTE | News.IS_FINAL | News.TURNED | News.TURN_WROTE)
"""The bits of `News` that go to the host."""
NEWS = State.NEWS.value

StateKey: TypeAlias = State | Value
"""One of the named entries, or the handle of a variable."""


@attrs.define(eq=False)
class HostHandle(Value):
    """Stands for something that stays on the host, such as an iterator. It is not in the text."""

    position: int = attrs.field(kw_only=True)
    """Its place among the handles that the module is run with."""


@attrs.frozen
class Check:
    """Something that can fail while a program runs."""

    problem: Callable[[Array], Iterable[Diagnostic]] | None
    """Explains a status word. It is None if no session has to, as for a host call."""
    description: str = ""
    """How an exported module lists it."""
    is_asserted: bool = False
    """Whether sizes that fail it are refused when the module is refined, before it can run."""


@attrs.frozen
class HostCall:
    """A call from a program to Python.

    The program sends a report and then `operands`. Python returns its news, and then `results`.
    The report is one int32, since each operand costs a microsecond: it is -1 after a failed check,
    and otherwise the execution's number, whose four low bits are free, plus the program's news.
    """

    function: Runner
    operands: Sequence[TensorType | int]
    """A number is for a value that stays on the host: its position among the module's handles."""
    results: Sequence[TensorType]
    is_repeated: bool = False
    """Whether it may answer AGAIN.

    XLA ends the process if the other CPU devices of a mesh wait a minute for the one that calls.
    """


def on_the_wire(type_: TensorType) -> TensorType:
    """JAX would narrow a 64-bit value in a callback, so it crosses as pairs of words."""
    if type_.dtype is dtypes.complex128:
        return TensorType(dtypes.uint32, [*type_.shape, 2, 2])
    return TensorType(dtypes.uint32, [*type_.shape, 2]) if type_.dtype.needs_x64 else type_


class Effects(Builder):
    """A builder with state. Rules read and replace its entries, wherever in a program they are."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.state: dict[StateKey, Value] = {}
        """A named entry is absent for as long as it is sure to be zero."""
        self.checks: list[Check] = []
        self.lets_bools_out = False
        """Whether an exported module gives a bool that a failed check cannot spoil."""
        self.current: tuple[Operation, Signature]
        """The user's op that is being lowered, which a failed check names."""
        self.host_calls: list[HostCall] = []
        self.run_number = Value("%run", TensorType(dtypes.int32, ()))
        self.switches: dict[Value, Callable[[], bool]] = {}
        self.kept: set[Value] = set()
        """The handles of the variables whose old values are kept, in case the step is undone."""
        self.extras: dict[Value, None] = {}
        """The arguments of `main` that the current function uses beside its operands."""

    def start_token(self) -> None:
        if self.target.has_token:
            self.state[State.TOKEN] = self.generic("after_all", [], [syntax.TOKEN], "")[0]

    def type_of(self, key: StateKey) -> TensorType:
        return key.value if isinstance(key, State) else self.state[key].type

    def read(self, key: StateKey, state: Mapping[StateKey, Value] | None = None) -> Value:
        """An entry of the current state or of another, which is zero if it is absent."""
        found = (self.state if state is None else state).get(key)
        return found or self.constant(0, self.type_of(key))

    @property
    def may_have_failed(self) -> bool:
        return State.STATUS in self.state

    def fail_where(self, bad: Value, values: Value | None, reason: str) -> None:
        """Sets the status word if any of `bad` is true and no earlier check has failed.

        With `values`, `{}` in `reason` stands for the largest of them that is bad.
        """
        if bad.type.is_empty:
            return
        axes = range(len(bad.shape))
        worst, current = None, self.current
        if values is not None and not self.target.standalone:
            lowest = dtypes.limits(values.dtype)[0]
            masked = self.select(bad, values, self.constant(lowest, values.type))
            worst = self.convert(self.reduce("maximum", masked, lowest, axes), dtypes.int64)

        def problem(status: Array) -> list[Diagnostic]:
            text = reason.format(status.astype(values.dtype.dtype)[1]) if values else reason
            return [diagnostics.of_values(*current, text)]

        description = f"{current[0].name}: {reason.format('?') if values else reason}"
        self.fail(self.reduce("or", bad, False, axes), Check(problem, description), worst)

    def fail(self, bad: Value, check: Check, value: Value | None = None) -> None:
        """Sets the status word if the scalar `bad` is true and no earlier check has failed."""
        self.checks.append(check)
        number = self.constant(len(self.checks), TensorType(dtypes.int64, (1,)))
        failed = self.concatenate([number, self.reshape(value, (1,)) if value else number], 0)
        status = self.select(bad, failed, self.constant(0, State.STATUS.value))
        if self.may_have_failed:
            status = self.select(self.all_is_well(), status, self.state[State.STATUS])
        self.state[State.STATUS] = status

    def all_is_well(self) -> Value:
        """A scalar that is true until a check fails."""
        if not self.may_have_failed:
            return self.scalar(True, dtypes.bool_)
        return self.compare(
            "EQ", self.reshape(self.slice(self.state[State.STATUS], [range(1)]), ()), 0
        )

    def poll(self) -> list[Value]:
        """Asks the host whether the run should stop, which every call to it does first."""
        self._set(State.WORK, 0)
        return self.on_host(lambda operands, run: (), [], [])

    def on_host(
        self,
        function: Runner,
        operands: Sequence[Value],
        types: Sequence[TensorType],
    ) -> list[Value]:
        """Calls Python, unless something has failed. The status word keeps the calls in order."""
        crossing = [x.position if isinstance(x, HostHandle) else x.type for x in operands]
        is_repeated = self.target.mesh is not None and not self.target.is_tpu
        self.host_calls.append(HostCall(function, crossing, types, is_repeated))
        self.extras[self.run_number] = None
        sent = [
            self._bits(x, on_the_wire(x.type)) for x in operands if not isinstance(x, HostHandle)
        ]
        number = len(self.host_calls) - 1
        properties = f'call_target_name = "{HOST_CALL}", backend_config = "{number}"'
        properties += ", has_side_effect = true"
        news = self.read(State.NEWS)
        report = self.map("add", self.run_number, self.map("and", news, REPORTED))
        given = [self.select(self.map("not", self.all_is_well()), -1, report), *sent]
        made = [NEWS, *map(on_the_wire, types)]

        def called(*before: Value) -> list[Value]:
            answers = self.generic("custom_call", [self.whole(x) for x in given], made, properties)
            if self.target.mesh:  # or the call itself would be asked to run on every device
                answers = self.generic("optimization_barrier", answers, made, "")
            return list(map(self.whole, answers))

        if is_repeated:
            start = [self.constant(News.AGAIN, NEWS), *map(self.zeros, made[1:])]
            test = self.block(made, lambda answer, *rest: [self.has(answer, News.AGAIN)])
            answer, *results = self.with_blocks(
                "while", start, made, [test, self.block(made, called)]
            )
        else:
            answer, *results = called()
        untold = self.map("and", news, ~int(News.TURNED | News.TURN_WROTE))
        self.state[State.NEWS] = self.map("or", untold, answer)
        self.fail(self.has(answer, News.FAILED), Check(None))
        return [self._bits(x, type_) for x, type_ in zip(results, types, strict=True)]

    def switch(self, is_on: Callable[[], bool]) -> Value:
        """A bool that the host gives as the program starts."""
        value = Value(f"%switch{len(self.switches)}", BOOL)
        self.switches[value], self.extras[value] = is_on, None
        return value

    def tell_news(self) -> None:
        """Puts the program's last news into the status word, unless a check has failed."""
        news = self.reshape(self.convert(self.read(State.NEWS), dtypes.int64), (1,))
        well = self.concatenate([self.like(0, news), news], 0)
        self.state[State.STATUS] = self.select(self.all_is_well(), well, self.read(State.STATUS))

    def has(self, news: Value, bit: News) -> Value:
        return self.compare("NE", self.map("and", news, bit), 0)

    def wrote(self, handle: Value) -> None:
        """Notes a write to a variable, of which the next call tells the host."""
        if self.target.has_ledger:
            bits = News.WROTE if handle in self.kept else News.WROTE | News.IS_FINAL
            self.state[State.NEWS] = self.map("or", self.read(State.NEWS), bits)

    def _bits(self, x: Value, type_: TensorType) -> Value:
        """`x` as it crosses to the host, or back."""
        if x.dtype is dtypes.complex128:
            parts = [self.reshape(part, [*x.shape, 1]) for part in (self.real(x), self.imag(x))]
            x = self.concatenate(parts, len(x.shape))
        if type_.dtype is dtypes.complex128:
            pairs = self.regroup_bits(x, TensorType(dtypes.float64, [*type_.shape, 2]))
            whole = [Span.picked(slice(None), size) for size in type_.shape]
            parts = [self.slice(pairs, [*whole, range(at, at + 1)]) for at in (0, 1)]
            return self.complex(*(self.reshape(part, type_.shape) for part in parts))
        return x if x.type is type_ else self.regroup_bits(x, type_)

    def _set(self, key: State, number: int) -> None:
        self.state[key] = self.constant(number, key.value)
