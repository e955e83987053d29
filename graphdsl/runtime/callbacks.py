"""The host's side of the calls that a running program makes."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphdsl.errors import CancelledError
from graphdsl.ir.dtypes import Array
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.flow import HostCall, on_the_wire
from graphdsl.runtime.backend import Cancellation
from graphdsl.runtime.interrupts import Held

T = TypeVar("T")

_numbers = itertools.count()
_runs: dict[int, "Run"] = {}


@dataclass(eq=False)
class Run:
    """One execution of a program that has host calls."""

    cancellation: Cancellation
    held: Held
    error: BaseException | None = None

    def execute(self, work: Callable[[Array], T]) -> T:
        """Calls `work` with the run's number. It is on a thread, so that this one sees Ctrl-C."""
        number, outcome = next(_numbers) % 2**31, list[Any]()

        def attempt() -> None:
            try:
                outcome.append(work(np.array(number, np.int32)))
            except BaseException as error:
                self.error = self.error or error
            finally:
                del _runs[number]

        _runs[number] = self
        worker = threading.Thread(target=contextvars.copy_context().run, args=[attempt])
        worker.start()
        while worker.is_alive():
            worker.join(0.1)  # a signal that another thread took does not wake this one
        if self.error:
            raise self.error
        found: T = outcome[0]
        return found


def answering(call: HostCall) -> Callable[..., Sequence[Array]]:
    """The callback for a host call. It never raises, which would lose the program's variables."""
    wired = [on_the_wire(type_) for type_ in call.results]

    def answer(number: Any, is_well: Any, *given: Any) -> Sequence[Array]:
        run = _runs[int(number)]
        if is_well:
            try:
                if run.held.raised:
                    raise CancelledError("the run was interrupted")
                run.cancellation.check()
                pairs = zip(given, call.operands, strict=True)
                results = call.function([_viewed(np.array(x), type_) for x, type_ in pairs])
                return (np.True_, *map(_viewed, results, wired))  # type: ignore[arg-type]
            except BaseException as error:
                run.error = error
        return (
            np.array(False),
            *(np.zeros(tuple(map(int, t.shape)), t.dtype.dtype) for t in wired),
        )

    return answer


def _viewed(array: Array, type_: TensorType) -> Array:
    return array.ravel().view(type_.dtype.dtype).reshape(tuple(map(int, type_.shape)))
