"""Takes what the user feeds to the arrays that a plan needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphdsl.array.sharding import Shard
from graphdsl.errors import InvalidArgumentError, ResourceExhaustedError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.check.inference import infer, on_mesh
from graphdsl.ir.check.specialiser import bad_feed
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan


def keys_of(feeds: Any) -> tuple[Any, ...]:
    """The tensors and names that a run's feeds have as keys."""
    if type(feeds) is not dict and feeds is not None and not isinstance(feeds, Mapping):
        reason = f"feeds are a dict from tensors or names to values, not a {type(feeds).__name__}"
        raise InvalidArgumentError(here(reason))
    return tuple(feeds or ())


def _converted(x: Output, value: Any) -> Array:
    try:
        return conversion.to_array(value, x.dtype)
    except conversion.ConversionError as error:
        raise bad_feed(x, f"cannot be {conversion.summary(value)}: {error}") from None
    except MemoryError:
        reason = f"there is not enough memory to convert its feed to {x.dtype}"
        raise ResourceExhaustedError(here(reason, x.op.name)) from None


class Feeder:
    """Converts the values that are fed to one plan.

    On a mesh, a feed is split if it is the result of a Shard, or the input of one in the plan.
    """

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._feeds, self._placement, self._grid = plan.feeds, placement, placement.shared_grid
        self._array_types = placement.array_types
        # An array of objects may hold anything, so no dtype lets it pass as it is.
        self._expected = [
            (position, x, None if x.dtype.dtype.hasobject else x.dtype.dtype)
            for position, x in enumerate(plan.feeds)
        ]
        self._shards: dict[int, Operation] = {}
        if placement.mesh:
            found = {op.inputs[0]: op for op in plan.operations[::-1] if op.is_a(Shard)}
            found |= {x: x.op for x in plan.feeds if x.op.is_a(Shard)}
            self._shards = {i: found[x] for i, x in enumerate(plan.feeds) if x in found}
            if faults := validation.faults(dict.fromkeys(self._shards.values()), placement.mesh):
                raise ValidationError(faults)

    def converted(self, given: Iterable[Any]) -> list[Any]:
        """An array of the right dtype for each feed."""
        arrays = list(given)
        for position, x, dtype in self._expected:
            value = arrays[position]
            if type(value) not in self._array_types or value.dtype is not dtype:
                arrays[position] = _converted(x, value)
        return self._on_mesh(arrays) if self._placement.mesh else arrays

    def _on_mesh(self, arrays: list[Any]) -> list[Any]:
        for position, shard in self._shards.items():
            arrays[position] = self._split(self._feeds[position], arrays[position], shard)
        if self._grid:  # an array on one of this process's devices is no part of the mesh
            arrays = [
                np.asarray(x) if getattr(x, "is_fully_addressable", False) else x for x in arrays
            ]
        return arrays

    def _split(self, x: Output, value: Any, shard: Operation) -> Any:
        """With several processes, each feeds the part that its own devices hold."""
        splits, grid = shard.attrs["sharding"] or (), self._grid
        if len(splits) > value.ndim:
            raise bad_feed(x, f"has shape {list(value.shape)}, but it is split as {splits}")
        is_part = grid and (isinstance(value, np.ndarray) or value.is_fully_addressable)
        shape = grid.whole_shape(value.shape, splits) if grid and is_part else value.shape
        whole = infer(shard.spec, (TensorType(x.dtype, shape),))
        if fault := on_mesh(whole, self._placement.mesh).fault:
            note = f"the feed for {label(x)!r} has shape {list(value.shape)}"
            note += f" in this process, and so {list(shape)} in all" * bool(is_part)
            raise InvalidArgumentError(
                [shard.location.diagnostic(shard.name, fault.reason, [note])]
            )
        return grid.joined(np.asarray(value), splits) if grid and is_part else value
