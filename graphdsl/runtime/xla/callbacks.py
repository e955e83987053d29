"""The host's side of the calls that a running program makes."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

import attrs
import numpy as np

from graphdsl.errors import CancelledError
from graphdsl.host.context import RunContext
from graphdsl.host.signals import is_main_thread
from graphdsl.ir.locations import attributed_to, caller, here
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.effects import REPORTED, HostCall, News, on_the_wire
from graphdsl.runtime.transactions import Transaction

T = TypeVar("T")

_LONGEST_CALL = 5.0  # seconds, for one that can be repeated
# As plain integers, since arithmetic on a flag takes a microsecond.
_WROTE, _IS_FINAL = int(News.WROTE), int(News.IS_FINAL)
_TURNED, _TURN_WROTE = int(News.TURNED), int(News.TURN_WROTE)
_WELL, _LEAVE = np.array(0, np.int32), np.array(News.LEAVE, np.int32)
_numbers = itertools.count(0, REPORTED + 1)
_executions: dict[int, "Execution"] = {}


class StoppedError(CancelledError):
    """A host call failed. The process that made the call raises its error instead."""


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls a function on a new thread. A pool would refuse once the main thread has ended."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=work, name="graphdsl", daemon=True).start()
    except RuntimeError:  # Python is exiting
        work()
    return outcome


def _callers_context() -> contextvars.Context:
    """A context in which an error on another thread points to the user's call."""
    with attributed_to(caller()):
        return contextvars.copy_context()


def _result(outcome: Future[T]) -> T:
    try:
        while not wait([outcome], 0.1).done:
            pass  # a signal that another thread took does not end the wait
        return outcome.result()
    finally:
        del outcome  # its exception leads back to this frame, and the cycle would hold the session


@attrs.define(eq=False)
class Execution:
    """One execution of a program that has host calls. The program knows it by a number."""

    run: RunContext
    handles: Sequence[Array]
    calls: Sequence[HostCall]
    context: contextvars.Context = attrs.field(factory=_callers_context)
    error: BaseException | None = None
    pending: Future[Sequence[Array]] | None = None
    """The answer to a call that is being repeated."""
    loop: Transaction | None = None
    """The run's transaction, if the program is a loop that can be asked to return between turns."""

    def execute(self, work: Callable[[Array], T], worker: Executor) -> T:
        """Calls `work` with the execution's number.

        XLA may block its caller until the end, so the main thread hands over to `worker`, and
        stays free to see Ctrl-C.
        """
        number = next(_numbers) % 2**31
        _executions[number] = self
        try:
            if is_main_thread():
                results = _result(self._submitted(worker, lambda: work(np.array(number, np.int32))))
            else:
                results = work(np.array(number, np.int32))
        except StoppedError:
            if not self.error:
                raise
        finally:
            del _executions[number]
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None  # its traceback leads back here
        return results

    def hear(self, news: int) -> None:
        """Enters in the run's ledger what the program has done since it last called."""
        ledger = self.run.ledger
        assert ledger
        if news & _TURNED:
            ledger.next_turn(bool(news & _TURN_WROTE))
        if news & _IS_FINAL:
            ledger.seal()
        elif news & _WROTE:
            ledger.acted()

    def _submitted(self, worker: Executor, work: Callable[[], T]) -> Future[T]:
        try:
            return worker.submit(self.context.copy().run, work)
        except RuntimeError:  # it has been shut down
            raise CancelledError(here("the session was closed during this run")) from None


def callback_for(call: HostCall) -> Callable[..., Sequence[Array]]:
    """The callback for a host call. It never raises, which would lose the program's variables."""
    wired = [on_the_wire(type_) for type_ in call.results]
    as_they_are, site = wired == list(call.results), id(call)
    crosses_as_is = all(not isinstance(t, int) and t is on_the_wire(t) for t in call.operands)

    def respond(execution: Execution, news: int, given: Sequence[Any]) -> Sequence[Array]:
        run, loop = execution.run, execution.loop
        if news and run.ledger:
            execution.hear(news)
        run.check(site)
        if not crosses_as_is:
            sent = iter(given)
            given = [
                execution.handles[t] if isinstance(t, int) else _viewed(np.asarray(next(sent)), t)
                for t in call.operands
            ]
        results = call.function(given, run)
        answer = _LEAVE if loop and loop.should_pause() else _WELL
        return (answer, *results) if as_they_are else (answer, *map(_viewed, results, wired))

    def without_results(news: News) -> Sequence[Array]:
        return (np.array(news, np.int32), *map(zeros_of, wired))

    def answer(report: Any, *given: Any) -> Sequence[Array]:
        if (number := int(report)) < 0:
            return without_results(News.FAILED)
        execution = _executions[number & ~REPORTED]
        try:  # XLA chooses the thread
            return execution.context.run(respond, execution, number & REPORTED, given)
        except BaseException as error:
            execution.error, ledger = error, execution.run.ledger
            undoes = ledger and ledger.undoes(error)
            return without_results(News.FAILED | News.UNDO if undoes else News.FAILED)

    def answer_soon(report: Any, *given: Any) -> Sequence[Array]:
        if int(report) < 0:
            return without_results(News.FAILED)
        execution = _executions[int(report) & ~REPORTED]
        outcome = execution.pending or in_background(answer, *map(np.array, (report, *given)))
        execution.pending = None if wait([outcome], _LONGEST_CALL).done else outcome
        return without_results(News.AGAIN) if execution.pending else outcome.result()

    return answer_soon if call.is_repeated else answer


def answer_poll(report: int, number: int) -> int:
    """The news for a host call that has no operands or results, and so no callback of JAX's."""
    if report < 0:
        return News.FAILED
    return int(callback_for(_executions[report & ~REPORTED].calls[number])(report)[0])


def zeros_of(type_: TensorType) -> Array:
    return np.zeros(tuple(map(int, type_.shape)), type_.dtype.dtype)


def _viewed(array: Array, type_: TensorType) -> Array:
    return array.ravel().view(type_.dtype.dtype).reshape(tuple(map(int, type_.shape)))
