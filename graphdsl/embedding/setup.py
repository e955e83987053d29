"""The steps that set up a session's tables. They pass their results on as serialized strings."""

from collections.abc import Sequence
from typing import Any

from graphdsl.embedding import strings
from graphdsl.embedding.config import Config
from graphdsl.embedding.engine import (
    CONNECT,
    FINALIZE,
    HOST,
    RESERVE,
    Engine,
    out_of_order,
    reserved,
)
from graphdsl.embedding.layout import Layout
from graphdsl.embedding.machine import Machine
from graphdsl.embedding.strings import COMMON, MEMORY, MERGED, NETWORK
from graphdsl.errors import FailedPreconditionError, ResourceExhaustedError
from graphdsl.host.context import RunContext
from graphdsl.ir.opdef.constraints import ValueFault


def _own_devices(machine: Machine) -> range:
    each = machine.devices // machine.processes
    return range(machine.process * each, (machine.process + 1) * each)


def partition(config: Config, run: RunContext) -> bytes:
    """Plans the tables' shards, and returns the common_config."""
    machine = run.resources[Machine]
    return strings.common(Layout.of(config, machine.processes, machine.devices))


def reserve(common: bytes, run: RunContext) -> bytes:
    """Allocates this process's part of the tables, and returns its memory_config.

    A session of one process stands for all of a plan's hosts and cores.
    """
    (layout, _), machine = strings.opened(common, COMMON), run.resources[Machine]
    if layout.devices % machine.devices or machine.processes not in (1, layout.hosts):
        raise ValueFault(
            f"the plan is for {layout.devices} devices on {layout.hosts} hosts, but the session "
            f"has {machine.devices} on {machine.processes}"
        )
    _check_budget(layout, machine)
    with run.holding(reserve):
        if (old := reserved(run)) is None or old.layout != layout:
            _replace(old, Engine(layout, run.resources), run)
    own = strings.allocations(layout, _own_devices(machine), machine.devices)
    return strings.sealed(MEMORY, layout, processes=[machine.process], allocations=own)


def _check_budget(layout: Layout, machine: Machine) -> None:
    own, budget = _own_devices(machine), machine.embedding_budget()
    if (needed := layout.device_bytes(machine.devices) * len(own)) > budget:
        sizes = [
            (layout.table_bytes(t, machine.devices) * len(own), t.name)
            for t in layout.config.tables
        ]
        largest = ", ".join(f"{name!r} ({size} bytes)" for size, name in sorted(sizes)[:-4:-1])
        raise ValueFault(
            f"the tables need {needed} bytes on this host, and {budget} are available under "
            f"Session(embedding_budget=); with their slots, the largest are {largest}",
            ResourceExhaustedError,
        )


def _replace(old: Engine | None, new: Engine, run: RunContext) -> None:
    if old and any(old.loaded):
        reason = "the session already holds the tables of another configuration; use a new session"
        raise ValueFault(reason, FailedPreconditionError)
    for table in old.tables if old else ():
        table.free()
    run.resources.kept.pop(Engine, None)
    try:
        for table in new.tables:
            table.reserve(run)
    except BaseException:
        for table in new.tables:
            table.free()
        raise
    run.resources.kept[Engine] = new


def _of_one_plan(opened: Sequence[tuple[Layout, Any]]) -> Layout:
    if len({layout for layout, _ in opened}) != 1:
        raise ValueFault("the strings are from different plans")
    return opened[0][0]


def _from_every_host(
    given: Sequence[bytes], kind: str, run: RunContext
) -> tuple[Layout, list[Any]]:
    """Decodes one string from each process. A process may repeat it for each host it stands for."""
    opened = [strings.opened(string, kind) for string in dict.fromkeys(given)]
    layout, count = _of_one_plan(opened), run.resources[Machine].processes
    found = [process for _, fields in opened for process in fields.processes]
    if found != list(range(count)) or len(given) not in (count, layout.hosts):
        raise ValueFault(
            f"it needs one {kind} from each of {count} hosts, in order, "
            f"but has {len(given)} from {found}"
        )
    return layout, [fields for _, fields in opened]


def collate(memories: Sequence[bytes], run: RunContext) -> bytes:
    """Merges every host's memory_config into one."""
    layout, parts = _from_every_host(memories, MEMORY, run)
    return strings.sealed(
        MERGED, layout, allocations=[a for part in parts for a in part.allocations]
    )


def _engine_of(layout: Layout, run: RunContext) -> Engine:
    if (engine := reserved(run)) is None:
        raise out_of_order(RESERVE)
    if engine.layout != layout:
        raise ValueFault(
            "the strings are from another plan than the one that has this session's memory"
        )
    return engine


def _with_memory(common: bytes, merged: bytes, run: RunContext) -> tuple[Engine, Any]:
    opened = [strings.opened(common, COMMON), strings.opened(merged, MERGED, MEMORY)]
    engine, (_, memory) = _engine_of(_of_one_plan(opened), run), opened[1]
    if memory.kind == MEMORY:
        raise out_of_order("it takes the merged memory_config, so CollateTPUEmbeddingMemory")
    devices = run.resources[Machine].devices
    held = strings.allocations(engine.layout, range(devices), devices)
    if strings.sealed(MERGED, engine.layout, allocations=held) != merged:
        raise ValueFault("the memory_config is not that of this session's devices")
    return engine, memory


def configure_host(common: bytes, merged: bytes, config: Config, run: RunContext) -> bytes:
    """Checks the merged memory_config against this session, and returns its network_config."""
    if strings.opened(common, COMMON)[0].config != config:
        raise ValueFault("its config is not the one that the common_config was planned for")
    engine, memory = _with_memory(common, merged, run)
    engine.done.add(HOST)
    machine = run.resources[Machine]
    own = [each for each in memory.allocations if each.device in _own_devices(machine)]
    return strings.sealed(NETWORK, engine.layout, processes=[machine.process], allocations=own)


def connect(networks: Sequence[bytes], run: RunContext) -> None:
    """Checks that every process has the same plan. JAX has already connected them."""
    engine = _engine_of(_from_every_host(networks, NETWORK, run)[0], run)
    if HOST not in engine.done:
        raise out_of_order(HOST)
    engine.done.add(CONNECT)
    if run.resources[Machine].process:  # TensorFlow finalizes on the first host alone
        engine.done.add(FINALIZE)


def finalize(common: bytes, merged: bytes, run: RunContext) -> None:
    _with_memory(common, merged, run)[0].done.add(FINALIZE)


def configure(config: Config, run: RunContext) -> None:
    """Runs all the steps of the set-up, exchanging the strings between processes."""
    exchange, common = run.resources[Machine].exchange, partition(config, run)
    merged = collate(exchange(reserve(common, run)), run)
    connect(exchange(configure_host(common, merged, config, run)), run)
    finalize(common, merged, run)
