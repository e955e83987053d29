"""Where a program's arrays live: on one JAX device, or over a mesh, perhaps of many processes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils

from graphdsl.errors import InvalidArgumentError, NotFoundError, UnavailableError
from graphdsl.ir.locations import here
from graphdsl.ir.mesh import Mesh, Sharding
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.xla import multihost


def in_64_bits(function: Any, *arguments: Any, **options: Any) -> Any:
    """Calls a JAX function with 64-bit types enabled."""
    with jax.enable_x64(True):  # or JAX narrows the arguments
        if has_guards():
            return unguarded(function, *arguments, **options)
        return function(*arguments, **options)


def unguarded(function: Any, *arguments: Any, **options: Any) -> Any:
    """Calls a JAX function without the checks that the user may have set for JAX's own programs.

    A check for NaN would raise after the program has taken its variables, and so destroy them.
    """
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        return function(*arguments, **options)


def has_guards() -> bool:
    """Whether a program's call needs `unguarded`, which takes some microseconds."""
    return bool(_NANS.value or _INFINITIES.value or _TRANSFERS_IN.value or _MOVES.value)


_NANS: Any = jax.debug_nans
_INFINITIES: Any = jax.debug_infs
_TRANSFERS_IN: Any = jax.transfer_guard_host_to_device
_MOVES: Any = jax.transfer_guard_device_to_device


class OneDevice:
    """The placement of arrays on a single JAX device. `Grid` is the equivalent for a mesh."""

    mesh: Mesh | None = None
    spans_processes = False
    own_count = 1

    def __init__(self, device: Any) -> None:
        self.local = device

    def sharding(self, splits: Sharding | None) -> Any:
        return jax.sharding.make_single_device_sharding(self.local)

    def entered(self) -> Any:
        return contextlib.nullcontext()

    def put(self, value: Any, splits: Sharding | None = None, *, copy: bool = False) -> Any:
        """Puts `value` on the device. Without `copy`, it may share a NumPy array's memory."""
        return in_64_bits(jax.device_put, np.array(value, order="C") if copy else value, self.local)


class Grid:
    """The placement of arrays on a mesh, which takes the first `mesh.size` of `devices`."""

    def __init__(self, mesh: Mesh, devices: Sequence[Any]) -> None:
        self.mesh, shape = mesh, tuple(mesh.axes.values())
        if mesh.size == len(devices) and len({each.process_index for each in devices}) == 1:
            # Neighbours in the mesh are then neighbours on a TPU's links.
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        else:  # each process has one block of the mesh, and so one block of a batch
            ordered = sorted(devices, key=lambda each: each.process_index)
            grid = np.array(ordered[: mesh.size]).reshape(shape)
        self._grid = jax.sharding.Mesh(grid, tuple(mesh.axes))
        self.local = (self._grid.local_devices or devices)[0]
        self.own_count = len(self._grid.local_devices)
        self.spans_processes = self._grid.is_multi_process
        self.process: tuple[int, int] = jax.process_index(), jax.process_count()

    def sharding(self, splits: Sharding | None) -> Any:
        return jax.sharding.NamedSharding(self._grid, jax.sharding.PartitionSpec(*splits or ()))

    def entered(self) -> Any:
        """A context in which even a function with no arguments is lowered for every device."""
        return jax.set_mesh(self._grid)

    def put(self, value: Any, splits: Sharding | None = None, *, copy: bool = False) -> Any:
        """Copies each device's shard of `value` to it, so a broadcast array is never made whole."""
        sharding = self.sharding(splits)
        if not isinstance(value, np.ndarray):
            return in_64_bits(jax.device_put, value, sharding)
        parts = [
            OneDevice(device).put(value[index], copy=True)
            for device, index in sharding.addressable_devices_indices_map(value.shape).items()
        ]
        return in_64_bits(jax.make_array_from_single_device_arrays, value.shape, sharding, parts)

    def whole_shape(self, part: Sequence[int], splits: Sharding) -> tuple[int, ...]:
        """The global shape of a tensor whose part in this process has the shape `part`."""
        steps = (self.mesh.size,) * len(part)
        own = self.sharding(splits).addressable_devices_indices_map(steps).values()
        held = ({index[axis].indices(self.mesh.size) for index in own} for axis in range(len(part)))
        shares = (sum(stop - start for start, stop, _ in ranges) for ranges in held)
        return tuple(n * self.mesh.size // share for n, share in zip(part, shares, strict=True))

    def joined(self, part: Array, splits: Sharding) -> Any:
        """The tensor that the processes' parts make together."""
        shape = self.whole_shape(part.shape, splits)
        return in_64_bits(
            jax.make_array_from_process_local_data, self.sharding(splits), part, shape
        )

    def exchange(self, own: bytes) -> list[bytes]:
        """Sends `own` to the other processes, and returns what each process sent, in order."""
        multihost.meet("exchange")
        lengths = from_each_process(np.array(len(own), np.int32))
        padded = np.frombuffer(own.ljust(int(lengths.max())), np.uint8)
        rows = from_each_process(padded)
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def find(
    platform: str | None, ordinal: int, mesh: Mesh | None
) -> tuple[OneDevice | Grid, dict[int, str]]:
    """A session's devices, and the platform of each device of this process."""
    try:
        local, everyones = jax.local_devices(backend=platform), jax.devices(platform)
    except RuntimeError as error:
        reason = f"JAX cannot use the platform {platform!r}: {str(error).splitlines()[0]}"
        raise UnavailableError(here(reason)) from None
    peers = {i: device.platform for i, device in enumerate(local)}
    if ordinal >= len(local):
        listed = ", ".join(f"{i} ({name})" for i, name in peers.items())
        raise NotFoundError(here(f"there is no device {ordinal}; the devices are {listed}"))
    if mesh is None:
        return OneDevice(local[ordinal]), peers
    reason = f"{mesh} needs {mesh.size} devices, but JAX has {len(everyones)} ({peers[0]})"
    if mesh.size > len(everyones):
        hint = f"for virtual ones, set JAX_NUM_CPU_DEVICES={mesh.size} before JAX starts"
        raise NotFoundError(here(reason, hint=hint * (peers[0] == "cpu")))
    if len(local) < len(everyones) != mesh.size:
        raise InvalidArgumentError(here(f"{reason}, and a mesh over several processes takes all"))
    return Grid(mesh, everyones), peers


def gathered(value: Any) -> Any:
    """The whole of an array that other processes hold parts of. They must all ask for it."""
    multihost.meet("gather", value.shape)
    return in_64_bits(multihost_utils.process_allgather, value, tiled=True)


def from_each_process(own: Array) -> Array:
    return np.asarray(multihost_utils.process_allgather(own))
