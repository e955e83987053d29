"""Elements, their declared types, and Block, which holds many as the rows of a few arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import Shape, TensorType

Element: TypeAlias = Sequence[Array]
Elements: TypeAlias = Sequence[Element]
Component: TypeAlias = tuple[DType, tuple[int | None, ...] | None]
"""A dtype and a shape, in which None is a size or a rank that varies."""


def component(dtype: DType, shape: Any) -> Component:
    unranked = shape is None or (isinstance(shape, Shape) and shape.rank is None)
    return dtype, None if unranked else tuple(n if isinstance(n, int) else None for n in shape)


def listed(components: Iterable[Component]) -> str:
    return str([TensorType(*each) for each in components])


def are_compatible(
    found: Sequence[Component], kinds: Sequence[DType], shapes: Sequence[Any]
) -> bool:
    """Whether `found` fits the declared dtypes and shapes. Empty lists fit all."""
    return (not kinds or tuple(kinds) == tuple(dtype for dtype, _ in found)) and (
        not shapes
        or (
            len(shapes) == len(found)
            and all(Shape(a).is_compatible_with(b) for a, (_, b) in zip(shapes, found, strict=True))
        )
    )


def check_components(
    found: Sequence[Component],
    kinds: Sequence[DType],
    shapes: Sequence[Any],
    subject: str,
    fault: type[ValueFault] = ValueFault,
) -> None:
    if not are_compatible(found, kinds, shapes):
        declared = f"{list(kinds)} with shapes {list(map(Shape, shapes))}"
        raise fault(f"{subject} {listed(found)}, but it declares {declared}")


def has_shape(array: Array, shape: Sequence[Any] | None) -> bool:
    """Whether an array has each size of `shape` that is an integer."""
    if shape is None or array.shape == shape:
        return True
    return array.ndim == len(shape) and all(
        a == b for a, b in zip(array.shape, shape, strict=True) if isinstance(b, int)
    )


class Block(Sequence[Element]):
    """Elements that are the rows of `columns`. A batch of them needs no copy.

    With `copies_rows`, an element that stays in a shuffle's buffer does not keep the block alive.
    """

    def __init__(self, columns: Sequence[Array], copies_rows: bool = False) -> None:
        self.columns, self._copies_rows = columns, copies_rows

    def __len__(self) -> int:
        return len(self.columns[0])

    @overload
    def __getitem__(self, key: int) -> Element: ...
    @overload
    def __getitem__(self, key: slice) -> "Block": ...
    def __getitem__(self, key: int | slice) -> "Element | Block":
        found = [x[key, ...] for x in self.columns]
        if isinstance(key, slice):
            return Block(found, self._copies_rows)
        return [x.copy() for x in found] if self._copies_rows else found

    def __iter__(self) -> Iterator[Element]:
        return map(self.__getitem__, range(len(self)))


def stacked(pieces: Sequence[Elements]) -> Sequence[Array]:
    """Each component of all the elements as one array. It raises ValueError if shapes differ."""
    if all(isinstance(piece, Block) for piece in pieces):
        columns = [piece.columns for piece in pieces if isinstance(piece, Block)]
        return list(map(np.concatenate, zip(*columns, strict=True))) if columns[1:] else columns[0]
    rows = zip(*(element for piece in pieces for element in piece), strict=True)
    # np.array is several times as fast as np.stack, but would nest arrays of strings.
    return [np.stack(each) if each[0].dtype.hasobject else np.array(each) for each in rows]
