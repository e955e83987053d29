"""What a session keeps for ops between runs, and Resource, by which a feature plugs into it."""

from __future__ import annotations

import contextlib
import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import attrs

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

if TYPE_CHECKING:
    from graphdsl.host.context import RunContext

T = TypeVar("T")
R = TypeVar("R", bound="Resource")


def _is_size(_: object, field: attrs.Attribute[Any], size: Any) -> None:
    if not isinstance(size, numbers.Real) or not float(size) >= 0:
        raise InvalidArgumentError(here(f"{field.name} is a number of bytes, not {size!r}"))


def _is_capacity(_: object, field: object, count: Any) -> None:
    if type(count) is not int or count < 1:
        raise InvalidArgumentError(here(f"a queue holds 1 item or more, not {count!r}"))


def is_flag(_: object, field: attrs.Attribute[Any], flag: object) -> None:
    if not isinstance(flag, bool):
        raise InvalidArgumentError(here(f"{field.name} is a bool, not {flag!r}"))


@attrs.frozen
class Settings:
    """The options of a `Session` that its resources read."""

    device: int
    queue_capacity: int = attrs.field(validator=_is_capacity)
    dump_limit: int = attrs.field(validator=_is_size)
    allow_debug_urls: bool = attrs.field(validator=is_flag)
    embedding_budget: int | None = attrs.field(validator=attrs.validators.optional(_is_size))


class Request(Protocol):
    """What a resource is told of a plan. The same object comes with each run of that plan."""

    @property
    def feeds(self) -> Sequence[Output]: ...
    @property
    def fetches(self) -> Sequence[Output | Operation]: ...
    @property
    def host_ops(self) -> Sequence[Operation]: ...


class CheckpointFile(Protocol):
    """A checkpoint that is being restored."""

    @property
    def path(self) -> Path: ...
    @property
    def names(self) -> Collection[str]: ...
    @property
    def read(self) -> Callable[[str], Array]: ...


@attrs.frozen
class Restoring:
    """A resource's part in a restore."""

    wanted: Mapping[str, TensorType] = attrs.field(factory=dict)
    """The arrays that the file must have, which are read and checked before anything changes."""
    apply: Callable[[Mapping[str, Array]], None] = lambda arrays: None
    """Takes those arrays."""
    later: Collection[str] = ()
    """The names that it will take from the session's late state, when it has a use for them."""
    missing: Collection[str] = ()
    """The names of state that it has, and that the file does not give."""


class Resource:
    """The part of a session that belongs to one family of ops, which names it as `RESOURCE`.

    A session makes it when it is first needed, and calls these methods. By default they do nothing.
    """

    def __init__(self, resources: Resources) -> None:
        pass

    def during(self, request: Request, run: RunContext) -> contextlib.AbstractContextManager[None]:
        """A block around each run that has some of its ops."""
        return contextlib.nullcontext()

    def save(self, run: RunContext) -> Mapping[str, Array]:
        """Its arrays for a checkpoint, under names that no variable can have."""
        return {}

    def restoring(self, file: CheckpointFile, partial: bool, run: RunContext) -> Restoring:
        """What it would take from a checkpoint. It changes nothing yet."""
        return Restoring()

    def close(self) -> None:
        """Called when the session is closed."""


@attrs.define(eq=False)
class Resources:
    """All that one session keeps for ops: queues, iterators, tables. Each is under its own key."""

    graph: Graph
    settings: Settings
    executor: Any
    """The session's `Executor`, for a feature that stands above the runtime."""
    kept: dict[Hashable, Any] = attrs.field(factory=dict)
    closed: threading.Event = attrs.field(factory=threading.Event)
    threads: set[threading.Thread] = attrs.field(factory=set)
    """The ops' background threads. Each must end soon after the session is closed."""

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What is kept under `key`, which `make` makes if nothing is yet."""
        found: T = self.kept[key] if key in self.kept else self.kept.setdefault(key, make())
        return found

    def __getitem__(self, kind: type[R]) -> R:
        """The session's one instance of a resource."""
        return self.get(cast(Hashable, kind), lambda: kind(self))

    def weakly(self) -> Resources:
        """A proxy for a thread, which must not keep alive a session that its user has dropped."""
        return cast(Resources, weakref.proxy(self))

    def close(self) -> None:
        for thread in self.threads.copy() - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(1)
        kept, self.kept = self.kept, {}
        for each in list(kept.values()):
            if isinstance(each, Resource):
                each.close()
