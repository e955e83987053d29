"""The fields that an op class declares, and the schema that is read from them."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import attrs
import numpy as np

from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.types.dtypes import DType, DTypeLike, as_dtype
from graphdsl.ir.types.shapes import Shape, ShapeLike, SizeLike
from graphdsl.ir.types.sizes.dims import Size, read_size

Given = TypeVar("Given")
Stored = TypeVar("Stored")
T = TypeVar("T")


class Field(Generic[Given, Stored]):
    """An annotation for a field that is given as one type and read as another."""

    convert: Callable[[Any], Any]
    HOLDS_SIZES = False
    """Whether the integers in the attribute are sizes, for which a tensor may be given."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Stored: ...
        def __set__(self, instance: object, value: Given) -> None: ...


class InputField(Field[Given, Stored]):
    """The base of the annotations that make a field one of the op's inputs."""

    IS_LIST = IS_OPTIONAL = IS_KEYWORD = False
    SHARES_DTYPE = True


class Input(InputField[Operand, Output]):
    """Annotates a field of an op as an input tensor, which its rules read as an Output.

    A plain value given for it becomes a constant, with the dtype of the op's other inputs if it
    fits.
    """


class OptionalInput(InputField[Operand | None, Output | None]):
    """Annotates an Input that may be left out, and is then None. Declare it `= default(None)`."""

    IS_OPTIONAL = True


class KeywordInput(OptionalInput):
    """Annotates an OptionalInput that text gives only by name, so that an op can gain one."""

    IS_KEYWORD = True


class Inputs(InputField[Sequence[Operand], tuple[Output, ...]]):
    """Annotates a list of Inputs, which the op's rules read as a tuple of Outputs."""

    IS_LIST = True


class SideInput(Input):
    """Annotates an input whose dtype is independent of the other inputs', such as an index.

    A plain value given for it keeps its own dtype.
    """

    SHARES_DTYPE = False


class OptionalSideInput(OptionalInput):
    """Annotates a SideInput that may be left out."""

    SHARES_DTYPE = False


class SideInputs(Inputs):
    """Annotates a list of SideInputs."""

    SHARES_DTYPE = False


class DTypeAttr(Field[DTypeLike, DType]):
    """Annotates an attribute that is given as a graphdsl or NumPy dtype, and read as a DType."""

    convert = staticmethod(as_dtype)


class SizeAttr(Field[SizeLike, Size]):
    """Annotates an attribute that is one size: an integer, a Dim or a size's name.

    Type rules may see a Dim. A run replaces it by its value, so `reference` sees an integer.
    """

    HOLDS_SIZES = True
    convert = staticmethod(read_size)


class OptionalSizeAttr(Field[SizeLike | None, Size | None]):
    """Annotates a SizeAttr that may be None."""

    HOLDS_SIZES = True
    convert = staticmethod(lambda value: None if value is None else read_size(value))


def _items(value: Any) -> tuple[Any, ...]:
    if type(value) is Output:
        raise TypeError("a tensor's value is not known while building: use integers")
    value = value.as_tensor().tolist() if isinstance(value, Output) else value  # an eager one
    alone = isinstance(value, str) or not np.iterable(value)
    return (value,) if alone else tuple(value)


class SizesAttr(Field[Sequence[SizeLike] | SizeLike, tuple[Size, ...]]):
    """Annotates an attribute that is one size or several, as in SizeAttr, read as a tuple."""

    HOLDS_SIZES = True
    convert = staticmethod(lambda value: tuple(map(read_size, _items(value))))


class ShapeAttr(Field[ShapeLike, tuple[Size | None, ...] | None]):
    """Annotates an attribute that is a shape, in which a size or the rank itself may be None."""

    HOLDS_SIZES = True

    @staticmethod
    def convert(value: Any) -> tuple[Size | None, ...] | None:
        if value is None or (isinstance(value, Shape) and value.rank is None):
            return None
        return tuple(None if size is None else read_size(size) for size in _items(value))


class AxesAttr(Field[Sequence[int] | int | None, tuple[int, ...] | None]):
    """Annotates an attribute that is one axis or several, read as a tuple, or None for all.

    The axes are kept as given. `axes_of` checks them and counts them from the front.
    """

    @staticmethod
    def convert(value: Any) -> tuple[int, ...] | None:
        return None if value is None else IntsAttr.convert(value)


