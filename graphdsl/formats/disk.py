"""Atomic file writes, and the translation of the system's errors into graphdsl's."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from graphdsl.errors import (
    FailedPreconditionError,
    GraphError,
    LoadError,
    NotFoundError,
    ResourceExhaustedError,
)
from graphdsl.ir.locations import Location, here, misuse

PathLike: TypeAlias = str | os.PathLike[str]

_KINDS: dict[int | None, type[GraphError]] = {
    errno.ENOENT: NotFoundError,
    errno.ENOSPC: ResourceExhaustedError,
    errno.EDQUOT: ResourceExhaustedError,
    errno.EFBIG: ResourceExhaustedError,
}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise misuse(f"a path is a str or a Path, not {path!r}")
    return Path(path)


def unreadable(path: Path, reason: str, hint: str = "") -> LoadError:
    return LoadError(
        [Location(str(path)).diagnostic("", reason, [f"hint: {hint}"] if hint else [])]
    )


def decoded(data: bytes, file: Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        location = Location(str(file), before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        reason = f"this is not UTF-8 text: it has the byte {error.object[error.start]:#04x}"
        raise LoadError([location.diagnostic("", reason, ["hint: save it as UTF-8"])]) from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, f"it cannot be read: {error.strerror or error}") from None


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = _KINDS.get(error.errno, FailedPreconditionError)
        raise kind(here(f"{str(path)!r} cannot be written: {error.strerror or error}")) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a new file to fill, which takes the place of `path` once it is safely on the disk."""
    with writing(path):
        target = Path(os.path.realpath(path))  # a link goes on pointing to its file
        if target.exists() and not target.is_file():
            raise OSError("it is not a plain file")
        draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
        draft.touch(exist_ok=False)
        try:
            if target.exists():
                shutil.copymode(target, draft)
            mode = draft.stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)  # a library may have put a file of its own there
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
