"""What every command shares: output, colour, the spinner, and how an error ends the process."""

import contextlib
import contextvars
import enum
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TextIO, TypeVar

import attrs
import typer

from graphdsl.errors import GraphError, InternalError, LoadError, ValidationError
from graphdsl.ir.locations import Location, attributed_to, printable
from graphdsl.runtime.xla.callbacks import in_background

T = TypeVar("T")

Styles = dict[str, dict[str, Any]]
"""A look for each pattern. Where several match, the first wins."""

GRAPH: Styles = {
    r'"(?:[^"\\]|\\.)*"': {"fg": "green"},
    r"# error:.*": {"fg": "red"},
    r"#.*": {"dim": True},
    r"^ *[^\s:]+(?=: )": {"bold": True},
    r"\b(?:u?int|b?float|bool|string)\w*\[[^\]]*\]": {"fg": "cyan"},
    r"(?<== )\w+(?=\()": {"fg": "magenta"},
}
DIFF: Styles = {r"^\+.*": {"fg": "green"}, r"^-.*": {"fg": "red"}, r"^~.*": {"fg": "yellow"}}
_ERROR: Styles = {r"^\S.*": {"fg": "red", "bold": True}, r"^  hint:.*": {"fg": "cyan"}}
_PATIENCE = 0.4  # seconds before a spinner shows


class Exit(enum.IntEnum):
    FAULTS = DIFFERENCES = 1
    UNREADABLE = 3
    FAILED = 4
    INTERNAL = 70
    INTERRUPTED = 130


def say(text: str, styles: Styles | None = None, stream: TextIO | None = None) -> None:
    """Prints text, in colour on a terminal, with nothing in it that a terminal would act on."""
    stream = stream or sys.stdout
    text = "\n".join(map(printable, text.removesuffix("\n").split("\n")))
    if styles and stream.isatty() and not os.environ.get("NO_COLOR"):
        looks = list(styles.values())
        pattern = re.compile("|".join(f"({each})" for each in styles), re.MULTILINE)
        text = pattern.sub(lambda m: typer.style(m[0], **looks[(m.lastindex or 1) - 1]), text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(content: Any) -> None:
    print(json.dumps(content, indent=2), flush=True)


@contextlib.contextmanager
def reporting(subject: object, as_json: bool = False) -> Iterator[None]:
    """Turns our errors into messages and exit codes. One with no place is about `subject`."""
    location = Location(str(subject))
    try:
        with attributed_to(location):
            yield
    except MemoryError:
        say(str(location.diagnostic("", "there is not enough memory")), _ERROR, sys.stderr)
        raise typer.Exit(Exit.FAILED) from None
    except GraphError as error:
        found = error.diagnostics or [location.diagnostic("", str(error))]
        if as_json:
            listed = [attrs.asdict(each, filter=attrs.filters.exclude("also")) for each in found]
            say_json({"ok": False, "diagnostics": listed})
        else:
            say("\n\n".join(map(str, found)), _ERROR, sys.stderr)
        codes = {
            ValidationError: Exit.FAULTS,
            LoadError: Exit.UNREADABLE,
            InternalError: Exit.INTERNAL,
        }
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), Exit.FAILED)
        raise typer.Exit(code) from None


def patiently(activity: str, work: Callable[[], T]) -> T:
    """Does `work`, with a spinner if it is slow. Ctrl-C ends the process even inside a compile."""
    outcome: Future[T] = in_background(contextvars.copy_context().run, work)
    try:
        is_slow = not wait([outcome], _PATIENCE).done
        with _spinner(activity) if is_slow and sys.stderr.isatty() else contextlib.nullcontext():
            wait([outcome])
    except KeyboardInterrupt:
        sys.stderr.flush()
        os._exit(Exit.INTERRUPTED)  # a normal exit would wait for XLA
    return outcome.result()


def _spinner(activity: str) -> contextlib.AbstractContextManager[object]:
    from rich.console import Console

    return Console(stderr=True).status(activity)
