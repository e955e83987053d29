"""The place in the user's source that made an op, and errors that point there."""

import bisect
import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import attrs
import numpy as np

from graphdsl import errors
from graphdsl.errors import Builtins, Diagnostic, MisuseError, ValidationError

# NumPy's frames are skipped too, since it calls graphdsl from np.ones(x.shape) and the like.
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (errors.__file__, np.__file__))
_LIBRARIES += (
    contextlib.__file__,
    "<frozen importlib",
    "<attrs generated",
    os.path.dirname(attrs.evolve.__code__.co_filename) + os.sep,
)
_MOST_LOCATIONS = 10_000


class Location:
    """A place in a file, such as the line of a saved graph that holds an op."""

    __slots__ = ("column", "file", "line", "source")
    is_loaded = True
    """Whether an op from here came in a file, and not from the user's code. Copies keep it."""

    def __init__(self, file: str, line: int = 0, column: int = 0, source: str = "") -> None:
        self.file, self.line, self.column, self.source = file, line, column, source

    def diagnostic(
        self, op_name: str, reason: str, notes: Iterable[str] = (), also: Builtins = ()
    ) -> Diagnostic:
        """A diagnostic for this location: the reason, the source line, then the notes."""
        lines = [f"{op_name}: {reason}" if op_name else reason]
        lines += [f"    {source}"] if (source := printable(self.source.strip())) else []
        lines += [f"  {note}" for note in notes]
        return Diagnostic(op_name, "\n".join(lines), self.file, self.line, self.column, also)

    @property
    def brief(self) -> str:
        """The place without the file's folders."""
        return printable(str(Location(os.path.basename(self.file), self.line)))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class _Instruction(Location):
    """A place in the user's code. Its line is looked up only when asked for."""

    __slots__ = ("_code", "_offset")
    is_loaded = False

    def __init__(self, code: CodeType, offset: int) -> None:
        self._code, self._offset, self.file, self.column = code, offset, code.co_filename, 0

    @property
    def line(self) -> int:  # type: ignore[override]
        starts, lines = _line_table(_Identity(self._code))
        return lines[bisect.bisect_right(starts, self._offset) - 1] or self._code.co_firstlineno

    @property
    def source(self) -> str:  # type: ignore[override]
        return linecache.getline(self.file, self.line)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Line, (self.file, self.line, 0, self.source)  # a code object does not pickle


class _Line(Location):
    """A place in the user's code, in a graph that has been copied or pickled."""

    __slots__ = ()
    is_loaded = False


class GivenLocation(Location):
    """A place that `Scope.with_location` named, such as in a converter's source. Files keep it."""

    __slots__ = ()


def printable(text: str) -> str:
    """`text` on one line, with escapes for what a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c == "\t" else ascii(c)[1:-1] for c in text)


class _Identity:
    """A cache key that compares code objects by identity.

    Hashing a code object reads all of it, which is quadratic over a long generated function.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.code is self.code


@functools.lru_cache(maxsize=256)
def _line_table(key: _Identity) -> tuple[list[int], list[int | None]]:
    ranges = list(key.code.co_lines())
    return [start for start, _, _ in ranges], [line for _, _, line in ranges]


_locations: dict[tuple[int, int], Location] = {}
pinned: ContextVar[Location | None] = ContextVar("pinned", default=None)


@contextlib.contextmanager
def attributed_to(location: Location) -> Iterator[None]:
    """Ops and errors that are made in this block point to `location` instead of to their caller."""
    token = pinned.set(location)
    try:
        yield
    finally:
        pinned.reset(token)


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def caller(skip: int = 1) -> Location:
    """The nearest call from outside graphdsl, at least `skip` frames up."""
    if given := pinned.get():
        return given
    frame: FrameType = sys._getframe(skip)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    key = (id(frame.f_code), frame.f_lasti)
    location = _locations.get(key)
    if location is None:
        if len(_locations) > _MOST_LOCATIONS:
            _locations.clear()
        location = _locations[key] = _Instruction(frame.f_code, frame.f_lasti)
    return location


def here(reason: str, op_name: str = "", hint: str = "", also: Builtins = ()) -> list[Diagnostic]:
    """The diagnostics for an error at the user's current call into graphdsl."""
    return [caller().diagnostic(op_name, reason, [f"hint: {hint}"] if hint else [], also)]


def validation_error(
    reason: str, op_name: str = "", hint: str = "", also: Builtins = (ValueError,)
) -> ValidationError:
    return ValidationError(here(reason, op_name, hint, also))


def misuse(reason: str, op_name: str = "", hint: str = "", also: Builtins = ()) -> MisuseError:
    return MisuseError(here(reason, op_name, hint, also))


def builtins_of(error: BaseException) -> Builtins:
    """The classes by which callers know `error`, for a graphdsl error that takes its place."""
    known = BufferError, IndexError, OverflowError, TypeError, ValueError
    return tuple(kind for kind in known if isinstance(error, kind))


def run_location() -> list[str]:
    """A note that says where the run was started, for an error that points at an op's own line."""
    return [f"the run is at {location}"] if (location := caller()).line else []
