"""A written-down run of an op's `sample`, which can be played again at other sizes.

The sample itself derives related axes from the sizes that it draws. So playing it again with one
size changed keeps a use valid, whatever the op is.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from hypothesis import strategies as st

from graphdsl.ir.nodes import Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType, Family
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.testing.allowance import TooCostly
from graphdsl.testing.draws import LARGEST_SMALL_SIZE, Drawer

MOST_ELEMENTS = 2**22
STATIC, NAMED = 0, 1

_TINY_SIZES = (1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 0)


class Edit(NamedTuple):
    """A change to the finished use, which may well make it invalid."""

    place: int
    """An index into `mutation.integers`: an operand's axis, or an integer in an attribute."""
    value: int
    with_equals: bool = False
    """Whether the other axes of the same size change too."""


class Script(NamedTuple):
    sizes: tuple[int, ...] = ()
    """What each call of `size` gives."""
    choices: tuple[int, ...] = ()
    """Every other draw, as its distance from the simplest one."""
    form: int = STATIC
    """How sizes are declared: STATIC, NAMED, or else a seed for a mixture with expressions."""
    edit: Edit | None = None

    def with_size(self, position: int, size: int) -> "Script":
        return self._replace(sizes=(*self.sizes[:position], size, *self.sizes[position + 1 :]))


def _no_draw(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("a script draws nothing from Hypothesis")


class Player(Drawer):
    """Draws what a script says. Past its end, it draws from `rng`, or else the simplest."""

    def __init__(self, script: Script, rng: random.Random | None = None, dense: bool = False):
        super().__init__(cast(st.DrawFn, _no_draw))
        self._script, self._rng, self._dense = script, rng, dense
        self._sizes: list[int] = []
        self._choices: list[int] = []
        # Forms have a source of their own, so that a change of form shifts no other draw.
        self._forms = random.Random(script.form)
        self._is_drawing_form = False

    @property
    def played(self) -> Script:
        """The script of the draws so far."""
        return self._script._replace(sizes=tuple(self._sizes), choices=tuple(self._choices))

    def integer(self, low: int, high: int) -> int:
        _check_range(low, high)
        if self._is_drawing_form:
            return self._forms.randint(low, high)
        if len(self._choices) < len(self._script.choices):
            step = min(self._script.choices[len(self._choices)], high - low)
        else:
            step = self._rng.randint(0, high - low) if self._rng else 0
        self._choices.append(step)
        return low + step

    def flag(self) -> bool:
        return bool(self.integer(0, 1))

    def size(self, low: int = 0, high: int | None = None) -> Size:
        if len(self._sizes) < len(self._script.sizes):
            value = self._script.sizes[len(self._sizes)]
        else:
            value = self._rng.choice(_TINY_SIZES) if self._rng else 1
        # Most samples give `high` only to stay cheap. Where it matters, the reference refuses.
        if high is not None and value <= LARGEST_SMALL_SIZE:
            value = min(value, high)
        self._sizes.append(max(value, low))
        return self.size_of(self._sizes[-1])

    def size_of(self, value: int) -> Size:
        if self._script.form == STATIC or value < 0:
            return value
        if self._script.form == NAMED:
            return self.new_size(value)
        self._is_drawing_form = True
        try:
            return super().size_of(value)
        finally:
            self._is_drawing_form = False

    def _bounds(self, value: int) -> tuple[int, int | None, int]:
        return (0, None, 1) if self._script.form == NAMED else super()._bounds(value)

    def array(
        self,
        dtype: DType,
        shape: Sequence[int],
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Array:
        afford(shape)
        if within and all(shape):
            _check_range(*within)
        return super().array(dtype, shape, within, wide)

    def tensor(
        self,
        dtype: DType | Family,
        shape: Sequence[Size] | None = None,
        *,
        min_rank: int = 0,
        max_rank: int = 4,
        min_size: int = 0,
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Output:
        chosen = dtype if isinstance(dtype, DType) else self.dtype(dtype)
        sizes = self.shape(min_rank, max_rank, min_size) if shape is None else shape
        lengths = [self.value_of(size) for size in sizes]
        afford(lengths)
        if not self._dense:
            value = np.broadcast_to(self.array(chosen, (), within), lengths)
        elif self.flag() or within or chosen is dtypes.string:
            value = self.array(chosen, lengths, within)
        else:  # distinct and not zero, which takes most sizes that data decides to their bounds
            with np.errstate(over="ignore"):
                value = np.arange(1, math.prod(lengths) + 1).astype(chosen.dtype).reshape(lengths)
        return self.placeholder(value, sizes)


def _check_range(low: int, high: int) -> None:
    """A size past its `high` may leave a later draw nothing to choose from."""
    if low > high:
        raise ValueError(f"no integer is from {low} to {high}")


def afford(shape: Sequence[int | None]) -> None:
    """Raises TooCostly for a shape with too many elements, not counting its empty axes."""
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise TooCostly
