"""A session's state as a safetensors file: each variable under its name."""

import re
from pathlib import Path

import numpy as np

from graphdsl.errors import LoadError
from graphdsl.formats import disk, tensors
from graphdsl.host.context import RunContext
from graphdsl.host.op import resources_of
from graphdsl.host.resources import Resource
from graphdsl.ir.locations import Location
from graphdsl.ir.names import suggestion
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.dtypes import HALF, Array, as_dtype
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import Executor
from graphdsl.runtime.initial_values import snapshot
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.signals import DeferredSignals
from graphdsl.variables import MASTER, VariableOp

FORMAT, VERSION = "graphdsl.checkpoint", 1

_NUMBER = re.compile(r"-?[0-9]{1,400}")
_COUNT = re.compile(r"([^/]+\.state(?:_[0-9]+)?)/.+/steps")
_MOST_REPORTED = 20


def save(executor: Executor, path: Path, run: RunContext) -> None:
    """Writes the variables and the resources' arrays, all as they are at one moment."""
    state, arrays = executor.variables, dict[str, Array]()

    def add_resources() -> None:
        for resource in _resources(run):
            arrays.update(resource.save(run))

    variables = [op for op in run.resources.graph.operations if op.is_a(VariableOp)]
    values, draws = snapshot(executor, variables, run, add_resources)
    arrays |= {op.name: value for op, value in values.items()}
    metadata = {"format": FORMAT, "version": VERSION, "seed": state.seed, "draws": draws}
    tensors.write(path, arrays, {key: str(value) for key, value in metadata.items()})


def restore(executor: Executor, path: Path, partial: bool, run: RunContext) -> None:
    """Reads and checks all of the file before it changes anything."""
    variables = {op.name: op for op in run.resources.graph.operations if op.is_a(VariableOp)}
    resources = _resources(run)
    with tensors.opened(path) as stored:
        sequence, names = _random_state(stored, path), set(stored.names)
        sources = {name: _stored_as(name, names) for name in variables}
        # An optimiser takes a float32 copy afresh, so a file need not have one.
        masters = {name + MASTER for name, op in variables.items() if op.inputs[0].dtype in HALF}
        wanted = {
            name: op.inputs[0].type
            for name, op in variables.items()
            if sources[name] in names or not (partial or name in masters)
        }
        for resource in resources:
            wanted |= resource.expected(names, partial, run)
        found: dict[str, Array] = {}
        problems: dict[str, str] = {}
        for name, declared in wanted.items():
            try:
                found[name] = array = stored.read(sources.get(name, name))
            except LookupError as error:
                hint = "" if problems else suggestion(name, names - wanted.keys())
                problems[name] = f"{error.args[0]}{hint and f'; {hint}'}"
                continue
            if (type_ := TensorType(as_dtype(array.dtype), array.shape)) is not declared:
                problems[name] = f"the variable is {declared}, but the file holds {type_}"
    if problems:
        raise LoadError(
            Location(str(path)).diagnostic(
                name,
                reason,
                [f"the variable is made at {variables[name].location}"]
                if name in variables
                else [],
            )
            for name, reason in list(problems.items())[:_MOST_REPORTED]
        )
    for name in (masters & variables.keys()) - found.keys():
        if name.removesuffix(MASTER) in found:
            found[name] = np.broadcast_to(np.float32(0), found[name.removesuffix(MASTER)].shape)
    state = executor.variables
    cells = {name: state.cells[op] for name, op in variables.items() if name in found}

    def store() -> None:
        with DeferredSignals():
            for resource in resources:
                resource.restore(found, run)
            for name, cell in cells.items():
                cell.value = found[name]
            if sequence:
                state.seed, state.draws = sequence

    exclusively(list(cells.values()), run, store)


def _resources(run: RunContext) -> list[Resource]:
    return [run.resources[kind] for kind in resources_of(nested(run.resources.graph.operations))]


def _stored_as(name: str, stored: set[str]) -> str:
    """A variable's name in a file, which may have one count of steps for a whole optimiser."""
    count = _COUNT.fullmatch(name)
    shared = f"{count[1]}/steps" if count else name
    return shared if name not in stored and shared in stored else name


def _random_state(stored: tensors.Stored, path: Path) -> tuple[int, int] | None:
    """The seed and the number of draws, or None for another program's file of weights."""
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
