"""`backend="auto"`, which runs a segment with NumPy until XLA has compiled it on another thread."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from graphdsl.host.context import RunContext
from graphdsl.host.waits import POLL_SECONDS
from graphdsl.ir.locations import attributed_to, caller
from graphdsl.runtime.locks import exclusively
from graphdsl.variables import Cell


class Program(Protocol):
    """A segment at the shapes of some runs."""

    @property
    def device_lock(self) -> Cell | None:
        """What a run must hold, if anything."""

    def run(self, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]: ...


class Background:
    """Compiles in order, on a thread that lasts while there is work. It skips dropped programs."""

    def __init__(self) -> None:
        self._waiting: WeakKeyDictionary[Provisional, None] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._is_working = False

    def add(self, program: "Provisional") -> None:
        # If no thread can start, as when Python is exiting, the next program tries again.
        with self._lock, contextlib.suppress(RuntimeError):
            self._waiting[program] = None
            if not self._is_working:
                # Not a daemon, since XLA aborts if the process ends in the middle of a compile.
                threading.Thread(target=self._work, name="graphdsl compiler").start()
                self._is_working = True

    def _work(self) -> None:
        while program := self._next():
            program.compile()

    def _next(self) -> "Provisional | None":
        with self._lock:
            program = next(iter(self._waiting), None)
            if program and threading.main_thread().is_alive():
                del self._waiting[program]
                return program
            self._is_working = False
            return None

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()


class Provisional:
    """A program on the host, which gives way to the one that `compiled` returns."""

    device_lock = None

    def __init__(
        self, on_host: Program, compiled: Callable[[], Program], background: Background
    ) -> None:
        self._program, self._compiled, self._background = on_host, compiled, background
        self._is_compiled, self._lock = False, threading.Lock()
        self._caller, self._is_asked_for, self._has_failed = caller(), False, False

    def run(self, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        # A failed compile is repeated so that its error reaches a caller. A profile waits for one.
        if self._has_failed or run.stopwatch:
            while self._lock.locked():  # the other thread is compiling it
                run.check_now()
                time.sleep(POLL_SECONDS)
            self._compile_once()
        program = self._program
        if program.device_lock is not None:
            return exclusively([program.device_lock], run, program.run, inputs, run)
        results = program.run(inputs, run)
        if not self._is_asked_for:  # only now, since lowering would compete for Python's lock
            self._is_asked_for = True
            self._background.add(self)
        return results

    def compile(self) -> None:
        try:
            with attributed_to(self._caller):
                self._compile_once()
        except Exception:
            self._has_failed = True

    def _compile_once(self) -> None:
        with self._lock:  # two compiles would share one specialiser
            if not self._is_compiled:
                self._program = self._compiled()
                self._is_compiled, self._is_asked_for, self._has_failed = True, True, False
