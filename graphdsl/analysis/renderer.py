"""Runs Graphviz's `dot`."""

import subprocess

from graphdsl.errors import (
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    UnavailableError,
)
from graphdsl.ir.locations import here, printable

_SHRUNK = b"too large for cairo-renderer bitmaps"  # Graphviz warns so, and still succeeds


def render(dot: str, kind: str, timeout: float | None) -> bytes:
    """What Graphviz makes of some DOT text, in one of its formats."""
    if not isinstance(timeout, int | float | None):
        raise InvalidArgumentError(here(f"a timeout is a number of seconds, not {timeout!r}"))
    try:
        command = ["dot", f"-T{kind}"]
        done = subprocess.run(
            command, input=dot.encode(), capture_output=True, timeout=timeout, check=False
        )
    except OSError:
        hint = "install it, as with `apt install graphviz`, or save the picture as .dot"
        raise UnavailableError(here("Graphviz's `dot` was not found", hint=hint)) from None
    except subprocess.TimeoutExpired:
        reason = f"Graphviz took more than {timeout} seconds"
        raise DeadlineExceededError(here(reason, hint="draw to a smaller depth")) from None
    if _SHRUNK in done.stderr:
        reason = "the picture is too large for a PNG, which Graphviz keeps within 32,767 pixels"
        hint = "save it as .svg, which has no such limit, or draw to a smaller depth"
        raise InvalidArgumentError(here(reason, hint=hint))
    if done.returncode:
        problem = printable(done.stderr.decode(errors="replace").strip()[:300])
        raise InternalError(here(f"Graphviz could not draw the graph: {problem}"))
    return done.stdout