class IntsAttr(Field[Sequence[int] | int, tuple[int, ...]]):
    """Annotates an attribute that is one integer or several, read as a tuple."""

    @staticmethod
    def convert(value: Any) -> tuple[int, ...]:
        return tuple(map(_SCALARS[int], _items(value)))


class Wildcard(int):
    """Stands for any attribute while a pattern is traced. An op that cannot take it is faulty.

    It is an unlikely integer, so that it can be found again in whatever a function makes of it.
    """


def default(value: Any) -> Any:
    """Returns `value`, typed so that checkers accept it as the default of an op's field.

    Use it with annotations such as AxesAttr: `axis: AxesAttr = default(None)`. A field annotated
    `int`, `float`, `bool` or `str` takes a plain default.
    """
    return value


_RESULT: Any = object()


def result(*, init: Literal[False] = False) -> Any:
    """Declares an output of an op: `y: Output = result()`, or `tuple[Output, ...]` for a list.

    An output is not an argument of the op's constructor. `init` only tells type checkers so: leave
    it out.
    """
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
    """Returns the function that checks an attribute of this annotation and makes it immutable."""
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


@attrs.frozen
class OpField:
    """One field of an op class: an input, an attribute or an output."""

    name: str
    annotation: Any
    default: Any

    @property
    def has_default(self) -> bool:
        return self.default is not attrs.NOTHING

    @property
    def is_input(self) -> bool:
        return InputField in getattr(self.annotation, "__mro__", ())

    @functools.cached_property
    def holds_dtypes(self) -> bool:
        """Whether a word in the field's text is a dtype. In any other field it is a size."""
        return any(kind is DTypeAttr or kind is DType for kind in self._kinds())

    @property
    def holds_sizes(self) -> bool:
        return any(getattr(kind, "HOLDS_SIZES", False) for kind in self._kinds())

    def _kinds(self) -> list[Any]:
        """The annotation, and all that it is made of."""
        kinds = [self.annotation]
        for kind in kinds:
            kinds += typing.get_args(kind)
        return kinds


class Schema:
    """An op's inputs, attributes and outputs, in the order of its class."""

    def __init__(self, fields: dict[str, OpField]) -> None:
        self.fields = fields
        self.outputs = [field for field in fields.values() if field.default is _RESULT]
        self.given = [field for field in fields.values() if field.default is not _RESULT]
        self.inputs = [field for field in self.given if field.is_input]
        self.attrs = [field for field in self.given if not field.is_input]
        self.regions = [f.name for f in self.attrs if getattr(f.annotation, "IS_REGION", False)]
        self.converters = {field.name: _converter(field.annotation) for field in self.attrs}
        self.arity_varies = any(
            f.annotation.IS_LIST or f.annotation.IS_OPTIONAL for f in self.inputs
        )

    @functools.cached_property
    def call(self) -> inspect.Signature:
        """The constructor's parameters without their annotations, for error messages."""
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        defaults = ((f.name, f.default if f.has_default else empty) for f in self.given)
        return inspect.Signature([inspect.Parameter(n, kind, default=d) for n, d in defaults])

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


def define_fields(op_class: type) -> Schema:
    """Makes an op class an attrs class, which gives it its constructor, and returns its schema."""
    inherited: list[Schema] = [b.schema for b in op_class.__bases__[::-1] if hasattr(b, "schema")]
    own = {
        name: OpField(name, kind, vars(op_class).get(name, attrs.NOTHING))
        for name, kind in inspect.get_annotations(op_class, eval_str=True).items()
        if ClassVar not in (kind, typing.get_origin(kind))
    }
    if not own and len(inherited) == 1:
        return inherited[0]
    # Unlike in attrs, a field that is declared again keeps its place, as stored graphs expect.
    schema = Schema({name: f for base in inherited for name, f in base.fields.items()} | own)
    fields = {f.name: attrs.field(default=f.default, alias=f.name) for f in schema.given}
    attrs.define(op_class, these=fields, slots=False, eq=False, repr=False, match_args=False)
    return schema
