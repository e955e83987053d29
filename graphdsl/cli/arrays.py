"""Inputs and feeds from the command line, and results to files."""

import contextlib
import json
import os
import re
import tokenize
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import typer

from graphdsl.errors import UnimplementedError
from graphdsl.formats import disk
from graphdsl.ir.types.dtypes import Array

_TYPE = re.compile(r"(\w+)\[([\w, ]{0,999})\]")
_BAD_HEADER = (tokenize.TokenError, SyntaxError, TypeError, LookupError, OverflowError)
"""The errors whose own words are about Python, and not about the file."""


def pairs(option: str, items: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals or name in found:
            problem = f"{name!r} is given twice" if equals else f"{item!r} is not NAME=VALUE"
            raise typer.BadParameter(problem, param_hint=option)
        found[name] = value
    return found


def sizes(option: str, items: Sequence[str]) -> dict[str, int]:
    given = pairs(option, items)
    if wrong := [size for size in given.values() if not size.isdecimal() or len(size) > 19]:
        raise typer.BadParameter(f"{wrong[0]!r} is not a size", param_hint=option)
    return {name: int(size) for name, size in given.items()}


def inputs(items: Sequence[str]) -> list[str] | dict[str, Any]:
    """Reads names, or names with types such as `x=float32[batch, 8]` or with values in JSON."""
    if not any("=" in item for item in items):
        return list(items)
    found = {}
    for name, text in pairs("--input", items).items():
        if match := _TYPE.fullmatch(text):
            shape = match[2].replace(",", " ").split()
            found[name] = match[1], [int(size) if size.isdecimal() else size for size in shape]
            continue
        try:
            found[name] = json.loads(text)
        except (ValueError, RecursionError):
            problem = f"{text[:60]!r} is not a type such as 'float32[batch, 8]', or a value in JSON"
            raise typer.BadParameter(problem, param_hint="--input") from None
    return found


def feeds(items: Sequence[str]) -> dict[str, Any]:
    """Reads `name=file.npy`, `name=[1, 2]` in JSON, and `file.npz` for all the arrays in it."""
    archives = [item for item in items if item.lower().endswith(".npz")]  # which no JSON does
    found: dict[str, Any] = {}
    for each in archives:
        found |= archive(Path(each))
    for name, value in pairs("--feed", [item for item in items if item not in archives]).items():
        if value.lower().endswith(".npy"):
            with _opened(Path(value)) as file:
                found[name] = np.lib.format.read_array(file)
            continue
        try:
            found[name] = json.loads(value)
        except (ValueError, RecursionError):
            problem = (
                f"{value[:60]!r} is neither a .npy file nor JSON, such as [1, 2] or '\"text\"'"
            )
            raise typer.BadParameter(problem, param_hint="--feed") from None
    return found


def archive(path: Path) -> dict[str, Array]:
    if "=" in str(path) and not os.path.exists(path):
        hint = "an .npz file names its own arrays, so give its path with no NAME="
        raise disk.unreadable(path, "there is no such file", hint)
    with _opened(path) as file, zipfile.ZipFile(file) as members:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(members.open(name))
            for name in members.namelist()
        }


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Opens one of NumPy's files, and reports any failure in the block as the file's."""
    with disk.reading(path), path.open("rb") as file:
        try:
            yield file
        except Exception as error:  # a header is parsed as Python, and fails in as many ways
            reason = f"it cannot be read as NumPy's arrays: {_cause(error)}"
            raise disk.unreadable(path, reason) from None


def _cause(error: Exception) -> str:
    if "allow_pickle=False" in str(error):
        return "it holds Python objects, which could run code"
    if isinstance(error, _BAD_HEADER) or not str(error):
        return "an array's header is damaged"
    return str(error).partition("\n")[0][:200]


def check_destination(path: Path, count: int) -> None:
    if path.suffix not in ((".npz", ".npy") if count == 1 else (".npz",)):
        raise typer.BadParameter(
            "it must end in .npz, or in .npy for one result", param_hint="--out"
        )


def write(path: Path, results: Mapping[str, Any]) -> None:
    with disk.replacing(path) as draft, draft.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, _portable(*results.values()))
            return
        with zipfile.ZipFile(file, "w") as members:  # np.savez would refuse a result called "file"
            for name, value in results.items():
                with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _portable(value))


def _portable(value: Any) -> Array:
    """An array that NumPy loads with no pickle and no other package."""
    array = np.asarray(value)
    if array.dtype.hasobject:
        if not all(isinstance(item, bytes) for item in array.flat):
            raise UnimplementedError(f"NumPy's files cannot hold {array.flat[0]!r}")
        if any(item.endswith(b"\0") for item in array.flat):
            raise UnimplementedError("a string ends in a NUL byte, which NumPy's files would drop")
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
