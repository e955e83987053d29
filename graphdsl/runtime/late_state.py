"""LateState: what a checkpoint held for variables, tables and iterators that did not exist yet."""

import contextlib
import os
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from graphdsl.errors import LoadError
from graphdsl.formats import disk, tensors
from graphdsl.ir.types.dtypes import Array, as_dtype
from graphdsl.ir.types.shapes import TensorType

_LARGEST_READ = 2**26  # bytes; the unused tensors of a larger file stay in it until they are needed


class _Stored(NamedTuple):
    path: Path
    read: Callable[[str], Array]


class LateState:
    """Tensors by name. Each stays until something takes it, and until then is saved again."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}

    @property
    def names(self) -> Collection[str]:
        return self._stored.keys()

    def add(self, stored: tensors.Stored, names: Collection[str]) -> None:
        """Keeps some tensors of a file that is open."""
        path = stored.path
        read: Callable[[str], Array]
        if names and path.stat().st_size > _LARGEST_READ:
            read = _OpenFile(path).read
        else:
            arrays = {}
            for name in names:
                with contextlib.suppress(LookupError):  # it has a dtype that no variable can have
                    arrays[name] = stored.read(name)
            names, read = arrays, arrays.__getitem__
        self._stored |= dict.fromkeys(names, _Stored(path, read))

    def update(self, later: "LateState") -> None:
        self._stored |= later._stored

    def read(self, name: str, wanted: TensorType | None = None) -> Array:
        """A tensor, which must have the type `wanted`."""
        try:
            array = self._stored[name].read(name)
        except LookupError as error:
            raise self.refusal(name, error.args[0]) from None
        if wanted and (found := TensorType(as_dtype(array.dtype), array.shape)) is not wanted:
            reason = f"{name!r} was made after the restore as {wanted}, but the file holds {found}"
            raise self.refusal(name, reason, "give the new one another name")
        return array

    def refusal(self, name: str, reason: str, hint: str = "") -> LoadError:
        return disk.unreadable(self._stored[name].path, reason, hint)

    def drop(self, name: str) -> None:
        self._stored.pop(name, None)

    def arrays(self) -> dict[str, Array]:
        found = {}
        for name, each in list(self._stored.items()):
            with contextlib.suppress(LookupError):
                found[name] = each.read(name)
        return found


class _OpenFile:
    """A file that can still be read after it has been deleted, or replaced by a later save."""

    def __init__(self, path: Path) -> None:
        self._path, stack = path, contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        self._stored = stack.enter_context(tensors.opened(path))
        self._descriptor = stack.enter_context(path.open("rb")).fileno()
        self._stamp = self._now()

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, name: str) -> Array:
        if self._now() != self._stamp:
            reason = f"it was written over after it was restored, and before {name!r} was needed"
            raise disk.unreadable(self._path, reason, "restore it again")
        return self._stored.read(name)
