"""Mesh, the named axes of some devices, and shardings, which split a tensor over them."""

import functools
import math
import numbers
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import Field
from graphdsl.ir.types.sizes.dims import equal

Split: TypeAlias = str | tuple[str, ...] | None
"""The mesh's axes over which one axis of a tensor is split."""

Sharding: TypeAlias = tuple[Split, ...]
ShardingLike: TypeAlias = Sequence[str | Sequence[str] | None]

_PAD = "pad the axis, leave it whole with None, or choose another mesh"


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier()


def axes_in(split: Split) -> tuple[str, ...]:
    """The names of the mesh axes in one entry of a sharding."""
    return (split,) if isinstance(split, str) else split or ()


class Mesh:
    """A grid of devices with named axes, over which a session splits each run.

    Each keyword names an axis and gives its number of devices, which must be 1 or more. The order
    of the axes matters. A mesh holds no devices itself: pass it as `Session(graph, mesh=...)`, and
    name its axes in `gd.shard`. `axes` maps the names to their sizes, and `size` is their product.

    >>> mesh = gd.Mesh(data=2, model=4)
    >>> mesh.size, mesh.axes["model"]
    (8, 4)
    """

    def __init__(self, /, **axes: int) -> None:
        if not axes:
            raise misuse("a mesh has at least one axis", hint="one is Mesh(data=2, model=2)")
        for name, size in axes.items():
            if not _is_name(name):
                raise validation_error(
                    f"a mesh's axis is named in ASCII as in Python, not {name!r}"
                )
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
                raise validation_error(
                    f"the axis {name!r} must have 1 device or more, not {size!r}"
                )
        self.axes = MappingProxyType({name: int(size) for name, size in axes.items()})
        self.size = math.prod(self.axes.values())

    def check(self, x: Output, sharding: Sharding) -> None:
        """Requires, inside a type rule, that this mesh has the axes and splits `x` evenly."""
        for axis, names in enumerate(map(axes_in, sharding)):
            for name in names:
                hint = suggestion(name, self.axes) or f"add {name}=1 to the mesh"
                require(name in self.axes, f"{self} has no axis {name!r}", hint=hint)
            parts = math.prod(self.axes[name] for name in names)
            if x.rank is not None and parts > 1:
                over = " and ".join(map(repr, names))
                reason = f"{x.shape[axis]} does not split evenly over the {parts} devices of {over}"
                require(equal(x.shape[axis] % parts, 0), reason, (x, axis), hint=_PAD)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Mesh, **self.axes), ()

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in self.axes.items())})"


def as_mesh(mesh: object) -> Mesh | None:
    if not isinstance(mesh, Mesh | None):
        raise misuse(f"a mesh is like gd.Mesh(data=2, model=2), not {mesh!r}")
    return mesh


class ShardingAttr(Field[ShardingLike | None, Sharding | None]):
    """An attribute that names, for each axis of the op's first input, some axes of a mesh."""

    @staticmethod
    def convert(value: Any) -> Sharding | None:
        if value is None:
            return None
        if isinstance(value, list | tuple):
            splits = tuple(tuple(each) if isinstance(each, list) else each for each in value)
            is_plain = all(isinstance(each, str | tuple | None) for each in splits)
            if is_plain and all(_is_name(name) for each in splits for name in axes_in(each)):
                return splits
        raise TypeError(f"expected names and Nones such as ('data', None), not {value!r}")


def check_sharding(x: Output, sharding: Sharding | None) -> None:
    """Checks what `sharding` needs on any mesh. Axes of `x` past its end are not split."""
    splits = sharding or ()
    require(len(splits) <= len(x.shape), f"{x.type} has fewer axes than {splits} has entries")
    names = [name for split in splits for name in axes_in(split)]
    for name in names:
        require(names.count(name) == 1, f"{splits} uses the mesh's axis {name!r} twice")
