"""Where a cache keeps a pass, in chunks: in memory, or in a file.

A cache file is the line `graphdsl.cache 1`, then records. A record has the length of its contents
(8 bytes), its number of elements (8), a CRC-32 (4), and its contents. The CRC covers the rest of
the record, and starts from that of the one before. The first record names the elements' types, and
the last is empty.
"""

from __future__ import annotations

import bisect
import os
import shutil
import struct
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from graphdsl.data.elements import Block, Elements, stacked
from graphdsl.data.packing import packed, unpacked
from graphdsl.errors import GraphError
from graphdsl.formats import disk
from graphdsl.host.context import RunContext
from graphdsl.host.spills import size_of
from graphdsl.ir.locations import caller

SUFFIX = ".gdcache"
"""Every cache file's name ends so, and therefore a graph that is loaded can make no other kind."""
_FORMAT, _VERSION = b"graphdsl.cache ", 1
_FIRST_LINE = b"%b%d\n" % (_FORMAT, _VERSION)
_SIZES, _CRC = struct.Struct("<QQ"), struct.Struct("<I")
_HEADER = _SIZES.size + _CRC.size
_CHUNK = 2**20  # bytes


class Pass:
    """A complete pass. `chunk` gives each chunk by its number, and `ends` has where each ends."""

    def __init__(self, ends: Sequence[int], chunk: Callable[[int], Elements]) -> None:
        self._ends, self._chunk = ends, chunk

    def elements(self, index: int, count: int) -> Elements:
        """Some of the `count` elements from `index` on, or none at the end."""
        if (number := bisect.bisect(self._ends, index)) == len(self._ends):
            return ()
        start = index - (self._ends[number - 1] if number else 0)
        return self._chunk(number)[start : start + count]


class Draft:
    """A pass that is being recorded."""

    def __init__(self, keep: Callable[[Elements], None], finish: Callable[[], None]) -> None:
        self._keep, self._finish = keep, finish
        self._pieces: list[Elements] = []
        self.count = self._size = 0
        self.is_finished = False

    def add(self, elements: Elements) -> None:
        self._pieces.append(elements)
        self.count += len(elements)
        parts = [elements.columns] if isinstance(elements, Block) else elements
        self._size += sum(size_of(part) for part in parts)
        if self._size >= _CHUNK:
            self._flush()

    def finish(self) -> None:
        if not self.is_finished:
            self._flush()
            self._finish()
        self.is_finished = True

    def _flush(self) -> None:
        pieces, self._pieces, self._size = self._pieces, [], 0
        chunk = pieces[0] if pieces else ()
        if sum(map(len, pieces)) > 1:
            try:
                chunk = Block(stacked(pieces))
            except ValueError:  # their shapes differ
                chunk = [element for piece in pieces for element in piece]
        if chunk:
            self._keep(chunk)


class MemoryStore:
    def __init__(self) -> None:
        self._whole: Pass | None = None

    def known(self) -> Pass | Draft | None:
        """What a pass that starts now uses, if that can be said without reading a file."""
        chunks, ends = list[Elements](), list[int]()

        def keep(chunk: Elements) -> None:
            chunks.append(chunk)
            ends.append(len(chunk) + (ends[-1] if ends else 0))

        def finish() -> None:
            self._whole = self._whole or Pass(ends, chunks.__getitem__)

        return self._whole or Draft(keep, finish)

    def opened(self, run: RunContext) -> Pass | Draft:
        """The complete pass if there is one, or else a draft to record one in."""
        found = self.known()
        assert found
        return found


