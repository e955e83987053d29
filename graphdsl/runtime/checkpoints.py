"""A session's state as a safetensors file: each variable under its name."""

import re
from collections.abc import Sequence
from pathlib import Path

from graphdsl.errors import LoadError
from graphdsl.formats import disk, tensors
from graphdsl.ir import naming
from graphdsl.ir.cancellation import Cancellation
from graphdsl.ir.dtypes import Array, as_dtype
from graphdsl.ir.nodes import Operation
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sites import Site
from graphdsl.runtime.interrupts import Held
from graphdsl.runtime.state import State
from graphdsl.runtime.turns import in_turn

FORMAT, VERSION = "graphdsl.checkpoint", 1

_NUMBER = re.compile(r"-?[0-9]{1,400}")
_MOST_REPORTED = 20


def save(
    state: State, variables: Sequence[Operation], path: Path, cancellation: Cancellation
) -> None:
    values, draws = state.values(variables, cancellation)
    arrays = {op.name: value for op, value in values.items()}
    metadata = {"format": FORMAT, "version": VERSION, "seed": state.seed, "draws": draws}
    tensors.write(path, arrays, {key: str(value) for key, value in metadata.items()})


def restore(
    state: State,
    variables: Sequence[Operation],
    path: Path,
    partial: bool,
    cancellation: Cancellation,
) -> None:
    """Reads and checks all of the file before it changes anything."""
    with tensors.opened(path) as stored:
        sequence = _random_state(stored, path)
        found: dict[Operation, Array] = {}
        problems: list[tuple[Operation, str]] = []
        names = set(stored.names)
        for op in (op for op in variables if op.name in names or not partial):
            wanted = op.inputs[0].type
            try:
                found[op] = array = stored.read(op.name)
            except LookupError as error:
                hint = (
                    naming.suggestion(op.name, names - {each.name for each in variables})
                    if not problems
                    else ""
                )
                problems.append((op, f"{error.args[0]}{hint and f'; {hint}'}"))
                continue
            if (type_ := TensorType(as_dtype(array.dtype), array.shape)) is not wanted:
                problems.append((op, f"the variable is {wanted}, but the file holds {type_}"))
    if problems:
        raise LoadError(
            Site(str(path)).diagnostic(op.name, reason, [f"the variable is made at {op.site}"])
            for op, reason in problems[:_MOST_REPORTED]
        )

    def work() -> None:
        with Held():
            for op, array in found.items():
                state.cell(op).value = array
            if sequence:
                state.seed, state.draws = sequence

    in_turn(list(map(state.cell, found)), cancellation, work)


def _random_state(stored: tensors.Stored, path: Path) -> tuple[int, int] | None:
    """None for another program's file, which has only weights."""
    if stored.metadata.get("format") != FORMAT:
        return None
    version, seed, draws = (stored.metadata.get(key, "") for key in ("version", "seed", "draws"))
    if version != str(VERSION):
        reason = (
            f"the checkpoint is version {version[:20]!r}, but this graphdsl reads up to {VERSION}"
        )
        raise disk.unreadable(path, reason, "upgrade graphdsl")
    if not _NUMBER.fullmatch(seed) or not _NUMBER.fullmatch(draws):
        raise disk.unreadable(path, "its random state is damaged")
    return int(seed), int(draws)
