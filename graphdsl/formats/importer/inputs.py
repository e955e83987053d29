"""What `load(inputs=...)` says of a tensor, and names for the sizes that nothing names."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.operands import prepare
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import Shape
from graphdsl.ir.types.sizes.dims import Dim, named_size

Type = tuple[DType, Any]


def names_in(names: Any) -> list[str]:
    """The names in `inputs` or `outputs`. Raises unless it is a list of them, or a dict."""
    if not isinstance(names, list | tuple | Mapping) or not all(isinstance(n, str) for n in names):
        raise InvalidArgumentError(here(f"inputs and outputs are lists of names, not {names!r}"))
    return list(names)


def given(name: str, entry: Any, own_dtype: Callable[[], DType]) -> Type | Array:
    """An entry of `inputs`: a dtype with a shape, or else the value of a constant."""
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    if is_pair and isinstance(entry[0], DType | np.dtype | type | str):
        attrs = prepare(Graph().scope, Placeholder(*entry))[0].attrs
        return attrs["dtype"], attrs["shape"]
    try:
        return conversion.to_array(entry, own_dtype())
    except conversion.ConversionError as error:
        wanted = "an input is given a dtype and a shape, or a value"
        reason = f"{wanted}, not {conversion.summary(entry)}: {error}"
        raise InvalidArgumentError(here(reason, name)) from None


class Sizes:
    """Gives a name to each size of an input that has none, after its tensor and its axis."""

    def __init__(self, types: Iterable[Type | Array]) -> None:
        shapes = [each[1] for each in types if isinstance(each, tuple) and each[1] is not None]
        self._taken = {
            n for shape in shapes for s in shape if isinstance(s, Dim) for n in s.poly.symbols
        }
        self._given = set(self._taken)

    def named(self, name: str, type_: Type) -> Type:
        dtype, shape = type_
        if shape is None:
            return type_
        return dtype, [self.new(f"{name}_{i}") if n is None else n for i, n in enumerate(shape)]

    def new(self, wanted: str, is_shared: bool = False) -> Dim:
        """A size with a name like this. If `is_shared`, it may be one that the user named."""
        if is_shared and wanted in self._given:
            return named_size(wanted)
        name = re.sub(r"\W|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in self._taken or name in ("None", "True", "False", "nan", "inf"):
            name += "_"
        self._taken.add(name)
        return named_size(name)


def without_names(shape: Shape) -> Any:
    return None if shape.rank is None else [n if isinstance(n, int) else None for n in shape]
