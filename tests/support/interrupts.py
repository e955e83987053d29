"""Sends Ctrl-C at a chosen line of the library."""

import contextlib
import gc
import linecache
import os
import signal
import sys

import graphdsl as gd

_LIBRARY = os.path.dirname(gd.__file__)


@contextlib.contextmanager
def interrupt_at(line):
    """Raises SIGINT once this thread has run that many lines of graphdsl. It gives the rest."""
    left = [line]

    def on_line(frame, event, argument):
        if event == "line":
            left[0] -= 1
            # Python handles no signal between the end of a `with` block and the exit of a lock.
            if left[0] <= 0 and not _is_leaving_with(frame):
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(_LIBRARY) else None

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python swallows a KeyboardInterrupt that lands in a callback of the collector
    sys.settrace(on_call)
    try:
        yield left
    finally:
        sys.settrace(None)
        gc.enable()
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def _is_leaving_with(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
