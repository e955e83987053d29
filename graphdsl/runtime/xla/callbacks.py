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
from graphdsl.ir.locations import attributed_to, caller, here
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.effects import AGAIN, FAILED, WELL, HostCall, on_the_wire

T = TypeVar("T")

_LONGEST_CALL = 5.0  # seconds, for one that can be repeated
_numbers = itertools.count(0, 2)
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


@attrs.define(eq=False)
class Execution:
    """One execution of a program that has host calls. The program knows it by a number."""

    run: RunContext
    handles: Sequence[Array]
    context: contextvars.Context = attrs.field(factory=_callers_context)
    error: BaseException | None = None
    pending: Future[Sequence[Array]] | None = None
    """The answer to a call that is being repeated."""

    def execute(self, work: Callable[[Array], T], worker: Executor) -> T:
        """Calls `work` with the execution's number.

        XLA may block its caller until the end, so the main thread hands over to `worker`, and
        stays free to see Ctrl-C.
        """
        number = next(_numbers) % 2**31
        _executions[number] = self
        try:
            if threading.current_thread() is threading.main_thread():
                outcome = self._submitted(worker, lambda: work(np.array(number, np.int32)))
                while not wait([outcome], 0.1).done:
                    pass  # a signal that another thread took does not end the wait
                results = outcome.result()
            else:
                results = work(np.array(number, np.int32))
        except StoppedError:
            if not self.error:
                raise
        finally:
            del _executions[number]
        if self.error:
            raise self.error
        return results

    def _submitted(self, worker: Executor, work: Callable[[], T]) -> Future[T]:
        try:
            return worker.submit(self.context.copy().run, work)
        except RuntimeError:  # it has been shut down
            raise CancelledError(here("the session was closed during this run")) from None


def callback_for(call: HostCall) -> Callable[..., Sequence[Array]]:
    """The callback for a host call. It never raises, which would lose the program's variables."""
    wired = [on_the_wire(type_) for type_ in call.results]
    well = np.array(WELL, call.flag.dtype.dtype)
    as_they_are = wired == list(call.results)
    crosses_as_is = all(not isinstance(t, int) and t is on_the_wire(t) for t in call.operands)

    def respond(execution: Execution, given: Sequence[Any]) -> Sequence[Array]:
        execution.run.check()
        if not crosses_as_is:
            sent = iter(given)
            given = [
                execution.handles[t] if isinstance(t, int) else _viewed(np.asarray(next(sent)), t)
                for t in call.operands
            ]
        results = call.function(given, execution.run)
        return results if as_they_are else list(map(_viewed, results, wired))

    def without_results(flag: int) -> Sequence[Array]:
        zeros = (np.zeros(tuple(map(int, t.shape)), t.dtype.dtype) for t in wired)
        return (np.array(flag, call.flag.dtype.dtype), *zeros)

    def answer(report: Any, *given: Any) -> Sequence[Array]:
        if (number := int(report)) >= 0:
            execution = _executions[number & ~1]
            if number & 1:
                execution.run.undo_log.commit()
            try:
                return (
                    well,
                    *execution.context.run(respond, execution, given),
                )  # XLA chooses the thread
            except BaseException as error:
                execution.error = error
        return without_results(FAILED)

    def answer_soon(report: Any, *given: Any) -> Sequence[Array]:
        if int(report) < 0:
            return without_results(FAILED)
        execution = _executions[int(report) & ~1]
        outcome = execution.pending or in_background(answer, *map(np.array, (report, *given)))
        execution.pending = None if wait([outcome], _LONGEST_CALL).done else outcome
        return without_results(AGAIN) if execution.pending else outcome.result()

    return answer_soon if call.is_repeated else answer


def _viewed(array: Array, type_: TensorType) -> Array:
    return array.ravel().view(type_.dtype.dtype).reshape(tuple(map(int, type_.shape)))
