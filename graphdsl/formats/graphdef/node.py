"""Node, through which a converter reads the GraphDef node that it converts."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from graphdsl.array.reshapes import reshape
from graphdsl.formats.graphdef.definitions import Definition
from graphdsl.ir import names, size_tensors
from graphdsl.ir.known_values import is_plain
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types.dtypes import INTEGER, Array
from graphdsl.ir.types.sizes.dims import Size

if TYPE_CHECKING:
    from graphdsl.formats.graphdef.translation import Frame

_REQUIRED: Any = object()
GIVE_SHAPES = "give the inputs' shapes, as in inputs={'x': (gd.float32, ('batch', 784))}"


class Refusal(Exception):
    """A node that cannot be converted, or not exactly."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class Node:
    """The GraphDef node being converted, which is the first argument of a converter.

    `name` is the node's name, and `type` is the name of its TensorFlow op. The methods read its
    attributes and what is known of its inputs. Where they cannot, they refuse the node, and `load`
    raises LoadError.
    """

    def __init__(self, definition: Definition, frame: "Frame") -> None:
        self.name, self.type = definition.name, definition.op
        self._definition, self._frame = definition, frame
        self._read: set[str] = set()
        self._after: list[Operation] = []

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns an attribute: a number, str, DType, shape, array or function name, or a list.

        A file may leave out an attribute that has its default, so pass TensorFlow's as `default`.
        Without one, a missing attribute refuses the node. A shape is a tuple with None for each
        unknown size, or is None for an unknown rank.
        """
        attrs = self._definition.attrs
        self._read.add(name)
        if name not in attrs:
            if default is _REQUIRED:
                self.refuse(f"it lacks the attribute {name}", names.suggestion(name, attrs))
            return default
        try:
            return _decoded(attrs[name])
        except ValueError as error:
            self.refuse(f"its {name} cannot be read: {error}")

    def choice(self, name: str, *supported: Any) -> Any:
        """Returns an attribute, and refuses the node unless its value is one of `supported`.

        The first of `supported` is the default.
        """
        if (value := self.attr(name, supported[0])) not in supported:
            self.refuse(f"{name}={value!r} is not supported")
        return value

    def refuse(self, reason: str, hint: str = "") -> NoReturn:
        """Stops converting this node. `load` reports `reason` and `hint` in its LoadError."""
        raise Refusal(reason, hint)

    def constant(self, x: Output) -> Array:
        """Returns the value of the input `x` as an array, worked out while the graph loads.

        The node is refused if the value depends on the feeds. The value is built into the converted
        ops, so `x` can be fed with no other.
        """
        elements = self._built_in(x)
        if elements is None or not is_plain(x, elements):
            hint = "it may follow from static shapes: " + GIVE_SHAPES
            self.refuse(f"its input {x.name} must be known when the graph is loaded", hint)
        return elements

    def known_sizes(self, x: Output) -> list[Size | None]:
        """Returns the elements of the integer tensor `x`, such as a shape, as a flat list.

        Each is an integer, a Dim, or None if it depends on the values fed. The node is refused if
        `x` does not hold integers, or if its length is not known.
        """
        if x.dtype not in INTEGER:
            self.refuse(f"its input {x.name} must hold integers, but it is {x.type}")
        elements = self._built_in(x)
        if elements is not None:
            return list(elements.ravel().tolist())
        if not isinstance(x.size, int) or x.size > 2**16:
            self.refuse(f"the length of its input {x.name} is not known", GIVE_SHAPES)
        return [None] * x.size

    def sizes(self, x: Output) -> list[Size]:
        """Returns what `known_sizes` does, but with a new Dim in place of each None.

        A run computes the value of such a Dim on the host, and fails if it is negative.
        """
        known = self.known_sizes(x)
        flat = reshape(x, len(known)) if None in known and not x.type.is_static else x
        return [
            size_tensors.measured(current_scope(), flat, position) if size is None else size
            for position, size in enumerate(known)
        ]

    def _built_in(self, x: Output) -> Array | None:
        knowledge = self._frame.importer.knowledge
        size_tensors.build_in(x, knowledge)
        return knowledge.of(x)


def _decoded(value: Any) -> Any:
    if not hasattr(value, "WhichOneof"):
        return value
    if (kind := value.WhichOneof("value")) != "list":
        return _item(kind, getattr(value, kind or "s"))
    return [_item(field.name, item) for field, items in value.list.ListFields() for item in items]


def _item(kind: str | None, item: Any) -> Any:
    if kind in ("i", "f", "b"):
        return item
    if kind == "s":
        return item.decode(errors="surrogateescape")
    from graphdsl.formats import protos  # it needs an extra

    if kind == "type":
        return protos.dtype_of(item)
    if kind == "shape":
        return protos.shape_of(item)
    if kind == "tensor":
        return np.asarray(protos.constant_of(item))
    if kind == "func":
        return item.name
    raise ValueError("it has no value")


def unread(node: Node) -> list[str]:
    """The attributes that the converter did not read, though they might change the result."""
    attrs = node._definition.attrs
    return [
        name
        for name in attrs
        if name not in _HARMLESS and name not in node._read and name[:1] != "_"
        if not hasattr(attrs[name], "HasField") or not _holds_types(attrs[name])
    ]


def _holds_types(value: Any) -> bool:
    return bool(value.HasField("type") or value.list.type)


# Counts of inputs, hints on shapes and speed, and checks that TensorFlow may skip.
_HARMLESS = frozenset(
    [
        *("N", "T", "Tin", "Tout", "data", "output_shapes", "use_cudnn_on_gpu", "validate_indices"),
        *("grad_a", "grad_b", "grad_x", "grad_y", "config", "config_proto", "executor_type"),
        *("parallel_iterations", "tensor_array_name", "clear_after_read", "is_stable", "sorted"),
        *("identical_element_shapes", "incompatible_shape_error"),
    ]
)
