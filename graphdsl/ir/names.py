"""Legal names, and how a scope keeps them unique."""

import difflib
import re
from collections.abc import Iterable

from graphdsl.ir.locations import validation_error

_LEGAL = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-]*")
_LONGEST_COMPARED = 200
PATH = r"[A-Za-z0-9._][A-Za-z0-9_.\-/]*"
"""The pattern of a full name."""


def checked(name: str) -> str:
    """Returns `name`, or raises ValidationError if an op or a scope cannot have it."""
    if not isinstance(name, str) or not _LEGAL.fullmatch(name):
        nested = isinstance(name, str) and "/" in name
        raise validation_error(
            f"{name!r} is not a legal name: a name has ASCII letters, digits, '.', '_' and '-', "
            "and does not start with '_' or '-'",
            hint="for a nested name, use gd.name_scope or Scope.with_sub_scope" if nested else "",
        )
    return name


def legalised(text: str) -> str:
    """A legal name that is as close to `text` as the rules allow."""
    return re.sub(r"[^A-Za-z0-9_.\-]", "_", text).lstrip("_-") or "unnamed"


class Names:
    """The names given out under one prefix, to ops and sub-scopes alike."""

    __slots__ = ("_counts", "prefix")

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._counts: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """Takes the first free one of `name`, `name_1`, `name_2`, ... and returns it prefixed."""
        counts = self._counts
        count = counts.get(name)
        if count is None:
            if not self._was_generated(name):
                counts[name] = 1
                return self.prefix + name
            count = 1
        while (numbered := f"{name}_{count}") in counts:
            count += 1
        counts[name] = count + 1
        return self.prefix + numbered

    def reserve(self, path: str) -> str:
        """Takes a path such as `a/b`, which must be free, and returns it prefixed."""
        self._counts.setdefault(path.partition("/")[0], 1)
        return self.prefix + path

    def release(self, name: str, claimed: str) -> None:
        """Undoes the latest claim, so that an op that was refused can be made again."""
        if claimed == self.prefix + name:
            del self._counts[name]
        else:
            self._counts[name] = int(claimed.rpartition("_")[2])

    def _was_generated(self, name: str) -> bool:
        # Working this out spares a record of every name, which a large graph would feel.
        stem, _, suffix = name.rpartition("_")
        numbered = suffix.isdigit() and suffix[0] != "0" and len(suffix) < 20
        return numbered and int(suffix) < self._counts.get(stem, 0)


def suggestion(wrong: str, names: Iterable[str]) -> str:
    """A "did you mean" hint for a name that was not found, or "" if no name is close."""
    known = list(names)
    close = [name for name in known if name.endswith(f"/{wrong}")][:3]
    close = close or difflib.get_close_matches(wrong[:_LONGEST_COMPARED], known, n=3)
    return f"did you mean {' or '.join(map(repr, close))}?" if close else ""
