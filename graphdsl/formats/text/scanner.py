"""Steps through the text form, and says where it is."""

import bisect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from graphdsl.errors import LoadError
from graphdsl.ir.locations import Location

T = TypeVar("T")

MOST_NESTING = 100
_LONGEST_EXCERPT = 160

_SPACE = re.compile(r"[ \t\r]*+(?:#[^\n]*+)?")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]++|#[^\n]*+)*+")
_LINE_START = re.compile(r"^", re.MULTILINE)
_NEXT_WORD = re.compile(r"[\w./\-]{1,40}|.")


class Scanner:
    """A position in the text, always at a token. Inside brackets, a line's end counts as space."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text = text.replace("\r\n", "\n").replace("\r", "\n")
        self.file = file
        self.position = self.depth = 0
        self.op_name = ""
        """The op that is being read, for errors."""
        self._line_starts = [match.start() for match in _LINE_START.finditer(text)]
        self.skip_lines()

    def move_to(self, position: int) -> None:
        space = _SPACE_AND_LINES if self.depth else _SPACE
        self.position = space.match(self.text, position).end()  # type: ignore[union-attr]

    def skip_lines(self) -> None:
        self.position = _SPACE_AND_LINES.match(self.text, self.position).end()  # type: ignore[union-attr]

    def end_line(self) -> None:
        if not self.is_at("\n") and not self.is_done:
            raise self.unexpected("the end of the line")
        self.op_name = ""
        self.skip_lines()

    @property
    def is_done(self) -> bool:
        return self.position == len(self.text)

    def is_at(self, mark: str | tuple[str, ...]) -> bool:
        return self.text.startswith(mark, self.position)

    def skip(self, mark: str) -> bool:
        if found := self.text.startswith(mark, self.position):
            self.move_to(self.position + len(mark))
        return found

    def json(self) -> Any:
        """Reads one JSON value, which must end on this line."""
        start, end = self.position, self.text.find("\n", self.position)
        try:
            value, length = json.JSONDecoder().raw_decode(self.text[start : max(end, start)])
        except (ValueError, RecursionError) as error:
            raise self.error(f"this is not JSON: {getattr(error, 'msg', error)}", start) from None
        self.move_to(start + length)
        return value

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.move_to(match.end())
        return match

    def need(self, pattern: re.Pattern[str], wanted: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise self.unexpected(wanted)

    def listed(self, brackets: str, read: Callable[[], T]) -> list[T]:
        """What `read` gives for each item between commas in a pair of brackets."""
        opening, closing = brackets[0], brackets[1]
        if not self.is_at(opening):
            raise self.unexpected(repr(opening))
        if self.depth == MOST_NESTING:
            raise self.error(f"brackets nest at most {MOST_NESTING} deep")
        start, items = self.position, []
        self.depth += 1
        self.move_to(start + 1)
        while not self.is_at(closing):
            items.append(read())
            if not self.skip(",") and not self.is_at(closing):
                opened = self.location(start)
                note = f"the {opening!r} is at line {opened.line}, column {opened.column}"
                raise self.unexpected(f"',' or {closing!r}", [note])
        self.depth -= 1
        self.move_to(self.position + 1)
        return items

    def location(self, position: int) -> Location:
        line = bisect.bisect_right(self._line_starts, position)
        start = self._line_starts[line - 1]
        first = start if position - start < _LONGEST_EXCERPT else position - _LONGEST_EXCERPT // 2
        excerpt = self.text[first : first + _LONGEST_EXCERPT + 1].partition("\n")[0]
        source = "..." * (first > start) + excerpt + "..." * (len(excerpt) > _LONGEST_EXCERPT)
        return Location(self.file, line, position - start + 1, source)

    def error(self, reason: str, at: int | None = None, notes: Iterable[str] = ()) -> LoadError:
        location = self.location(self.position if at is None else at)
        return LoadError([location.diagnostic(self.op_name, reason, filter(None, notes))])

    def unexpected(self, wanted: str, notes: Iterable[str] = ()) -> LoadError:
        if self.is_done:
            return self.error(f"the text is cut short: it ends where {wanted} should be")
        word = _NEXT_WORD.match(self.text, self.position)
        found = repr(word[0]) if word else "the end of the line"
        return self.error(f"expected {wanted}, not {found}", notes=notes)
