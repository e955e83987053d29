"""Takes what the user feeds to the arrays that a plan needs."""

import contextlib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphdsl.array.sharding import Shard
from graphdsl.errors import InvalidArgumentError, ResourceExhaustedError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.check.inference import infer, on_mesh
from graphdsl.ir.check.specialiser import Specialiser, bad_feed
from graphdsl.ir.known_values import Knowledge, is_plain
from graphdsl.ir.locations import builtins_of, here
from graphdsl.ir.lookup import assumed_among, how_to_vary, refuse_assumed
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import Size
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
        raise bad_feed(
            x,
            f"cannot be {conversion.summary(value)}: {error}",
            also=(TypeError, *builtins_of(error)),
        ) from None
    except MemoryError:
        reason = f"there is not enough memory to convert its feed to {x.dtype}"
        raise ResourceExhaustedError(here(reason, x.op.name)) from None


def _value_of(size: Size, sizes: Bindings) -> Size:
    """The value of a size in a run, or the size itself if the feeds leave it open."""
    with contextlib.suppress(ZeroDivisionError):
        if (value := sizes.resolve(size)) is not None:
            return value
    return size


class Feeder:
    """Converts the values that are fed to one plan.

    On a mesh, a feed is split if it is the result of a Shard, or the input of one in the plan.
    """

    def __init__(self, plan: Plan, placement: Placement, is_edited: bool = False) -> None:
        """`is_edited` says that a copy will run, which cannot know what was assumed of a feed."""
        self._checks_facts = is_edited and any(x.op.facts for x in plan.feeds)
        self._feeds, self._placement, self._grid = plan.feeds, placement, placement.shared_grid
        self._array_types = placement.array_types
        # An array of objects may hold anything, so no dtype lets it pass as it is.
        self._expected = [
            (position, x, None if x.dtype.dtype.hasobject else x.dtype.dtype)
            for position, x in enumerate(plan.feeds)
        ]
        knowledge, assumed = Knowledge(with_floats=True), assumed_among(plan.feeds, plan.operations)
        self._assumed = {x: known for x in assumed if (known := knowledge.of(x)) is not None}
        """The feeds whose values are built into other ops, with those values."""
        refuse_assumed([x for x in assumed if x not in self._assumed], ())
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
        if self._assumed or self._checks_facts:
            self._check_assumed(dict(zip(self._feeds, arrays, strict=True)))
        return self._on_mesh(arrays) if self._placement.mesh else arrays

    def _check_assumed(self, fed: Mapping[Output, Any]) -> None:
        """Raises unless each feed has the sizes, and any value, that other ops count on."""
        sizes = Specialiser({x: TensorType(x.dtype, value.shape) for x, value in fed.items()}).sizes
        for x, known in self._assumed.items():
            given, wanted = np.asarray(fed[x]), known
            if not is_plain(x, known):
                pairs = zip(known.flat, given.flat, strict=True)
                values = [fed if n is None else _value_of(n, sizes) for n, fed in pairs]
                wanted = np.array(values, object).reshape(known.shape)
            if not np.array_equal(wanted, given, equal_nan=wanted.dtype.kind in "fc"):
                reason = f"is {reprlib.repr(given.tolist())}, but its own value, "
                reason += f"{reprlib.repr(wanted.tolist())}, was built into other ops"
                raise bad_feed(x, reason, f"hint: {how_to_vary(x)}")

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
