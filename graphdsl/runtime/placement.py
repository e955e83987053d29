"""Decides where a session runs each op, and moves results to where the caller wants them."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from graphdsl.errors import InvalidArgumentError, NotFoundError
from graphdsl.host.op import outlives_run
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.lower.registry import runs_on_device
from graphdsl.runtime.backend import Backend, Program, on_host
from graphdsl.runtime.forwarding import Forwarded
from graphdsl.runtime.interpreter import NumpyBackend
from graphdsl.runtime.optimisations import Optimisations
from graphdsl.runtime.recompiles import Recompiles
from graphdsl.taps.probes import Watches, inside

if TYPE_CHECKING:
    from graphdsl.runtime.xla.backend import JaxBackend
    from graphdsl.runtime.xla.devices import Grid


class Placement:
    """The host, and the devices that a session has used."""

    def __init__(
        self,
        backend: str,
        platform: str | None,
        device: int,
        mesh: Mesh | None,
        precision: str,
        fast_math: bool,
        optimisations: Optimisations,
        program_for: Callable[["Placement", Region, Bindings, Watches], Program],
    ) -> None:
        _one_of("backend", backend, "jax", "numpy")
        if not isinstance(platform, str | None):
            raise InvalidArgumentError(here(f"a platform is a name like 'cpu', not {platform!r}"))
        if type(device) is not int or device < 0:
            raise InvalidArgumentError(here(f"a device is an integer from 0 up, not {device!r}"))
        if mesh and device:
            raise InvalidArgumentError(here("a session has a mesh or a device, not both"))
        self._platform, self._precision, self.mesh = platform, precision, mesh
        self._ordinal, self._fast_math = device, fast_math
        self._optimisations, self.recompiles = optimisations, Recompiles()

        def driven(owner: Operation, region: Region, sizes: Bindings, watches: Watches) -> Program:
            placement = self.aside if outlives_run(owner) else self
            return program_for(placement, region, sizes, inside(owner, watches))

        self.host = NumpyBackend(driven)
        self._devices: dict[int, JaxBackend] = {}
        self._lock = threading.Lock()
        self._default = self._device(device) if backend == "jax" else None
        self.reuses_blocks = bool(self._default and self._default.optimisations.reuse_blocks)
        self.aside: Placement = self
        """For work that supplies a program which may be waiting, and so holding its devices."""
        if self._default and self._default.runs_one_program:
            self.aside = Placement(
                "numpy", None, 0, mesh, precision, fast_math, optimisations, program_for
            )
        self.array_types = {np.ndarray, self._default.array_type if self._default else np.ndarray}
        """The kinds of array that can be fed as they are."""

    def _device(self, ordinal: int) -> "JaxBackend":
        from graphdsl.runtime.xla.backend import JaxBackend  # importing jax takes a while

        with self._lock:
            if ordinal not in self._devices:
                self._devices[ordinal] = JaxBackend(
                    self._platform,
                    ordinal,
                    self.mesh,
                    self._precision,
                    self._fast_math,
                    self._optimisations,
                )
            return self._devices[ordinal]

    def devices(self, graph: Graph, default: int) -> dict[int, str]:
        """The NumPy backend has as many as the graph asks for."""
        if self._default:
            return {0: str(self.mesh)} if self.mesh else self._default.peers
        named = {op.device for op in nested(graph.operations) if op.device is not None}
        return dict.fromkeys(sorted({default, *named}), "numpy")

    @property
    def platform(self) -> str:
        return self._default.platform if self._default else "cpu"

    def __str__(self) -> str:
        if self._default is None:
            return "numpy"
        local = self._default.devices.local
        return f"{self.mesh or f'device {self._ordinal}'}, {self.platform} ({local.device_kind})"

    @property
    def shared_grid(self) -> "Grid | None":
        """The mesh's devices, if they are those of several processes."""
        devices = self._default and self._default.devices
        return cast("Grid", devices) if devices and devices.spans_processes else None

    def memory_of_device(self) -> int:
        """In bytes, or 0 if it has none but the host's."""
        stats = self._default and self._default.devices.local.memory_stats()
        return int(stats.get("bytes_limit", 0)) if stats else 0

    def seed(self, given: object) -> int:
        """Without one, it is drawn, and by the first process for all."""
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

    def place(self, operation: Operation | None) -> Backend:
        if self._default is None or operation is None or not runs_on_device(operation):
            return self.host
        try:
            return self._default if operation.device is None else self._device(operation.device)
        except NotFoundError as error:
            reason = error.diagnostics[0].headline
            raise NotFoundError([operation.location.diagnostic(operation.name, reason)]) from None

    def to_host(self, values: Sequence[Any]) -> list[Any]:
        """Results as the caller's own arrays, which share no memory with a feed or a constant."""
        arrays = [x.array if type(x) is Forwarded else on_host(x) for x in values]
        return [a.item() if a.dtype.hasobject and not a.ndim else a for a in arrays]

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


def _one_of(name: str, value: object, *choices: str | None) -> None:
    if value not in choices:
        raise InvalidArgumentError(here(f"{name} must be one of {list(choices)}, not {value!r}"))
