"""Decides where a session runs each op, and moves results to where the caller wants them."""

import secrets
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import numpy as np

from graphdsl.errors import InvalidArgumentError, NotFoundError
from graphdsl.host.resources import is_flag
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation
from graphdsl.ir.traversal import nested
from graphdsl.lower.padded.loops import is_bounded_loop
from graphdsl.lower.registry import runs_on_device
from graphdsl.runtime import forks
from graphdsl.runtime.optimisations import Optimisations
from graphdsl.runtime.transfers import on_host

if TYPE_CHECKING:
    from graphdsl.runtime.xla.backend import XlaBackend
    from graphdsl.runtime.xla.devices import Grid


@attrs.define(eq=False)
class Placement:
    """Where a session computes: its options for that, and the devices that it has used."""

    backend: str
    requested_platform: str | None
    ordinal: int
    mesh: Mesh | None
    precision: str
    fast_math: bool = attrs.field(validator=is_flag)
    optimisations: Optimisations
    _devices: dict[int, "XlaBackend"] = attrs.field(factory=dict, init=False)
    _lock: threading.Lock = attrs.field(factory=threading.Lock, init=False)
    _default: "XlaBackend | None" = attrs.field(default=None, init=False)

    def __attrs_post_init__(self) -> None:
        platform, ordinal = self.requested_platform, self.ordinal
        if self.backend not in ("jax", "numpy", "auto"):
            reason = f"backend must be one of ['jax', 'numpy', 'auto'], not {self.backend!r}"
            raise InvalidArgumentError(here(reason))
        if not isinstance(platform, str | None):
            raise InvalidArgumentError(here(f"a platform is a name like 'cpu', not {platform!r}"))
        if type(ordinal) is not int or ordinal < 0:
            raise InvalidArgumentError(here(f"a device is an integer from 0 up, not {ordinal!r}"))
        if self.mesh and ordinal:
            raise InvalidArgumentError(here("a session has a mesh or a device, not both"))
        if self.mesh and self.is_auto:
            raise InvalidArgumentError(here("a session with a mesh cannot have backend='auto'"))
        if self.backend != "numpy":
            self._default = self.device(ordinal)

    def device(self, ordinal: int) -> "XlaBackend":
        """The backend that compiles for a device, or for the mesh."""
        from graphdsl.runtime.xla.backend import XlaBackend  # importing jax takes a while

        forks.note_use_of_xla()
        with self._lock:
            if ordinal not in self._devices:
                self._devices[ordinal] = XlaBackend(self, ordinal)
            return self._devices[ordinal]

    @property
    def is_auto(self) -> bool:
        return self.backend == "auto"

    @property
    def reuses_blocks(self) -> bool:
        return self._default is not None and self._default.optimisations.reuse_blocks

    @property
    def runs_one_program(self) -> bool:
        return self._default is not None and self._default.device_lock is not None

    @property
    def array_types(self) -> set[type]:
        """The kinds of array that can be fed as they are."""
        return {np.ndarray, self._default.array_type if self._default else np.ndarray}

    def devices(self, graph: Graph) -> dict[int, str]:
        """Each device's kind, by ordinal. The NumPy backend has as many as the graph asks for."""
        if self._default:
            return {0: str(self.mesh)} if self.mesh else self._default.peers
        named = {op.device for op in nested(graph.operations) if op.device is not None}
        return dict.fromkeys(sorted({self.ordinal, *named}), "numpy")

    @property
    def platform(self) -> str:
        return self._default.platform if self._default else "cpu"

    def __str__(self) -> str:
        if self._default is None:
            return "numpy"
        local = self._default.devices.local
        return f"{self.mesh or f'device {self.ordinal}'}, {self.platform} ({local.device_kind})"

    @property
    def shared_grid(self) -> "Grid | None":
        """The mesh's devices, if they are those of several processes."""
        devices = self._default and self._default.devices
        return cast("Grid", devices) if devices and devices.spans_processes else None

    def memory_of_device(self) -> int:
        """The memory of one device in bytes, or 0 if it shares the host's."""
        stats = self._default and self._default.devices.local.memory_stats()
        return int(stats.get("bytes_limit", 0)) if stats else 0

    def seed(self, given: object) -> int:
        """The session's seed. If none is given, the first process draws one for all."""
        if given is not None:
            if not isinstance(given, int | np.integer):
                raise InvalidArgumentError(here(f"a seed is an integer, not {given!r}"))
            return int(given)
        drawn = secrets.randbits(63)
        return int(self.shared_grid.exchange(b"%d" % drawn)[0]) if self.shared_grid else drawn

    def close(self) -> None:
        with self._lock:
            for device in self._devices.values():
                device.worker.shutdown(wait=False)

    def place(self, operation: Operation) -> int | None:
        """The device that an operation runs on, or None for the host."""
        if self._default is None or not runs_on_device(operation):
            return None
        return self._ordinal_of(operation)

    def place_padded(self, operation: Operation) -> int | None:
        """The device that may run a loop whose sizes vary, or None if only the host can."""
        if self._default is None or self.mesh or not is_bounded_loop(operation):
            return None
        return self._ordinal_of(operation)

    def _ordinal_of(self, operation: Operation) -> int:
        if operation.device is None:
            return self.ordinal
        try:
            self.device(operation.device)
        except NotFoundError as error:
            reason = error.diagnostics[0].headline
            raise NotFoundError([operation.location.diagnostic(operation.name, reason)]) from None
        return operation.device

    def to_host(self, values: Sequence[Any]) -> list[Any]:
        """Results as the caller's own arrays, which share no memory with a feed or a constant."""
        return [a.item() if not a.ndim and a.dtype.hasobject else a for a in map(on_host, values)]

    def to_device(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Results as device arrays, but for those that no device can hold."""
        return tuple(map(self._moved, values))

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        (own,) = self.to_host([value])
        return (
            own
            if self._default is None or value.dtype.hasobject
            else self._default.devices.put(own)
        )
