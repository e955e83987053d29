"""Datasets of what the user's own Python gives: a sequence, or a generator."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphdsl.data.elements import Component, Element, component, has_shape
from graphdsl.data.prefetch import Ahead
from graphdsl.data.recipes import DatasetOp, Place, Read, Recipe, outcome
from graphdsl.data.sources import Indexed
from graphdsl.errors import FailedPreconditionError, GraphError
from graphdsl.host.context import RunContext
from graphdsl.host.items import END, blames_value
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, check_dtype, not_negative, require
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import DATA
from graphdsl.ir.types.shapes import Shape


def _converted(recipe: Recipe, flatten: Callable[[Any], Any], value: Any, index: int) -> Element:
    """A value of the user's as an element. It is a copy, since a source may reuse its buffer."""
    try:
        leaves = flatten(value)
    except ValueError as error:
        raise recipe.fault(f"element {index} {error}") from None
    element = []
    for leaf, (dtype, shape) in zip(leaves, recipe.components, strict=True):
        is_path = dtype is dtypes.string and isinstance(leaf, os.PathLike)
        try:
            array = np.array(conversion.to_array(os.fsencode(leaf) if is_path else leaf, dtype))
        except (conversion.ConversionError, UnicodeError) as error:
            raise recipe.fault(f"element {index} has {conversion.summary(leaf)}: {error}") from None
        if not has_shape(array, shape):
            raise recipe.fault(f"element {index} has shape {list(array.shape)}, not {Shape(shape)}")
        element.append(array)
    return element


class _Sequence(Indexed):
    KIND = "sequence"

    item: Callable[[int], Any]
    flatten: Callable[[Any], Any]

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        elements: list[Element] = []
        for index in range(place.own, min(place.own + count, self.count)):
            found = outcome(self._element, run, index)
            if isinstance(found, BaseException):
                return elements, found, Place(index + blames_value(found))
            elements.append(found)
        return elements, END if len(elements) < count else None, Place(place.own + len(elements))

    def _element(self, index: int) -> Element:
        try:
            value = self.item(index)
        except MemoryError:
            raise
        except Exception as error:
            raise self.fault(f"reading element {index} raised {error!r}", error) from error
        return _converted(self, self.flatten, value, index)


class _Generator(Recipe):
    """Only the thread of an `Ahead` reads it, and never twice from one live place.

    A place has the number of elements so far, a checksum of the first and one of them all, and
    whether the pass has ended. To go on from that, it starts again and checks what it passes over.
    """

    KIND = "generator"

    make: Callable[[], Any]
    flatten: Callable[[Any], Any]

    @property
    def can_rewind(self) -> bool:
        return False

    def first(self, before: Any) -> tuple[int, int, int, bool]:
        return 0, 0, 0, False

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        index, first, total, has_ended = place.own
        if has_ended:
            return (), END, place
        if place.live is not None:
            return self._next(place)
        try:
            again = Place(self.first(None), live=iter(self.make()))
        except Exception as error:
            fault = self.fault(f"starting a pass raised {error!r}", error)
            return (), fault, Place((index, first, total, True))
        while again.own[0] < index and not again.own[3]:
            run.check_now()
            again = self._next(again)[2]
            if again.own[1] != first:  # a live stream must not be read on, and lost
                break
        if again.own == place.own:
            return (), None, again
        reason = f"its generator cannot resume: its first {index} elements are not the saved ones"
        notes = ["hint: run the initializer to start a new pass, or use from_sequence"]
        return (
            (),
            FailedPreconditionError([self.at.location.diagnostic(self.at.name, reason, notes)]),
            place,
        )

    def _next(self, place: Place) -> Read:
        (index, first, total, _), values = place.own, place.live
        try:
            element = _converted(self, self.flatten, self._value(values, index), index)
        except StopIteration:
            return (), END, Place((index, first, total, True))
        except GraphError as error:
            return (), error, Place((index + 1, first, total, False), live=values)
        for x in element:
            total = zlib.crc32(b"\0".join(x.flat) if x.dtype.hasobject else x.tobytes(), total)
        return (
            [element],
            None,
            Place((index + 1, first if index else total, total, False), (), values),
        )

    def _value(self, values: Iterator[Any], index: int) -> Any:
        try:
            return next(values)
        except StopIteration:
            raise
        except BaseException as error:
            raise self.fault(f"making element {index} raised {error!r}", error) from error


class _FromPython(DatasetOp, family=True):
    def check(self) -> None:
        kinds, shapes = self.op.attrs["output_types"], self.output_shapes
        require(0 < len(kinds) == len(shapes), "it needs a dtype and a shape for 1 or more tensors")
        for dtype, shape in zip(kinds, shapes, strict=True):
            check_dtype(dtype, DATA)
            not_negative(component(dtype, shape)[1] or ())

    @property
    def declared(self) -> Sequence[Component]:
        return list(map(component, self.op.attrs["output_types"], self.output_shapes))


class _SequenceFunctions(Op, family=True):
    length: Callable[..., Any]
    item: Callable[..., Any]
    flatten: Callable[..., Any]


class SequenceDataset(_FromPython, _SequenceFunctions):
    """A dataset of `flatten(item(i))`, a value for each tensor, for each `i` below `length()`."""

    def recipe(self, run: RunContext, at: Operation) -> Recipe:
        try:
            count = self.length()
        except Exception as error:
            raise ValueFault(f"the length of its source raised {error!r}") from error
        return _Sequence(
            at=at, components=self.declared, count=count, item=self.item, flatten=self.flatten
        )


class _GeneratorFunctions(Op, family=True):
    make: Callable[..., Any]
    flatten: Callable[..., Any]


class GeneratorDataset(_FromPython, _GeneratorFunctions):
    """A dataset of `flatten(x)`, a value for each tensor, for each `x` of a fresh `make()`."""

    def recipe(self, run: RunContext, at: Operation) -> Recipe:
        made = _Generator(
            at=at, components=self.declared, count=None, make=self.make, flatten=self.flatten
        )
        # On a thread, since Ctrl-C would end a generator for good, and no timeout could stop one.
        return Ahead(at=at, source=made, size=0)
