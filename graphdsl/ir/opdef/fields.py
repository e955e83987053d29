"""The fields that an op class declares, and the schema that is read from them."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np

from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.types.dtypes import DType, DTypeLike, as_dtype
from graphdsl.ir.types.shapes import Shape, ShapeLike, SizeLike
from graphdsl.ir.types.sizes.dims import Size, as_size

Given = TypeVar("Given")
Stored = TypeVar("Stored")
T = TypeVar("T")


class Field(Generic[Given, Stored]):
    """An annotation for a field that is given as one type and read as another."""

    convert: Callable[[Any], Any]

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Stored: ...
        def __set__(self, instance: object, value: Given) -> None: ...


class InputField(Field[Given, Stored]):
    """An annotation for an input."""

    IS_LIST = IS_OPTIONAL = False
    SHARES_DTYPE = True


class Input(InputField[Operand, Output]):
    """A tensor. A plain value given for it takes the dtype of the op's other inputs if it fits."""


class OptionalInput(InputField[Operand | None, Output | None]):
    """An Input that may be left out. Declare it with `= default(None)`."""

    IS_OPTIONAL = True


class Inputs(InputField[Sequence[Operand], tuple[Output, ...]]):
    """A list of Inputs."""

    IS_LIST = True


class SideInput(Input):
    """A tensor whose dtype has nothing to do with the other inputs', such as an index."""

    SHARES_DTYPE = False


class OptionalSideInput(OptionalInput):
    SHARES_DTYPE = False


class SideInputs(Inputs):
    SHARES_DTYPE = False


class DTypeAttr(Field[DTypeLike, DType]):
    """A dtype."""

    convert = staticmethod(as_dtype)


class SizeAttr(Field[SizeLike, Size]):
    """An integer, or a Dim, which a run replaces by its value."""

    convert = staticmethod(as_size)


def _items(value: Any) -> tuple[Any, ...]:
    if type(value) is Output:
        raise TypeError("a tensor's value is not known while building: use integers and Dims")
    value = value.as_tensor().tolist() if isinstance(value, Output) else value  # an eager one
    alone = isinstance(value, str) or not np.iterable(value)
    return (value,) if alone else tuple(value)


class SizesAttr(Field[Sequence[SizeLike] | SizeLike, tuple[Size, ...]]):
    """A list of integers and Dims."""

    convert = staticmethod(lambda value: tuple(map(as_size, _items(value))))


class ShapeAttr(Field[ShapeLike, tuple[Size | None, ...] | None]):
    """A shape in which a size, or the rank itself, may be None."""

    @staticmethod
    def convert(value: Any) -> tuple[Size | None, ...] | None:
        if value is None or (isinstance(value, Shape) and value.rank is None):
            return None
        return tuple(None if size is None else as_size(size) for size in _items(value))


class AxesAttr(Field[Sequence[int] | int | None, tuple[int, ...] | None]):
    """One axis or several, kept as a tuple; or None for all of them."""

    @staticmethod
    def convert(value: Any) -> tuple[int, ...] | None:
        return None if value is None else IntsAttr.convert(value)


class IntsAttr(Field[Sequence[int] | int, tuple[int, ...]]):
    """One integer or several, kept as a tuple."""

    @staticmethod
    def convert(value: Any) -> tuple[int, ...]:
        return tuple(map(_SCALARS[int], _items(value)))


def default(value: Any) -> Any:
    """A default for a field whose annotation is a Field, in a form that type checkers accept."""
    return value


_RESULT: Any = object()


def result(*, init: Literal[False] = False) -> Any:
    """Declares an output: `y: Output = result()`, or `tuple[Output, ...]` for a list of them."""
    return _RESULT


def _strictly(
    accepted: tuple[type, ...], convert: Callable[[Any], Any], wanted: str
) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, accepted) or (bool not in accepted and isinstance(value, bool)):
            raise TypeError(f"expected {wanted}, not {value!r}")
        return convert(value)

    return check


_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: _strictly((int, np.integer, Output), operator.index, "an integer"),
    float: _strictly((int, float, np.integer, np.floating), float, "a number"),
    bool: _strictly((bool, np.bool_), bool, "True or False"),
    str: _strictly((str,), str, "a string"),
}


def _converter(annotation: Any) -> Callable[[Any], Any]:
    """Checks an attribute against its annotation, and makes it immutable."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType) and args[1:] == (types.NoneType,):
        present = _converter(args[0])
        return lambda value: None if value is None else present(value)
    if origin is Sequence or (origin is tuple and args[1:] == (...,)):
        item = _converter(args[0])
        return lambda value: tuple(map(item, _items(value)))
    if origin is Literal:

        def choose(value: Any) -> Any:
            if not isinstance(value, str | int) or value not in args:
                raise ValueError(f"expected {' or '.join(map(repr, args))}, not {value!r}")
            return value

        return choose
    convert: Callable[[Any], Any] | None = _SCALARS.get(annotation)
    return convert or getattr(annotation, "convert", lambda value: value)


@dataclass(frozen=True)
class Declared:
    """One field of an op class."""

    name: str
    annotation: Any
    default: Any

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    @property
    def is_input(self) -> bool:
        return InputField in getattr(self.annotation, "__mro__", ())

    @functools.cached_property
    def holds_dtypes(self) -> bool:
        """Whether a word in the field's text is a dtype. In any other field it is a size."""
        kinds = [self.annotation]
        for kind in kinds:
            kinds += typing.get_args(kind)
        return any(kind is DTypeAttr or kind is DType for kind in kinds)


class Schema:
    """An op's inputs, attributes and outputs, in the order of its class."""

    def __init__(self, op_class: type, inherited: Sequence["Schema"]) -> None:
        self.fields: dict[str, Declared] = {
            name: field for base in inherited[::-1] for name, field in base.fields.items()
        }
        for name, annotation in inspect.get_annotations(op_class, eval_str=True).items():
            if typing.ClassVar not in (annotation, typing.get_origin(annotation)):
                default = vars(op_class).get(name, inspect.Parameter.empty)
                self.fields[name] = Declared(name, annotation, default)
        self.outputs = [field for field in self.fields.values() if field.default is _RESULT]
        self.given = [field for field in self.fields.values() if field.default is not _RESULT]
        self.inputs = [field for field in self.given if field.is_input]
        self.attrs = [field for field in self.given if not field.is_input]
        self.regions = [f.name for f in self.attrs if getattr(f.annotation, "IS_REGION", False)]
        self.converters = {field.name: _converter(field.annotation) for field in self.attrs}
        self.arity_varies = any(
            f.annotation.IS_LIST or f.annotation.IS_OPTIONAL for f in self.inputs
        )
        either_way = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.call = inspect.Signature(
            [
                inspect.Parameter(field.name, either_way, default=field.default)
                for field in self.given
            ]
        )

    def grouped(self, operands: Sequence[T], arity: tuple[int, ...]) -> Sequence[Any]:
        """One item for each input field: an operand, a tuple of them, or None."""
        if not self.arity_varies:
            return operands
        groups: list[Any] = []
        start = 0
        for field, count in zip(self.inputs, arity, strict=True):
            items = tuple(operands[start : start + count])
            groups.append(items if field.annotation.IS_LIST else items[0] if items else None)
            start += count
        return groups

    def operand_names(self, arity: tuple[int, ...]) -> list[str]:
        """What errors call each operand: `x`, or `arrays[2]`."""
        return [
            f"{field.name}[{position}]" if field.annotation.IS_LIST else field.name
            for field, count in zip(self.inputs, arity or [1] * len(self.inputs), strict=True)
            for position in range(count)
        ]
