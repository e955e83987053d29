"""Keeps several processes in step. They meet before each collective, and at the end of each call.

A collective pairs with whichever one the others run next. So without this, a process that skipped a
step, as after a bad feed or a timeout, would mix its data with that of their next step.
"""

import contextlib
import hashlib
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphdsl.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    GraphError,
    InvalidArgumentError,
)
from graphdsl.host.context import Deadline
from graphdsl.ir.locations import here
from graphdsl.ir.types.conversion import compact
from graphdsl.runtime.transfers import from_xla_error
from graphdsl.runtime.xla.callbacks import in_background

GRACE_SECONDS = 5.0
_FAILED = bytes(16)
_abandoned = threading.Event()

deadline: ContextVar[Deadline] = ContextVar("deadline")
"""The deadline of the call in progress. `on_host` may need a meeting, and is given no run."""


class _ToldError(CancelledError):
    """Another process has failed. All learn of that at one meeting, so none has to be told."""


class _MismatchError(InvalidArgumentError):
    """The processes were about to do different things, which all learn at one meeting."""


def checksum(values: Iterable[Any]) -> list[object]:
    """The shapes of some arrays, with a checksum of each that is on the host."""
    return [
        (x.shape, zlib.crc32(compact(x).tobytes()) if isinstance(x, np.ndarray) else None)
        for x in values
    ]


def meet(*next_step: object) -> None:
    """Waits for the others, and raises in all unless all are about to do the same."""
    said = _heard(hashlib.sha256(repr(next_step).encode()).digest()[:16])
    if _FAILED in said:
        raise _ToldError(
            here(f"this call failed in process {said.index(_FAILED)}, which has the cause")
        )
    if len(set(said)) > 1:
        reason = "the processes differ in their ops, their shapes, or a value that is not split"
        hint = "feed parts of one size straight into gd.shard, and give all else the same values"
        raise _MismatchError(here(reason, hint=hint))


def _heard(own: bytes) -> list[bytes]:
    """Tells the other processes `own`, and returns what each of them says."""
    from graphdsl.runtime.xla.devices import from_each_process  # JAX has been imported by now

    if _abandoned.is_set():
        raise FailedPreconditionError(
            here("this process gave up waiting for the others: start again")
        )
    outcome = in_background(from_each_process, np.frombuffer(own, np.uint8))
    try:
        _wait(outcome)
    except BaseException:
        _abandoned.set()
        raise
    try:
        return [row.tobytes() for row in outcome.result()]
    except (RuntimeError, ValueError) as error:
        raise from_xla_error(error, "run") from error


def _wait(outcome: Future[Any]) -> None:
    """Waits for a meeting. Giving up is final, so a timeout leaves the others a little longer."""
    ends = None
    while not wait([outcome], 0.05).done:
        try:
            deadline.get(Deadline(lambda: False)).check()
        except (CancelledError, DeadlineExceededError):
            if time.monotonic() > (ends := ends or time.monotonic() + GRACE_SECONDS):
                raise


@contextlib.contextmanager
def together(until: Deadline) -> Iterator[None]:
    """A block that fails in every process if it fails in one. `until` bounds its meetings."""
    token = deadline.set(until)
    try:
        yield
    except (_ToldError, _MismatchError):
        raise
    except BaseException:
        with contextlib.suppress(GraphError):
            _heard(_FAILED)
        raise
    else:
        meet("the end")
    finally:
        deadline.reset(token)
