"""Limits on the time and memory that a user's code may take on a large operand."""

import contextlib
import gc
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

MOST_SECONDS = 1.0
MOST_BYTES = 2**30

_STATUS = Path("/proc/self/statm")


class TooCostly(BaseException):
    """A use of an op is too large to try. A user's `except Exception` must not swallow this."""


@contextlib.contextmanager
def allowance() -> Iterator[None]:
    """Raises TooCostly if the block takes too long or asks for too much memory.

    The clock needs a Unix main thread, and the memory limit needs Linux. Neither stops one long
    call into compiled code, so callers also keep operands small and let them grow by steps.
    """
    try:
        with _no_collection(), _memory_limit(), _time_limit():
            yield
    except Exception as error:
        if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
            raise TooCostly from None
        raise


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A garbage collection can take a second in a large process, and is not the block's doing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if sys.platform == "win32" or not is_main or signal.getsignal(signal.SIGALRM) is None:
        yield
        return
    is_running = True

    def stop(*_: object) -> None:
        if is_running:
            raise TooCostly

    start = time.monotonic()
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    handler = signal.signal(signal.SIGALRM, stop)
    try:
        # It rings again, since Python drops an exception that lands in a finaliser.
        signal.setitimer(signal.ITIMER_REAL, MOST_SECONDS, MOST_SECONDS)
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if left:  # a test runner's own timeout
            signal.setitimer(
                signal.ITIMER_REAL, max(left - (time.monotonic() - start), 1e-3), interval
            )


@contextlib.contextmanager
def _memory_limit() -> Iterator[None]:
    if sys.platform != "linux" or not _STATUS.exists():
        yield
        return
    import resource  # which Windows lacks

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(_STATUS.read_bytes().split()[5]) * resource.getpagesize()
    limit = used + MOST_BYTES if soft == resource.RLIM_INFINITY else min(used + MOST_BYTES, soft)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
