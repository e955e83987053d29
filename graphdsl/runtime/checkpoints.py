"""A session's state as a safetensors file: each variable under its name."""

import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from graphdsl.errors import LoadError
from graphdsl.formats import disk, tensors
from graphdsl.host.context import RunContext
from graphdsl.host.op import resources_of
from graphdsl.host.resources import Resource
from graphdsl.host.signals import DeferredSignals
from graphdsl.ir.locations import Location
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.dtypes import HALF, Array, as_dtype
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import Executor
from graphdsl.runtime.initial_values import snapshot
from graphdsl.runtime.late_state import LateState
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.variables import Draw
from graphdsl.variables import MASTER, VariableOp, stored_as

FORMAT, VERSION = "graphdsl.checkpoint", 2

_NUMBER = re.compile(r"-?[0-9]{1,400}")
_MOST_REPORTED = 20


@attrs.frozen
class Restored:
    """What `Session.restore` did, as sorted lists of names.

    `restored` has what it took from the file, and `missing` the session's state that the file did
    not give. `unused` has the rest of the file, which reaches whatever is made under such a name.
    """

    restored: list[str]
    missing: list[str]
    unused: list[str]

    def __repr__(self) -> str:
        counts = (f"{len(names)} {kind}" for kind, names in attrs.asdict(self).items())
        return f"<{', '.join(counts)}>"


def save(executor: Executor, path: Path, run: RunContext) -> None:
    """Writes the variables and the resources' arrays, all as they are at one moment."""
    state, arrays, metadata = executor.variables, dict[str, Array](), dict[str, str]()

    def add_the_rest() -> None:
        for resource in _resources(run):
            arrays.update(resource.save(run))
        arrays.update(state.late.arrays() | arrays)
        unfinished = {
            name: [draw.number, draw.keys, draw.has_begun or bool(draw.keys)]
            for name, draw in state.unfinished.copy().items()
        }
        metadata.update(seed=str(state.seed), unfinished=json.dumps(unfinished))

    variables = [op for op in run.resources.graph.operations if op.is_a(VariableOp)]
    values, draws = snapshot(executor, variables, run, add_the_rest)
    arrays |= {op.name: value for op, value in values.items()}
    metadata |= {"format": FORMAT, "version": str(VERSION), "draws": str(draws)}
    tensors.write(path, arrays, metadata)


def restore(
    executor: Executor, path: Path, partial: bool, ignored: Sequence[str], run: RunContext
) -> Restored:
    """Reads and checks all of the file before it changes anything."""

    def is_wanted(name: str) -> bool:
        return not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignored)

    every = (op for op in run.resources.graph.operations if op.is_a(VariableOp))
    variables = {op.name: op for op in every if is_wanted(op.name)}
    with tensors.opened(path) as whole:
        stored = attrs.evolve(whole, names=dict.fromkeys(filter(is_wanted, whole.names)))
        random, names = _random_state(stored), set(stored.names)
        sources = {name: stored_as(name, names) for name in variables}
        # An optimiser takes a float32 copy afresh, so a file need not have one.
        masters = {name + MASTER for name, op in variables.items() if op.inputs[0].dtype in HALF}
        wanted = {
            name: op.inputs[0].type
            for name, op in variables.items()
            if sources[name] in names or not (partial or name in masters)
        }
        parts = [resource.restoring(stored, partial, run) for resource in _resources(run)]
        for part in parts:
            wanted |= {name: type_ for name, type_ in part.wanted.items() if is_wanted(name)}
        found = _checked(stored, wanted, sources, variables)
        rest, late = names - {sources.get(name, name) for name in found}, LateState()
        late.add(stored, rest)
    later = {name for part in parts for name in part.later}
    missing = (variables.keys() - found.keys() - masters).union(*(part.missing for part in parts))
    report = Restored(
        sorted(found.keys() | later), sorted(filter(is_wanted, missing)), sorted(rest - later)
    )
    if report.missing and not report.restored and variables:
        hint = suggestion(report.missing[0], names) or f"it has {sorted(names)[:5]}"
        raise disk.unreadable(path, "it holds none of the graph's variables", hint)
    for name in (masters & variables.keys()) - found.keys():
        if name.removesuffix(MASTER) in found:
            found[name] = np.broadcast_to(np.float32(0), found[name.removesuffix(MASTER)].shape)
    state = executor.variables
    cells = {name: state.cells[op] for name, op in variables.items() if name in found}

    def store() -> None:
        with DeferredSignals():
            for part in parts:
                part.apply(found)
            for name, cell in cells.items():
                cell.value = found[name]
                state.late.drop(name)
            if partial:  # so that several files can each give a part
                state.late.update(late)
            else:
                state.late = late
            if random:
                state.start_from(*random)

    exclusively([*cells.values(), state.of_ops], run, store)
    return report


def _checked(
    stored: tensors.Stored,
    wanted: Mapping[str, TensorType],
    sources: Mapping[str, str],
    variables: Mapping[str, Operation],
) -> dict[str, Array]:
    """The arrays that are wanted. It raises for all that are absent or of another type."""
    found: dict[str, Array] = {}
    problems: dict[str, str] = {}
    for name, declared in wanted.items():
        try:
            found[name] = array = stored.read(sources.get(name, name))
        except LookupError as error:
            hint = "" if problems else suggestion(name, set(stored.names) - wanted.keys())
            problems[name] = f"{error.args[0]}{hint and f'; {hint}'}"
            continue
        if (type_ := TensorType(as_dtype(array.dtype), array.shape)) is not declared:
            problems[name] = f"the variable is {declared}, but the file holds {type_}"
    if problems:
        made = {name: [f"the variable is made at {op.location}"] for name, op in variables.items()}
        raise LoadError(
            Location(str(stored.path)).diagnostic(name, reason, made.get(name, []))
            for name, reason in list(problems.items())[:_MOST_REPORTED]
        )
    return found


def _resources(run: RunContext) -> list[Resource]:
    """Those of the graph's ops, and any other that the session has used."""
    for kind in resources_of(nested(run.resources.graph.operations)):
        run.resources[kind]
    return [each for each in list(run.resources.kept.values()) if isinstance(each, Resource)]


def _random_state(stored: tensors.Stored) -> tuple[int, int, list[Draw]] | None:
    """The seed, the number of draws and the unfinished ones, or None for another program's file."""
    if stored.metadata.get("format") != FORMAT:
        return None
    version, seed, draws = (stored.metadata.get(key, "") for key in ("version", "seed", "draws"))
    if version not in map(str, range(1, VERSION + 1)):
        reason = (
            f"the checkpoint is version {version[:20]!r}, but this graphdsl reads up to {VERSION}"
        )
        raise disk.unreadable(stored.path, reason, "upgrade graphdsl")
    try:
        if not _NUMBER.fullmatch(seed) or not _NUMBER.fullmatch(draws):
            raise ValueError
        listed = json.loads(stored.metadata.get("unfinished", "{}")).items()
        unfinished = [
            Draw(name, int(number), {k: int(key) % 2**64 for k, key in keys.items()}, bool(begun))
            for name, (number, keys, begun) in listed
        ]
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise disk.unreadable(stored.path, "its random state is damaged") from None
    return int(seed), int(draws), unfinished