class FileStore:
    """`types` describes the elements. A file of other elements is refused."""

    def __init__(self, prefix: str, types: str) -> None:
        self._path, self._types = Path(prefix + SUFFIX).absolute(), types.encode()
        self._whole: Pass | None = None

    def known(self) -> Pass | None:
        return self._whole

    def opened(self, run: RunContext) -> Pass | Draft:
        if self._path.exists():
            with disk.reading(self._path):
                self._whole = _Records(self._path).checked(self._types, run)
            if self._whole:
                return self._whole
            place, text = caller(), f"{self._path} is cut short or damaged, so it is made again"
            warnings.warn_explicit(text, UserWarning, place.file, place.line)
        with disk.writing(self._path):
            writer = _Writer(self._path, self._types)
        return Draft(lambda chunk: writer.add(packed(chunk), len(chunk)), writer.finish)


class _Writer:
    """Writes to a file with no name, so that a process that is killed leaves nothing behind."""

    def __init__(self, path: Path, types: bytes) -> None:
        self._path, self._crc = path, 0
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._write(_FIRST_LINE)
        self.add(types, 0)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def add(self, contents: bytes, count: int) -> None:
        sizes = _SIZES.pack(len(contents), count)
        self._crc = zlib.crc32(contents, zlib.crc32(sizes, self._crc))
        with disk.writing(self._path):
            self._write(sizes + _CRC.pack(self._crc))
            self._write(contents)

    def finish(self) -> None:
        self.add(b"", 0)
        self._file.seek(0)
        with self._file, disk.replacing(self._path) as draft, draft.open("wb") as named:
            shutil.copyfileobj(self._file, named)


class _Records:
    """An open cache file."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        self._chunks: list[tuple[int, int]] = []
        """Each chunk's offset, and the CRC before it."""
        self._latest: tuple[int, Elements] = -1, ()

    def _bytes(self, offset: int, length: int) -> bytes:
        found = b""
        while more := os.pread(self._file.fileno(), length - len(found), offset + len(found)):
            found += more
        return found

    def _record(self, offset: int, before: int) -> tuple[bytes, int, int] | None:
        """A record's contents, number of elements and CRC, or None if it is damaged."""
        if len(header := self._bytes(offset, _HEADER)) < _HEADER:
            return None
        sizes = header[: _SIZES.size]
        (length, count), (crc,) = _SIZES.unpack(sizes), _CRC.unpack(header[_SIZES.size :])
        contents = self._bytes(offset + _HEADER, min(length, self._size))
        is_whole = crc == zlib.crc32(contents, zlib.crc32(sizes, before))
        return (contents, count, crc) if is_whole else None

    def checked(self, types: bytes, run: RunContext) -> Pass | None:
        """Reads all of the file, and gives its pass if none of it is missing or damaged."""
        line = self._file.readline(64)
        version = line.removeprefix(_FORMAT).strip()
        if line.startswith(_FORMAT) and version.isdigit() and int(version) > _VERSION:
            reason = (
                f"the cache is version {int(version)}, but this graphdsl reads up to {_VERSION}"
            )
            raise disk.unreadable(self._path, reason, "delete it, or upgrade graphdsl")
        offset, crc, ends = len(line), 0, [0]
        while line == _FIRST_LINE and (record := self._record(offset, crc)):
            run.check_now()
            contents, count, _ = record
            if offset == len(line) and contents != types:
                found = contents.decode(errors="replace")
                reason = f"it caches elements of {found:.200}, and not of {types.decode()}"
                raise disk.unreadable(self._path, reason, "delete it, or choose another path")
            if count:
                self._chunks.append((offset, crc))
                ends.append(ends[-1] + count)
            offset, crc = offset + _HEADER + len(contents), record[2]
            if not contents:
                return Pass(ends[1:], self._chunk) if offset == self._size else None
        return None

    def _chunk(self, number: int) -> Elements:
        if (latest := self._latest)[0] != number:
            with disk.reading(self._path):
                record = self._record(*self._chunks[number])
            try:
                if record is None:
                    raise ValueError
                latest = self._latest = number, unpacked(record[0])
            except (ValueError, TypeError, RecursionError, GraphError):
                reason = "it has been damaged since it was opened"
                raise disk.unreadable(self._path, reason, "run the initializer again") from None
        return latest[1]
